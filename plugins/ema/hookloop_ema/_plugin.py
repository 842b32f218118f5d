"""The plugin: when the average moves, how far, and when it stands in for the weights."""

import logging
from collections.abc import Generator, Mapping
from typing import Any

import attrs
from attrs.validators import ge, le

from hookloop import Run, hookimpl
from hookloop_ema._average import WeightAverage

logger = logging.getLogger("hookloop.ema")


def _check_patterns(_plugin: object, _field: object, value: object) -> None:
    if isinstance(value, str) or not value:
        raise ValueError(f"must be a list of one or more patterns, as in [{value or 'generator'}].")


@attrs.define(kw_only=True, eq=False)
class EMA:
    """Keeps a moving average of the weights, which validation and test then score."""

    decay: float = attrs.field(default=0.999, validator=[ge(0), le(1)])
    """The factor by which a step's weights count less than the next step's. With 1, all steps count
    the same."""
    start: int = attrs.field(default=1, validator=ge(1))
    """The first step whose weights are averaged. Until then, the trained weights are scored."""
    debias: bool = True
    """Do not overweight the first step. `false` is the usual recurrence from a copy of the first
    step's weights, as in torch's `AveragedModel`."""
    include: tuple[str, ...] = attrs.field(default=("*",), validator=_check_patterns)
    """What to average: names of modules or parameters, with `*` for any text, as in `[generator]`.
    The rest of the model is scored and exported as it was trained."""

    _average: WeightAverage = attrs.field(init=False, repr=False)
    _total_weight: float = attrs.field(init=False, repr=False, default=0.0)
    """The sum of the weights of all steps in the average, where the latest step's is 1."""
    _final_average: dict[str, Any] | None = attrs.field(init=False, repr=False, default=None)
    """The average of a launch that has ended, which refers neither to the run nor to the model."""

    def __attrs_post_init__(self) -> None:
        if self.decay == 1 and not self.debias:
            raise ValueError("with decay 1 and no debias the average never moves. Change one.")

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._average = WeightAverage(run, self.include)
        self._total_weight, self._final_average = 0.0, None

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        self._average.check_patterns()
        if run.rank == 0 and run.total_steps is not None and self.start > run.total_steps:
            message = "nothing will be averaged: start is %d, and the run has %d steps"
            logger.warning(message, self.start, run.total_steps)

    @hookimpl(trylast=True)  # after any plugin that clamps or normalises the weights
    def on_step_end(self, run: Run) -> None:
        if run.updated and run.step >= self.start:
            usual = self._total_weight and not self.debias
            self._total_weight = self.decay * self._total_weight + 1
            self._average.update(1 - self.decay if usual else 1 / self._total_weight)

    @hookimpl(wrapper=True, tryfirst=True)
    def evaluate(self) -> Generator[None, None, None]:
        with self._average.swapped_in():
            return (yield)

    @hookimpl(trylast=True)
    def on_run_end(self) -> None:
        if hasattr(self, "_average"):  # An earlier plugin may have failed in on_run_start.
            self._final_average = self._average.state_dict()
            del self._average

    def state_dict(self) -> dict[str, Any]:
        return {"mass": self._total_weight, **(self._final_average or self._average.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._total_weight = state["mass"]
        self._average.load_state_dict(state)
