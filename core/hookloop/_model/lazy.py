"""Lazy modules, such as `nn.LazyLinear`, whose weights get their shapes from their first input."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookloop._model.modules import tensors_of


def lazy_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules that have a weight or a buffer with no shape yet."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False))))
    }


@contextmanager
def loading_lazy_modules(model: nn.Module) -> Iterator[None]:
    """Encloses `load_state_dict`, which shapes lazy weights but leaves their modules' sizes at 0.

    An instance norm would then refuse its input.
    """
    modules: list[Any] = list(lazy_modules(model).values())
    yield
    for module in modules:
        if lazy_modules(module):
            continue
        shape = next(tensors_of(module)).shape
        if getattr(module, "num_features", None) == 0:
            module.num_features = shape[0]
        elif getattr(module, "in_features", None) == 0 and isinstance(module, nn.Linear):
            module.in_features = shape[1]
        elif getattr(module, "in_channels", None) == 0 and hasattr(module, "transposed"):
            module.in_channels = shape[0] if module.transposed else shape[1] * module.groups


@contextmanager
def lazy_buffers_kept(model: nn.Module) -> Iterator[None]:
    """Encloses a forward pass. Lazy buffers keep the values with which it first shapes them."""
    first_values: dict[Tensor, Tensor] = {}

    def keep(module: nn.Module, _inputs: object) -> None:
        for buffer in module.buffers(recurse=False):
            if buffer in lazy and buffer not in first_values and not is_lazy(buffer):
                first_values[buffer] = buffer.detach().clone()

    lazy = set(filter(is_lazy, model.buffers()))
    with ExitStack() as hooks:
        for module in lazy_modules(model).values():  # This hook follows the one that shapes it.
            hooks.enter_context(module.register_forward_pre_hook(keep))
        yield
    with torch.no_grad():
        for buffer, values in first_values.items():
            buffer.copy_(values)
