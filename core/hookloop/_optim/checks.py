"""Checks what `build_optimizer` and `build_scheduler` return, whoever implements them."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from hookloop._config.problems import ConfigError
from hookloop._optim.schedules import NO_PLATEAU


def checked_optimizers(built: Any, ranks: int) -> tuple[Optimizer, ...]:
    optimizers = tuple(built) if isinstance(built, Sequence) else (built,)
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise ConfigError(
            f"build_optimizer must return an optimizer or a list of them, not {built}."
        )
    parameters = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    if len(set(parameters)) < len(parameters):
        raise ConfigError("build_optimizer gave one parameter to two optimizers. Give it to one.")
    for optimizer in filter(needs_closure, optimizers if ranks > 1 else ()):
        name = type(optimizer).__name__
        raise ConfigError(f"{name} computes the loss again, which works on one rank only.")
    return optimizers


def checked_scheduler(built: LRScheduler | None, total_steps: int | None) -> LRScheduler | None:
    if isinstance(built, ReduceLROnPlateau):
        raise ConfigError(f"build_scheduler: {NO_PLATEAU}")
    if isinstance(built, OneCycleLR) and built.total_steps < (total_steps or 0):
        raise ConfigError(
            f"OneCycleLR ends after {built.total_steps} steps, but the run has {total_steps}. "
            "Leave out schedule.total_steps, or in build_scheduler pass run.total_steps."
        )
    return built


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be given a function that computes the loss, as that of L-BFGS."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def may_draw(optimizer: Optimizer) -> bool:
    """Whether its `step` might use random numbers. None of torch's own does."""
    return not type(optimizer).__module__.startswith("torch.")
