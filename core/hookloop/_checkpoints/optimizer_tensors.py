"""What an optimizer keeps for each parameter, such as Adam's moments.

A tensor that had its parameter's dtype, layout or device gets that of the parameter as it is on
the resume. One that had its own, such as a master copy or an 8-bit moment, keeps it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop._checkpoints.encoding import decode, encode, without_form
from hookloop._checkpoints.layouts import layout_of, with_layout
from hookloop._checkpoints.members import members_of
from hookloop.kit import map_leaves

_NOT_THE_OPTIMIZERS = ("class", "settings", "built", "state", "parameter_forms")


def optimizer_state(optimizer: Optimizer, names: list[list[str]]) -> dict[str, Any]:
    """`names` are those of the optimizer's parameters, group by group."""
    flat = [name for group in names for name in group]
    by_index = dict(enumerate(flat))
    whole = dict(optimizer.state_dict())
    whole["state"] = {by_index.get(key, key): value for key, value in whole["state"].items()}
    del whole["param_groups"]
    pairs = zip(flat, _parameters(optimizer), strict=True)
    whole["parameter_forms"] = {name: _facts(p) for name, p in pairs if name in whole["state"]}
    encoded: dict[str, Any] = encode(whole, "the optimizer's state_dict()")
    return encoded


def load_optimizer_state(
    optimizer: Optimizer, names: list[list[str]], saved: Mapping[str, Any]
) -> None:
    """`names` are those of the optimizer's parameters, group by group."""
    parameters = _parameters(optimizer)
    groups = [group for group in optimizer.param_groups for _ in group["params"]]
    index = {name: i for i, name in enumerate(n for group in names for n in group)}
    gone = {n for group in saved["settings"]["groups"] for n in group["params"]} - set(index)
    whole = decode({key: value for key, value in saved.items() if key not in _NOT_THE_OPTIMIZERS})
    state: dict[int | str, Any] = {}
    for name, values in without_form(saved["state"]).items():
        if (i := index.get(name)) is not None:
            then = saved.get("parameter_forms", {}).get(name)
            state[i] = _fit_all(decode(values, like=parameters[i]), parameters[i], then, groups[i])
        elif name not in gone:  # an entry of the optimizer's own, for no one parameter
            state[name] = decode(values)
    packed_groups = optimizer.state_dict()["param_groups"]
    with _loading_without_casts(optimizer):
        optimizer.load_state_dict(whole | {"state": state, "param_groups": packed_groups})


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _facts(tensor: Tensor) -> dict[str, Any]:
    layout = None if is_lazy(tensor) else layout_of(tensor)
    return {"dtype": str(tensor.dtype), "layout": layout, "device": tensor.device.type}


def _fit_all(
    values: Any, parameter: Tensor, then: Mapping[str, Any] | None, group: Mapping[str, Any]
) -> Any:
    """`then` has the parameter's dtype, layout and device at the save, if those were stored."""
    if is_lazy(parameter):
        return values
    fitted = map_leaves(
        lambda leaf: _fit(leaf, parameter, then) if isinstance(leaf, Tensor) else leaf, values
    )
    # The step count is read on the host, except by the kernels that are made to avoid that.
    if isinstance(values, dict) and isinstance(step := values.get("step"), Tensor):
        if group.get("fused") or group.get("capturable"):
            fitted["step"] = step.to(parameter.device, torch.float32)
        else:
            fitted["step"] = step.cpu() if "capturable" in group else step
    return fitted


def _fit(tensor: Tensor, parameter: Tensor, then: Mapping[str, Any] | None) -> Tensor:
    own = _facts(tensor)
    if then is None:  # Nearly all state is made by `zeros_like`, and storage has kept its dtype.
        then = own | {"dtype": None}
    was_offloaded = own["device"] == "cpu" != then["device"]
    is_counter = tensor.ndim == 0 < parameter.ndim  # Its dtype was the parameter's by chance.
    dtype = parameter.dtype if own["dtype"] == then["dtype"] and not is_counter else tensor.dtype
    if tensor.shape == parameter.shape and own["layout"] == then["layout"]:
        tensor = with_layout(tensor, layout_of(parameter))
    return tensor.to(tensor.device if was_offloaded else parameter.device, dtype)


@contextmanager
def _loading_without_casts(optimizer: Optimizer) -> Iterator[None]:
    """Keeps torch from casting all state to its parameter's dtype, and from garbling text.

    torch leaves alone any state whose key is not an index, so a hook puts the parameter in its
    place.
    """

    def key_by_parameter(loading: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        keys = dict(zip(indices, _parameters(loading), strict=False))
        return state_dict | {"state": {keys.get(k, k): v for k, v in state_dict["state"].items()}}

    with ExitStack() as hooks:
        # A wrapper, such as Lookahead, hands its state on to the optimizer that it holds.
        for each in {optimizer, *members_of(optimizer, Optimizer).values()}:
            with suppress(AttributeError):  # a wrapper that has not called Optimizer.__init__
                hooks.enter_context(each.register_load_state_dict_pre_hook(key_by_parameter))
        yield
