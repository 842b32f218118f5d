"""Gives an optimizer back what it keeps for each parameter, such as Adam's moments."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hookloop._checkpoints.encoding import decode


def load_optimizer_state(
    optimizer: Optimizer, names: list[list[str]], saved: Mapping[str, Any]
) -> None:
    """`names` are those of the optimizer's parameters, group by group."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    index = {name: i for i, name in enumerate(n for group in names for n in group)}
    gone = {n for group in saved["settings"]["groups"] for n in group["params"]} - set(index)
    ours = ("class", "settings", "built", "state")
    whole = decode({key: value for key, value in saved.items() if key not in ours})
    state: dict[int | str, Any] = {}
    for name, values in saved["state"].items():
        if name in index:
            state[index[name]] = decode(values, like=parameters[index[name]])
        elif name not in gone:  # an entry of the optimizer's own, for no one parameter
            state[name] = decode(values)
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(whole | {"state": state, "param_groups": groups})
    # torch has cast each tensor to its parameter's type, rounding any that was kept finer.
    for key, values in state.items():
        if isinstance(key, int):
            loaded = optimizer.state[parameters[key]]
            for name, value in values.items():
                if isinstance(value, Tensor) and value.dtype != loaded[name].dtype:
                    loaded[name] = value.to(loaded[name].device)
