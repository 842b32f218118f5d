"""Draws settings with Optuna's samplers.

The study is built anew from the sweep's record for each draw, and the sampler is seeded by the
draw's number. So there is no second store that a kill could leave behind the run folders, and a
sweep that is interrupted draws what an unbroken one would have.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from hookloop_sweep._names import digest
from hookloop_sweep._options import SweepOptions
from hookloop_sweep._record import Point, identity
from hookloop_sweep._results import Setting
from hookloop_sweep._space import Choices, Interval, Space

_TPE_STARTUP = 10
_TPE_ATTEMPTS = 10
"""How often TPE may propose a setting that has been tried, before one is drawn at random."""


class Search:
    """Owns the translation between a sweep's settings and Optuna's."""

    def __init__(self, options: SweepOptions, space: Space) -> None:
        self._options, self._space = options, space
        self._distributions = {key: _distribution(each) for key, each in space.dimensions.items()}

    def draw(self, number: int, history: Sequence[Setting]) -> Point:
        """A setting that is not in `history`. The space must have one left."""
        tried = {identity(setting.options) for setting in history}
        if self._options.method == "tpe":
            startup = self._options.startup_trials or _TPE_STARTUP
            sampler = TPESampler(seed=self._seed(number), n_startup_trials=startup)
            study = self._study(sampler)
            study.add_trials([self._as_trial(setting) for setting in history])
            for _ in range(_TPE_ATTEMPTS):
                if identity(setting := self._ask(study)) not in tried:
                    return setting
        return self.draw_at_random(number, tried)

    def draw_at_random(self, number: int, tried: Collection[object] = ()) -> Point:
        study = self._study(RandomSampler(seed=self._seed(number)))
        draws = (self._ask(study) for _ in itertools.count())
        return next(setting for setting in draws if identity(setting) not in tried)

    def _seed(self, number: int) -> int:
        return int(digest([self._options.seed, number])[:8], 16)

    def _study(self, sampler: BaseSampler) -> optuna.Study:
        return optuna.create_study(sampler=sampler, direction=self._options.direction)

    def _ask(self, study: optuna.Study) -> Point:
        drawn = study.ask(self._distributions).params
        return {
            key: each.spell(drawn[key]) if isinstance(each, Interval) else drawn[key]
            for key, each in self._space.dimensions.items()
        }

    def _as_trial(self, setting: Setting) -> FrozenTrial:
        params = {
            key: _number(each, text) if isinstance(each, Interval) else text
            for key, text in setting.options.items()
            for each in [self._space.dimensions[key]]
        }
        outcome: dict[str, Any]
        if setting.state == "finished" and setting.mean is not None and math.isfinite(setting.mean):
            outcome = {"state": TrialState.COMPLETE, "value": setting.mean}
        elif setting.state == "pruned":
            values = dict(enumerate(setting.trials[0].curve.values(), 1))
            outcome = {"state": TrialState.PRUNED, "intermediate_values": values}
        elif setting.state in ("finished", "failed"):
            # TPE ignores a failed trial, and so goes on trying where training diverges. It ranks
            # a pruned one that has no values below all others.
            outcome = {"state": TrialState.PRUNED}
        else:
            outcome = {"state": TrialState.RUNNING}  # TPE keeps away from these.
        return optuna.create_trial(params=params, distributions=self._distributions, **outcome)


def _distribution(dimension: Choices | Interval) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.texts)
    low, high, log, step = dimension.low, dimension.top, dimension.log, dimension.step
    if dimension.is_whole:
        return IntDistribution(int(low), int(high), log=log, step=int(step or 1))
    return FloatDistribution(low, high, log=log, step=step)


def _number(interval: Interval, text: str) -> float:
    return int(text) if interval.is_whole else float(text)
