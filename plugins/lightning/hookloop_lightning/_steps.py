"""Calls the module's `training_step` and its like, through whatever wraps the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hookloop_lightning._internals import Hooks


class Steps:
    """Owns the way into the module's step methods: compiled or not, and under DDP or FSDP."""

    def __init__(self, module: Any, hooks: Hooks, *, compiling: Any) -> None:
        """`compiling` is `train.compile`. Core compiles any blocks that it names."""
        self.wrapped: nn.Module = module
        self._module = module
        self._hooks = hooks
        self._compiles = compiling and not getattr(compiling, "blocks", ())
        self._mode = getattr(compiling, "mode", "default")
        self._methods: dict[str, tuple[Callable[..., Any], bool]] = {}

    def __call__(self, name: str, batch: Any, index: int, *loader: int) -> Any:
        method, takes_index = self._methods.get(name) or self._look_up(name)
        arguments = (batch, index, *loader) if takes_index else (batch, *loader)
        with self._hooks.running(name):
            if hasattr(self._module, "unshard"):
                return self._through(self._module, lambda: self._unsharded(method, arguments))
            is_reduced = name == "training_step" and self._module.automatic_optimization
            if is_reduced and self.wrapped is not self._module:
                return self._through(self.wrapped, lambda: method(*arguments))
            return method(*arguments)

    def _look_up(self, name: str) -> tuple[Callable[..., Any], bool]:
        method = getattr(self._module, name)
        takes_index = self._hooks.takes(name, "batch_idx", min_args=2)
        method = torch.compile(method, mode=self._mode) if self._compiles else method
        self._methods[name] = method, takes_index
        return self._methods[name]

    def _through(self, wrapper: nn.Module, step: Callable[[], Any]) -> Any:
        """DDP and FSDP do their work around `forward`, so the step takes its place for one call."""
        attributes = vars(self._module)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def forward() -> Any:
            del attributes["forward"]
            attributes.update(own)
            return step()

        attributes["forward"] = forward
        return wrapper()

    def _unsharded(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A `self(x)` in the step goes straight to `forward`. FSDP would free the weights after."""
        module = self._module
        before, module._compiled_call_impl = module._compiled_call_impl, module.forward
        try:
            return method(*arguments)
        finally:
            module._compiled_call_impl = before


@contextmanager
def as_holder_of_parts(module: nn.Module) -> Iterator[None]:
    """Has core shard each of the module's parts, and not the module.

    Manual optimization goes backward in the middle of the step, which FSDP does not allow inside
    the forward pass of a module that it has sharded.
    """
    cls = type(module)
    module.__class__ = type(cls.__name__, (cls,), {"forward": nn.Module.forward})
    try:
        yield
    finally:
        module.__class__ = cls
