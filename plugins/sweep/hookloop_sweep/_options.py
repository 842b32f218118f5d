"""The `sweep` section of a config."""

import math
from typing import Literal

import attrs
from attrs.validators import ge, gt, optional

from hookloop import RawValue

DEFAULT_METRIC = "val/loss"


def _check_number(_range: object, _field: object, value: RawValue) -> None:
    try:
        is_finite = math.isfinite(float(str(value)))
    except ValueError:
        is_finite = False
    if not is_finite:
        raise ValueError(f"expected a number, not {value}. Write it like 12, 0.5 or 3e-4.")


@attrs.frozen(kw_only=True)
class Range:
    """The numbers from `low` to `high`, both included."""

    low: RawValue = attrs.field(validator=_check_number)
    high: RawValue = attrs.field(validator=_check_number)
    log: bool = False
    step: float | None = attrs.field(default=None, validator=optional(gt(0)))
    points: int | None = attrs.field(default=None, validator=optional(ge(2)))

    def __attrs_post_init__(self) -> None:
        low, high = self.ends()
        if low >= high:
            raise ValueError(f"low ({self.low}) must be less than high ({self.high}).")
        if self.log and low <= 0:
            raise ValueError(f"a log scale cannot reach {self.low}. Give a low above 0.")
        if self.step is not None and (self.log or self.points):
            raise ValueError("'step' goes with neither 'log' nor 'points'. Use 'points' alone.")
        if self.step is not None and self.step > (high - low) * (1 + 1e-9):
            raise ValueError(f"a step of {self.step:g} is wider than the range. Make it smaller.")

    def ends(self) -> tuple[float, float]:
        return float(str(self.low)), float(str(self.high))


@attrs.frozen(kw_only=True)
class SweepOptions:
    """What to vary, how to search it, and how to score a trial. docs/sweeps.md describes each."""

    options: dict[str, Range | list[RawValue]] = attrs.field(factory=dict)
    search: Literal["grid", "random", "tpe"] | None = None
    trials: int | None = attrs.field(default=None, validator=optional(ge(1)))
    seed: int = attrs.field(default=0, validator=ge(0))
    metric: str = DEFAULT_METRIC
    mode: Literal["min", "max"] | None = None
    score: Literal["best", "last"] = "best"
    prune: Literal["median", "halving"] | None = None
    prune_after: int = attrs.field(default=1, validator=ge(1))
    startup_trials: int | None = attrs.field(default=None, validator=optional(ge(1)))

    def __attrs_post_init__(self) -> None:
        if self.mode is None and not self.metric.endswith(("loss", "/wer", "/cer")):
            raise ValueError(f"is more of {self.metric} better, or less? Set mode to max or min.")
        if self.method != "grid" and self.trials is None:
            raise ValueError(f"a {self.method} search has no end. Set 'trials'.")
        if self.method == "grid" and self.trials is not None:
            raise ValueError("a grid runs all its points. Leave out 'trials', or 'search: grid'.")
        if self.prune and self.metric.startswith("test/"):
            raise ValueError(f"{self.metric} comes too late to prune by. Use a val/ metric.")

    @property
    def method(self) -> str:
        return self.search or ("grid" if self.trials is None else "tpe")

    @property
    def pruning_rules(self) -> str:
        """All that decides which trials are pruned, besides their curves."""
        rules = self.prune, self.prune_after, self.startup_trials, self.metric, self.direction
        return " ".join(map(str, rules)) if self.prune else ""

    @property
    def direction(self) -> Literal["minimize", "maximize"]:
        return "maximize" if self.mode == "max" else "minimize"
