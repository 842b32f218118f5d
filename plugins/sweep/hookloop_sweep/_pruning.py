"""Asks Optuna's pruners whether a trial is worth going on with."""

import math
import warnings
from collections.abc import Iterable

import optuna
from optuna.pruners import BasePruner, MedianPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler

from hookloop_sweep._options import SweepOptions
from hookloop_sweep._record import Trial

_MEDIAN_STARTUP = 5
_HALVING_FACTOR = 3


class Pruner:
    """Owns a study in memory, which has heard the curve of every trial that is judged.

    Trials are compared by the number of their validations, and not by step, so that one for each
    epoch compares trials whose batch sizes differ.
    """

    def __init__(self, options: SweepOptions, earlier: Iterable[Trial]) -> None:
        self._study = optuna.create_study(
            sampler=RandomSampler(), pruner=_pruner(options), direction=options.direction
        )
        self._twins: dict[Trial, optuna.Trial] = {}
        self._heard: dict[Trial, int] = {}
        for trial in earlier:
            self.should_prune(trial)
            self.note_end(trial)

    def should_prune(self, trial: Trial) -> bool:
        """Judges the part of the trial's curve that is new."""
        if trial not in self._twins:
            self._twins[trial], self._heard[trial] = self._study.ask(), 0
        twin, verdict = self._twins[trial], False
        for value in list(trial.curve.values())[self._heard[trial] :]:
            self._heard[trial] += 1
            # Optuna prunes a NaN and leaves it out of comparisons, but an infinity could lead.
            twin.report(value if math.isfinite(value) else math.nan, self._heard[trial])
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Only NaNs.
                verdict = twin.should_prune()  # Halving notes a value only when it is asked.
        return verdict

    def note_end(self, trial: Trial) -> None:
        if trial.state == "finished":
            self.should_prune(trial)
            self._study.tell(self._twins[trial], 0.0)  # The pruners use only its curve.


def _pruner(options: SweepOptions) -> BasePruner:
    if options.prune == "halving":
        return SuccessiveHalvingPruner(options.prune_after, reduction_factor=_HALVING_FACTOR)
    startup = options.startup_trials or _MEDIAN_STARTUP
    return MedianPruner(n_startup_trials=startup, n_warmup_steps=options.prune_after)
