"""Checks what `build_optimizer` and `build_scheduler` return, whoever implements them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from hookloop._config.problems import ConfigError
from hookloop._optim.on_shards import check_on_shards
from hookloop._optim.schedules import NO_PLATEAU
from hookloop.kit import is_sharded


def checked_optimizers(
    built: Any,
) -> tuple[tuple[Optimizer, ...], dict[str, tuple[Optimizer, ...]]]:
    """Returns all the optimizers, and those of each name if `built` is a mapping."""
    if not isinstance(built, Mapping):
        return _stepping_together(built), {}
    for name in built or [""]:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise ConfigError(
                f"build_optimizer named an optimizer {name!r}. Use letters, digits, _ and -."
            )
    named = {name: _stepping_together(each) for name, each in built.items()}
    return tuple(dict.fromkeys(each for some in named.values() for each in some)), named


def _stepping_together(built: Any) -> tuple[Optimizer, ...]:
    optimizers = tuple(built) if isinstance(built, Sequence) else (built,)
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise ConfigError(
            "build_optimizer must return an optimizer, a list of them, or a mapping of them by "
            f"name, not {built}."
        )
    parameters = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    if len(set(parameters)) < len(parameters):
        raise ConfigError(
            "build_optimizer gave one parameter to two optimizers. Give it to one, or name the "
            "optimizers and update them in turn in train_step."
        )
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS) and any(map(is_sharded, parameters)):
            raise ConfigError("LBFGS needs whole parameters. Use train.strategy: ddp.")
        check_on_shards(optimizer)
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


def may_use_randomness(optimizer: Optimizer) -> bool:
    """Whether its `step` might use random numbers. None of torch's own does."""
    return not type(optimizer).__module__.startswith("torch.")
