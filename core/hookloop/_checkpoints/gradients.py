"""The gradients that manual optimization leaves from one step to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hookloop._checkpoints.encoding import decode, encode


class KeptGradients:
    """Owns their part of a checkpoint. A task that adds up several steps' gradients needs it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        kept = {name: p.grad for name, p in self._model.named_parameters() if p.grad is not None}
        return {name: encode(gradient, f"{name}.grad") for name, gradient in kept.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._model.named_parameters():
            if name in state:
                saved = decode(state[name], like=parameter).to(parameter.device)
                # A fused optimizer takes a gradient to have the strides of its parameter.
                parameter.grad = (
                    saved if saved.is_sparse else torch.empty_like(parameter).copy_(saved)
                )
