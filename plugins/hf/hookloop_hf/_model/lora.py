"""Adds LoRA adapters to a model."""

from typing import Any

import attrs
from attrs.validators import ge, gt, lt
from torch import nn

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_hf._model.frozen_base import checksum_of, leave_out_base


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
    """The modules to adapt, by the end of their names, as in `[q_proj, v_proj]`. Default: every
    linear layer but the output's."""
    modules_to_save: list[str] = attrs.Factory(list)
    """Modules to train whole beside the adapters, named likewise."""


def adapt(model: nn.Module, lora: Lora, revision: str | None) -> nn.Module:
    import peft
    from transformers.pytorch_utils import Conv1D

    targets = [] if lora.target_modules == ["all-linear"] else lora.target_modules
    _require_modules(model, targets, "target_modules")
    _require_modules(model, lora.modules_to_save, "modules_to_save")
    checksum = checksum_of(model.parameters())
    options: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": targets or "all-linear",
        "modules_to_save": lora.modules_to_save or None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    try:
        adapted: nn.Module = peft.get_peft_model(
            model, peft.LoraConfig(**options), revision=revision
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"task.lora: {error}") from None
    leave_out_base(adapted, checksum)
    # The base model was loaded in eval mode, but peft's wrapper around it is in training mode.
    return adapted.train()


def _require_modules(model: nn.Module, wanted: list[str], option: str) -> None:
    """peft passes over a misspelt name as long as another one matches."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for end in wanted:
        if not any(name.endswith(f".{end}") for name in names):
            known = sorted(filter(str.isidentifier, {name.rpartition(".")[2] for name in names}))
            fix = suggest(end, known)
            raise ConfigError(f"task.lora.{option}: the model has no module '{end}'. {fix}")
