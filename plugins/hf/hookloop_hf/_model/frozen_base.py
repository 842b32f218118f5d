"""Keeps the frozen base of an adapted model out of its `state_dict()`."""

import hashlib
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from hookloop import ConfigError

CHECKSUM = "base_checksum"


def checksum_of(weights: Iterable[Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for weight in weights:  # in bf16, so that it is the same base under either `dtype`
        rounded = weight.detach().to("cpu", torch.bfloat16).reshape(-1)
        digest.update(rounded.view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def leave_out_base(model: nn.Module, names: set[str], checksum: Tensor, section: str) -> None:
    """Stores the base's checksum in place of its weights, in checkpoints and in exports alike.

    `section` is the part of the config that has the option `lora`.
    """
    base = _FrozenBase(names, checksum, section)
    model.register_state_dict_post_hook(lambda *args: base.leave_out(*args))
    model.register_load_state_dict_pre_hook(base.put_back)


@attrs.frozen
class _FrozenBase:
    """The frozen parameters' names and checksum, with the state_dict hooks that leave them out."""

    names: set[str]
    checksum: Tensor
    section: str

    def leave_out(self, model: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, parameter in self._parameters(model).items():
            if parameter.requires_grad:
                raise ConfigError(
                    f"{name} has been unfrozen, but a LoRA checkpoint leaves the base out. Name "
                    f"its module in {self.section}.lora.modules_to_save instead."
                )
            state.pop(prefix + name, None)
        state[prefix + CHECKSUM] = self.checksum

    def put_back(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        saved = state.pop(prefix + CHECKSUM, None)
        if saved is None:
            raise ConfigError(
                "these weights are not from a LoRA run. To adapt a model that was trained whole, "
                "give the task its RUN/hf folder as the model."
            )
        if not torch.equal(saved.cpu(), self.checksum):
            raise ConfigError(
                "these adapters were trained on other base weights than the task's model has now. "
                "Name that base, by its revision if the hub's has moved on, or choose another "
                "run.dir."
            )
        # torch sees that copying a tensor to itself takes no work.
        state.update({prefix + name: weight for name, weight in self._parameters(model).items()})

    def _parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters = model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if name in self.names}
