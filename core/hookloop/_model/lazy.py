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
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undoes what forward passes do to buffers. A lazy one keeps the values that it starts with."""
    kept: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}

    def keep(module: nn.Module, *_: object) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            if (module, name) not in kept and not is_lazy(buffer):
                kept[module, name] = buffer, buffer.detach().clone()

    for module in model.modules():
        keep(module)
    with ExitStack() as hooks:
        for module in lazy_modules(model).values():  # This hook follows the one that shapes it.
            hooks.enter_context(module.register_forward_pre_hook(keep))
        yield
    with torch.no_grad():
        for (module, name), (buffer, copy) in kept.items():
            setattr(module, name, buffer.copy_(copy) if buffer.shape == copy.shape else copy)
