"""Adds LoRA adapters to a model."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from attrs.validators import ge, gt, lt
from torch import Tensor, nn

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_hf._model import residual
from hookloop_hf._model.frozen_base import leave_out_base

_OWN_NAMES = {"lora_alpha": "alpha", "lora_dropout": "dropout"} | {
    name: name for name in ("r", "target_modules", "modules_to_save", "use_dora", "use_rslora")
}
_SET_BY_US = ("peft_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping")
_INITS = ("gaussian", "orthogonal", "pissa", "olora", "mica", "nora")
_INITS_THAT_NEED_MORE = ("eva", "corda", "astra", "lora_ga", "loftq")


def _check_peft_options(_lora: object, _field: object, options: Mapping[str, Any]) -> None:
    if not options:
        return
    import peft

    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - set(_SET_BY_US)
    for name in options:
        if own := _OWN_NAMES.get(name, name if name in _OWN_NAMES.values() else None):
            raise ValueError(f"set lora.{own} in place of '{name}'.")
        if name not in known:
            raise ValueError(f"peft has no option '{name}' to set. {suggest(name, sorted(known))}")
    if options.get("layer_replication"):
        raise ValueError(
            "the layers that layer_replication adds share their weights, so no merged model could "
            "be written. Save a model that has those layers, and adapt that."
        )
    init = options.get("init_lora_weights", True)
    if init in _INITS_THAT_NEED_MORE:
        raise ValueError(
            f"init_lora_weights: {init} needs a pass over the data or a quantised base first, "
            f"which a run does not have. Choose one of {', '.join(_INITS)}."
        )
    if not (isinstance(init, bool) or init in _INITS or residual.alters_base(init)):
        raise ValueError(f"init_lora_weights cannot be '{init}'. {suggest(str(init), _INITS)}")


@attrs.frozen(kw_only=True)
class Lora:
    """The adapters to train in place of the whole model."""

    r: int = attrs.field(default=8, validator=ge(1))
    """The rank of each adapter."""
    alpha: float = attrs.field(default=16.0, validator=gt(0))
    """An adapter's output is scaled by `alpha / r`."""
    dropout: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The dropout rate of an adapter's input."""
    target_modules: list[str] = attrs.Factory(list)
    """The modules to adapt, by the end of their names, as in `[q_proj, v_proj]`, or by a regular
    expression for the whole name. Default: every linear layer but the output's."""
    modules_to_save: list[str] = attrs.Factory(list)
    """Modules to train whole beside the adapters, by the end of their names."""
    use_dora: bool = False
    """Also train the length of each adapted row (DoRA)."""
    use_rslora: bool = False
    """Scale by `alpha / sqrt(r)` (rsLoRA)."""
    peft_options: dict[str, Any] = attrs.field(factory=dict, validator=_check_peft_options)
    """Further keywords for peft's `LoraConfig`, as in `{init_lora_weights: pissa}`."""


def adapt(
    model: Any,
    lora: Lora,
    checksum: Tensor,
    *,
    section: str = "task",
    token_ids: Sequence[int] = (),
    new_weights: Sequence[str] = (),
    task_type: str | None = None,
    revision: str | None = None,
) -> nn.Module:
    """Returns peft's wrapper around `model`, with `checksum` in place of the base in its state.

    The embeddings of `token_ids` are trained too, and so are the parameters in `new_weights`.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

    targets = [] if lora.target_modules == ["all-linear"] else lora.target_modules
    targets = [name for target in targets for name in _matches(model, target) or [target]]
    _require_modules(model, targets, f"{section}.lora.target_modules")
    _require_modules(model, lora.modules_to_save, f"{section}.lora.modules_to_save")
    new_layers, loose = split_by_owner(model, new_weights)
    whole = [*lora.modules_to_save, *(n for n in new_layers if not _in(n, lora.modules_to_save))]
    options = {name: getattr(lora, own) for name, own in _OWN_NAMES.items()}
    options |= {"target_modules": targets or "all-linear", "modules_to_save": whole or None}
    options["task_type"] = task_type
    options["fan_in_fan_out"] = any(isinstance(module, Conv1D) for module in model.modules())
    options |= lora.peft_options

    base = set(model.parameters())
    trained_in_place = [model.get_parameter(name) for name in loose]
    try:
        if token_ids:
            options["trainable_token_indices"] = _token_rows(model, token_ids, options)
        with residual.same_draws(options.get("init_lora_weights")):
            config = peft.LoraConfig(**options)
            adapted: nn.Module = peft.get_peft_model(model, config, revision=revision)
    except (TypeError, ValueError, NotImplementedError, ImportError) as error:
        raise ConfigError(f"{section}.lora: {error}") from None
    for parameter in trained_in_place:
        parameter.requires_grad_()
    for name in new_layers:
        _train_in_fp32(model.get_submodule(name))
    residual.keep_initial_adapters(adapted)
    named = adapted.named_parameters(remove_duplicate=False)
    frozen = {name for name, each in named if each in base and not each.requires_grad}
    leave_out_base(adapted, frozen, checksum, section)
    return adapted


class _Fp32Linear(nn.Linear):
    """A layer whose weights are wider than those of the layers around it."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype)).to(input.dtype)


