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
    token_budget: int | None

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
        """Until a step has shown its tokens, a budget stands for the longest run it allows."""
        progress = self.progress
        if self.interval == "step":
            return progress.total_steps or progress.token_budget
        return progress.total_epochs or (progress.token_budget if progress.epoch_steps else None)
