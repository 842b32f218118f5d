"""Questions about a model's modules, and their modes."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from hookloop._config.problems import ConfigError, suggest


def require_module(value: object, source: str) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise ConfigError(f"{source} must return a torch.nn.Module, not {type(value).__name__}.")
    return value


def of_classes(model: nn.Module, names: Sequence[str], option: str) -> list[nn.Module]:
    present = {type(module).__name__ for module in model.modules()}
    if missing := [name for name in names if name not in present]:
        hint = suggest(missing[0], sorted(present))
        raise ConfigError(f"{option}: the model has no module of class '{missing[0]}'. {hint}")
    return [module for module in model.modules() if type(module).__name__ in names]


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in tensors_of(model))


def children_first(model: nn.Module) -> list[nn.Module]:
    """The order in which the modules' constructors finished, and so drew their weights."""
    below = (module for child in model.children() for module in children_first(child))
    return [*dict.fromkeys(below), model]


@contextmanager
def eval_mode(*models: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back: a frozen BatchNorm stays frozen."""
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():  # Parents come first, and train() is recursive.
            if module.training != training:
                module.train(training)


def has_forward(module: nn.Module) -> bool:
    """False for a module that only holds its parts, as a GAN holds its two networks."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)
