"""Activation checkpointing: modules whose forward pass runs again in the backward pass."""

import functools

from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_in_backward(module: nn.Module) -> None:
    # A wrapper module would change the names of the parameters.
    module.forward = functools.partial(_recomputed, module)


def _recomputed(module: nn.Module, *args: object, **kwargs: object) -> object:
    # Everything is passed by position, since torch keeps a device's random state only for the
    # tensors that it finds there.
    def forward(*values: object) -> object:
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        return type(module).forward(module, *values[: len(args)], **named)

    return checkpoint(forward, *args, *kwargs.values(), use_reentrant=False)
