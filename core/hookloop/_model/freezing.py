"""Marks a part of the model, such as a teacher, as one that is not trained."""

from typing import TypeVar

import attrs
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def freeze(module: Module) -> Module:
    """Freezes `module` in place and returns it. Make it a part of the model in `build_model`.

    Use it for a teacher, a reference model or a fixed backbone. The module gets no gradients and
    stays in eval mode, even through `model.train()`. Checkpoints hold checksums in place of its
    weights. To train it later, call `requires_grad_()` and then `train()` on it.
    """
    module.requires_grad_(False).eval()
    vars(module)["train"] = _EvalWhileFrozen(module)
    return module


def frozen_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that have been passed to `freeze`."""
    return [m for m in model.modules() if isinstance(vars(m).get("train"), _EvalWhileFrozen)]


@attrs.frozen(eq=False)
class _EvalWhileFrozen:
    """Owns one module's `train` method. Unlike a closure, it follows the module into a copy."""

    _module: nn.Module

    def __call__(self, mode: bool = True) -> nn.Module:
        module = self._module
        is_trained = any(parameter.requires_grad for parameter in module.parameters())
        return type(module).train(module, mode and is_trained)