def _train_in_fp32(module: nn.Module) -> None:
    """peft widens the adapters of a base in half precision, but not a head that it trains whole."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.requires_grad and is_half(layer.weight):
            layer.float().__class__ = _Fp32Linear


def is_half(weight: Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)


def split_by_owner(model: nn.Module, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the layers that own the named parameters, and the names that no one layer owns.

    peft can train and save a copy of a layer. That does not serve for a parameter of a block that
    has other layers, or for one that is tied to another layer.
    """
    owners, tied = {name: name.rpartition(".")[0] for name in names}, tied_weights(model)
    loose = [
        name
        for name in names
        if model.get_parameter(name) in tied or list(model.get_submodule(owners[name]).children())
    ]
    return list(dict.fromkeys(owners[name] for name in names if name not in loose)), loose


def tied_weights(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that more than one layer has."""
    uses = Counter(each for layer in model.modules() for each in layer.parameters(recurse=False))
    return {weight for weight, count in uses.items() if count > 1}


def embedding_layers(model: Any) -> dict[str, nn.Module]:
    """The layers that have a row for each token, by name."""
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # The model reads no tokens.
        return {}
    if not isinstance(ends[0], nn.Embedding):
        return {}
    names = {module: name for name, module in model.named_modules()}
    return {names[end]: end for end in ends if end is not None}


def _token_rows(
    model: Any, ids: Sequence[int], options: Mapping[str, Any]
) -> dict[str, list[int]] | None:
    """The rows to train in each embedding layer that is not trained whole."""
    layers: dict[str, Any] = embedding_layers(model)
    names = [name for name in layers if not _in(name, options["modules_to_save"] or ())]
    if len(layers) > 1 == len(names) == len({layer.weight for layer in layers.values()}):
        if options.get("ensure_weight_tying"):
            return None  # peft trains the other end whole too.
        if layers[names[0]] is model.get_input_embeddings():
            raise ValueError(
                "peft cannot train the added tokens beside an output layer that is tied to their "
                f"embeddings and is trained whole. Add {names[0]} to modules_to_save."
            )
    given = options.get("trainable_token_indices") or []
    rows = {name: {*ids, *(given if isinstance(given, list) else ())} for name in names}
    for end, more in given.items() if isinstance(given, dict) else ():
        rows.setdefault(next((n for n in names if _in(n, [end])), end), set()).update(more)
    return {name: sorted(found) for name, found in rows.items()} or None


def _in(name: str, ends: Sequence[str]) -> bool:
    """Whether `ends` names that module, or one that holds it."""
    return any(re.search(rf"(^|\.){re.escape(end)}($|\.)", name) for end in ends)


def _matches(model: nn.Module, target: str) -> list[str]:
    """The modules that `target` names if it is a regular expression, and otherwise none."""
    if re.fullmatch(r"[\w.]*", target):
        return []
    try:
        return [name for name, _ in model.named_modules() if re.fullmatch(target, name)]
    except re.error:
        return []


def _require_modules(model: nn.Module, wanted: list[str], option: str) -> None:
    """peft passes over a misspelt name as long as another one matches."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for end in wanted:
        if not any(name.endswith(f".{end}") for name in names):
            known = sorted(filter(str.isidentifier, {name.rpartition(".")[2] for name in names}))
            raise ConfigError(f"{option}: the model has no module '{end}'. {suggest(end, known)}")
