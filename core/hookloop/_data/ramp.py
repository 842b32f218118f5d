"""A batch size that rises over a run's first steps."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from hookloop._config.problems import ConfigError
from hookloop._config.schema import TrainOptions


@attrs.frozen
class Ramp:
    """Owns the size of each step, which follows from the step's number alone."""

    start: int
    end: int
    steps: int
    steps_done: Callable[[], int]
    """Gives `run.step`."""

    def size_at(self, step: int) -> int:
        """The samples of the step that follows `step` steps."""
        return self.start + (self.end - self.start) * min(step, self.steps) // self.steps

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for a worker has the step as it stands, and nothing else of the run."""
        return Ramp, (self.start, self.end, self.steps, functools.partial(int, self.steps_done()))


def ramp_of(options: TrainOptions, steps_done: Callable[[], int]) -> Ramp | None:
    start, steps = options.start_batch_size, options.ramp_steps
    if start is None and steps is None:
        return None
    if start is None or steps is None:
        raise ConfigError("train.start_batch_size and train.ramp_steps go together. Set both.")
    if start > options.batch_size:
        raise ConfigError(
            f"train.start_batch_size is {start}, and the ramp can only rise to train.batch_size, "
            f"which is {options.batch_size}. Lower the one or raise the other."
        )
    return Ramp(start, options.batch_size, steps, steps_done)
