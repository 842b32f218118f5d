"""The buffers that a checkpoint holds, such as the statistics that batch norm keeps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class Buffers:
    """Owns a copy of a model's saved buffers, from which a step's changes can be undone."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        self._places = [
            (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in saved
        ]
        self._remembered: list[tuple[nn.Module, str, Tensor, Tensor]] = []

    def current(self) -> list[Tensor]:
        """The buffers are looked up each time, as a module may replace one."""
        return [getattr(module, name) for module, name in self._places]

    def remember(self) -> None:
        self._remembered = [
            (module, name, buffer, buffer.detach().clone())
            for (module, name), buffer in zip(self._places, self.current(), strict=True)
            if buffer is not None and not is_lazy(buffer)
        ]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Gives the model copies of its buffers, for a forward pass that must leave no trace."""
        own = [
            (module, name, buffer)
            for (module, name), buffer in zip(self._places, self.current(), strict=True)
            if buffer is not None and not is_lazy(buffer)
        ]
        for module, name, buffer in own:
            setattr(module, name, buffer.detach().clone())
        try:
            yield
        finally:
            for module, name, buffer in own:
                setattr(module, name, buffer)

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, copy in self._remembered:
            setattr(module, name, buffer.copy_(copy) if buffer.shape == copy.shape else copy)
