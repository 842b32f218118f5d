"""Adds LoRA adapters to a model, and keeps its frozen base out of `state_dict()`."""

import hashlib
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from attrs.validators import ge, gt, lt
from torch import Tensor, nn

from hookloop import ConfigError
from hookloop.kit import suggest

_CHECKSUM = "base_checksum"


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
    checksum = _checksum(model.parameters())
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
    _leave_out_base(adapted, checksum)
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


def _checksum(weights: Iterable[Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for weight in weights:  # in bf16, so that it is the same base under either `dtype`
        rounded = weight.detach().to("cpu", torch.bfloat16).reshape(-1)
        digest.update(rounded.view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def _leave_out_base(model: nn.Module, checksum: Tensor) -> None:
    """Stores the base's checksum in place of its weights, in checkpoints and in exports alike."""
    parameters = model.named_parameters(remove_duplicate=False)
    base = _FrozenBase(
        {name for name, parameter in parameters if not parameter.requires_grad}, checksum
    )
    model.register_state_dict_post_hook(lambda *args: base.leave_out(*args))
    model.register_load_state_dict_pre_hook(base.put_back)


@attrs.frozen
class _FrozenBase:
    """The frozen parameters' names and checksum, with the state_dict hooks that leave them out."""

    names: set[str]
    checksum: Tensor

    def leave_out(self, model: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, parameter in self._parameters(model).items():
            if parameter.requires_grad:
                raise ConfigError(
                    f"{name} has been unfrozen, but a LoRA checkpoint leaves the base out. Name "
                    "its module in task.lora.modules_to_save instead."
                )
            state.pop(prefix + name, None)
        state[prefix + _CHECKSUM] = self.checksum

    def put_back(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        saved = state.pop(prefix + _CHECKSUM, None)
        if saved is None:
            raise ConfigError(
                "these weights are not from a LoRA run. To adapt a model that was trained whole, "
                "name its RUN/hf folder in task.model."
            )
        if not torch.equal(saved.cpu(), self.checksum):
            raise ConfigError(
                "these adapters were trained on other base weights than task.model has now. Name "
                "that base, by task.revision if the hub's has moved on, or choose another run.dir."
            )
        # torch sees that copying a tensor to itself takes no work.
        state.update({prefix + name: weight for name, weight in self._parameters(model).items()})

    def _parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters = model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if name in self.names}
