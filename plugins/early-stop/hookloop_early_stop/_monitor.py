"""Follows one validation metric, and counts the validations since it last improved."""

import abc
import math
from collections.abc import Generator, Mapping
from typing import Any, Literal

import attrs
from attrs.validators import ge, lt

from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import suggest


def _check_metric(_plugin: object, _field: object, metric: str) -> None:
    if not metric.startswith("val/"):
        raise ValueError(f"'{metric}' is no validation metric. Give a full name, such as val/loss.")


@attrs.define
class MonitorState:
    """The best score so far and the counts of validations since. Checkpoints store its fields."""

    best: float | None = None
    step: int = 0
    """The step at which `best` was scored."""
    waited: int = 0
    """Validations without improvement."""
    resting: int = 0
    """Validations still to come that are not counted."""


@attrs.define(kw_only=True, eq=False)
class MetricMonitor(abc.ABC):
    """Owns the monitored metric's options and state. A subclass decides what a plateau leads to."""

    metric: str = attrs.field(default="val/loss", validator=_check_metric)
    """A validation metric, by its full name. A NaN or an infinity is never an improvement."""
    mode: Literal["min", "max"] | None = None
    """Whether less or more is better. A name that ends in `loss`, `/wer` or `/cer` needs none:
    less is."""
    min_delta: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """An improvement beats the last one by more than this."""

    _record: MonitorState = attrs.field(init=False, repr=False, factory=MonitorState)
    _validated: bool = attrs.field(init=False, repr=False, default=False)
    """Whether the next metrics follow a validation. A plugin may log a `val/` name at any step."""

    def __attrs_post_init__(self) -> None:
        less_is_better = self.metric.endswith(("loss", "/wer", "/cer"))
        if self.mode not in ("min", "max") and (self.mode or not less_is_better):
            raise ValueError(f"is more of {self.metric} better, or less? Set mode to max or min.")

    @abc.abstractmethod
    def _respond(self, run: Run, record: MonitorState) -> None:
        """Called once `record` includes a validation."""

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._record, self._validated = MonitorState(), False
        if run.config.eval.every is None:
            raise ConfigError(
                f"{self.metric} is to be watched, but only the last step is validated. "
                "Set eval.every to a number of steps, or to 'epoch'."
            )

    @hookimpl(wrapper=True, tryfirst=True)  # another wrapper may supply the data
    def build_dataset(self, split: str) -> Generator[None, object, object]:
        data = yield
        parts = data.values() if isinstance(data, Mapping) else [data]
        if split == "val" and all(part is None for part in parts):
            raise ConfigError(
                f"{self.metric} is to be watched, but the task has no validation data. "
                "Give it some, or switch the plugin off."
            )
        return data

    @hookimpl
    def on_eval_end(self, run: Run, split: str) -> None:
        # The validation before the first step is a baseline, which must not change the training.
        self._validated = split.startswith("val") and run.step > 0

    # The last step is validated even when it is not due. That validation is not counted: if the
    # run is lengthened later, it must go on as one that was long from the start.

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float]) -> None:
        if not self._validated:
            return
        self._validated = False
        validated = [name for name in metrics if name.startswith("val/")]
        if validated and self.metric not in run.metrics:
            fix = suggest(self.metric, validated)
            raise ConfigError(f"metric: validation gave no '{self.metric}'. {fix}")
        every = run.config.eval.every
        if isinstance(every, int) and run.step % every == 0:
            self._count_validation(run)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        if run.config.eval.every == "epoch":
            self._count_validation(run)

    def _count_validation(self, run: Run) -> None:
        record, score = self._record, run.metrics.get(self.metric, math.nan)
        if self._improves(score):
            record.best, record.step, record.waited = score, run.step, 0
        elif not record.resting:
            record.waited += 1
        record.resting = max(0, record.resting - 1)
        self._respond(run, record)

    def _improves(self, score: float) -> bool:
        best = self._record.best
        if best is None or not math.isfinite(score):
            return math.isfinite(score)
        if self.mode == "max":
            return score > best + self.min_delta
        return score < best - self.min_delta

    def _describe_plateau(self) -> str:
        record = self._record
        if record.best is None:
            return f"{self.metric} has never been finite"
        return f"{self.metric} has not improved on {record.best:.4g} since step {record.step}"

    def state_dict(self) -> dict[str, Any]:
        return {"watched": [self.metric, self.mode or "min"], **attrs.asdict(self._record)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        record = dict(state)
        # If --accept-changes has changed the metric or the mode, the stored best no longer applies.
        if record.pop("watched") == [self.metric, self.mode or "min"]:
            self._record = MonitorState(**record)
