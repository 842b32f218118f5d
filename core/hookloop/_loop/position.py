"""Where the run stands."""

from collections.abc import Mapping, Sequence
from typing import Any

from hookloop._config.schema import TrainOptions


class Position:
    """Owns the step, the epoch, the run's length, and which of their events have fired.

    A checkpoint can fall between any two events. The flags keep a resumed run from firing one
    twice, or not at all. Every rank has the same position.
    """

    def __init__(self, options: TrainOptions) -> None:
        self.step = 0
        self.epoch = 0
        self.total_steps: int | None = None
        self.in_step = False
        """Whether a step has begun and is not counted yet."""
        self.step_finished = True
        """Whether all that follows `on_step_end` is done: validation, the row, the epoch's end."""
        self.evaluated: list[str] = []
        """The splits that have been scored at this step."""
        self.epoch_started = False
        self.epoch_over = False
        """Whether every rank has used up the epoch's data."""
        self.training_over = False
        self._max_steps = options.steps
        self._max_epochs = options.epochs

    @property
    def at_end(self) -> bool:
        """Whether the run has had all the steps or all the epochs that its config asks for."""
        steps, epochs = self._max_steps, self._max_epochs
        return (steps is not None and self.step >= steps) or (
            epochs is not None and self.epoch + self.epoch_over >= epochs
        )

    def count_steps(self, by_rank: Sequence[tuple[Any, Any]]) -> None:
        """Works out `total_steps` from each rank's steps in a whole epoch and in what is left of
        this one. Either is None where the data has no length."""
        if self._max_epochs is None or any(None in pair for pair in by_rank):
            self.total_steps = self._max_steps
            return
        in_each, in_this = map(max, zip(*by_rank, strict=True))
        total = self.step + max(0, in_this + (self._max_epochs - self.epoch - 1) * in_each)
        self.total_steps = min(total, self._max_steps or total)

    def start_epoch(self) -> None:
        self.epoch_started = True

    def begin_step(self) -> None:
        self.in_step = True

    def advance(self) -> None:
        self.step += 1
        self.in_step = self.step_finished = False
        self.evaluated = []

    def note_data(self, *, any_left: bool) -> None:
        self.epoch_over = not any_left

    def note_evaluated(self, split: str) -> None:
        self.evaluated.append(split)

    def finish_step(self) -> None:
        self.step_finished = True

    def reopen_step(self) -> None:
        """Has the loop go through what follows the step once more, to end the epoch there."""
        self.step_finished = False

    def forget_evaluations(self) -> None:
        self.evaluated = []

    def next_epoch(self) -> None:
        self.epoch += 1
        self.epoch_started = self.epoch_over = False

    def end_training(self) -> None:
        self.training_over = True

    def seek(self, step: int, epoch: int) -> None:
        self.step, self.epoch = step, epoch

    def state_dict(self) -> dict[str, Any]:
        events = {
            "epoch_started": self.epoch_started,
            "step_concluded": self.step_finished,
            "evaluated": list(self.evaluated),
        }
        place = {"step": self.step, "epoch": self.epoch, "total_steps": self.total_steps}
        return {**place, "events": events}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The run's length is not restored, since the config may have changed it."""
        events = state["events"]
        self.seek(state["step"], state["epoch"])
        self.epoch_started, self.step_finished = events["epoch_started"], events["step_concluded"]
        self.evaluated = events["evaluated"]
