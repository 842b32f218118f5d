"""Checks what `build_optimizer` and `build_scheduler` return, whoever implements them."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
)

from hookloop._config.problems import ConfigError
from hookloop._optim.clock import Clock, Progress
from hookloop._optim.on_shards import check_on_shards
from hookloop._optim.schedules import NO_PLATEAU
from hookloop.kit import is_sharded

logger = logging.getLogger("hookloop")

_SHORT_EPOCH = 10
"""With fewer steps than this in an epoch, a count of steps can pass for one of epochs."""
_NEGLIGIBLE = 1e-4
"""At this share of its base rate, a run has as good as stopped learning."""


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


def checked_scheduler(built: LRScheduler | None, clock: Clock) -> LRScheduler | None:
    if isinstance(built, ReduceLROnPlateau):
        raise ConfigError(f"build_scheduler: {NO_PLATEAU}")
    total = (clock.total() or 0) if clock.progress.token_budget is None else 0
    if isinstance(built, OneCycleLR) and built.total_steps < total:
        raise ConfigError(
            f"OneCycleLR ends after {built.total_steps} {clock.interval}s, but the run has "
            f"{total}. Leave out schedule.total_steps, or in build_scheduler pass run.total_steps."
        )
    return built


def warn_if_meant_for_epochs(schedulers: Sequence[LRScheduler | None], progress: Progress) -> None:
    """Scripts step most of torch's schedulers once an epoch, and their numbers get copied."""
    steps, epochs = progress.epoch_steps or 0, progress.total_epochs or 0
    if steps < _SHORT_EPOCH or epochs < 2:
        return
    for scheduler in schedulers:
        if _is_spent_at_once(scheduler, steps, epochs):
            logger.warning(
                "%s is stepped after every step, so its whole decay falls in the first of %d "
                "epochs. If its numbers count epochs, set schedule.interval to epoch. If you mean "
                "steps, set it to step.",
                type(scheduler).__name__,
                epochs,
            )
            return


def _is_spent_at_once(scheduler: LRScheduler | None, epoch_steps: int, epochs: int) -> bool:
    if isinstance(scheduler, StepLR | ExponentialLR):
        decays: int = epoch_steps // getattr(scheduler, "step_size", 1)
        return scheduler.gamma < 1 and scheduler.gamma**decays < _NEGLIGIBLE
    if isinstance(scheduler, MultiStepLR):
        return 0 < max(scheduler.milestones, default=0) <= min(epochs, epoch_steps)
    return isinstance(scheduler, CosineAnnealingLR) and scheduler.T_max == epochs <= epoch_steps


def may_use_randomness(optimizer: Optimizer) -> bool:
    """Whether its `step` might use random numbers. None of torch's own does."""
    return not type(optimizer).__module__.startswith("torch.")
