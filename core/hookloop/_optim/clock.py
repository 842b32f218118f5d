"""What a schedule counts: steps, or epochs."""

from typing import Literal, Protocol

import attrs

Interval = Literal["step", "epoch"]


class Progress(Protocol):
    """The part of the run's position that a schedule may follow."""

    step: int
    epoch: int
    total_steps: int | None
    epoch_steps: int | None

    @property
    def total_epochs(self) -> int | None: ...


@attrs.frozen(eq=False)
class Clock:
    """Owns the schedule's unit, and reads the run's position in it."""

    progress: Progress
    interval: Interval

    def now(self) -> int:
        return self.progress.epoch if self.interval == "epoch" else self.progress.step

    def total(self) -> int | None:
        return self.progress.total_epochs if self.interval == "epoch" else self.progress.total_steps
