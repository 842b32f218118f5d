"""Where the run stands."""

import math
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
        """Under a token budget it is an estimate, which is renewed with each step."""
        self.token_budget = options.tokens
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
        self.epoch_steps: int | None = None
        """The steps that an epoch has with the data as it was built, on the rank with most."""
        self._extra_steps = 0
        """What the epochs up to the latest change of the data had beyond `epoch_steps` each."""
        self._ramp_steps: Sequence[int] = ()
        """The steps that a rising batch size adds to each of the first epochs."""
        self._planned_steps: int | None = None
        """The run's steps by `train.steps` and `train.epochs` alone."""
        self._tokens = 0.0

    @property
    def at_end(self) -> bool:
        """Whether the run has had all the steps, epochs or tokens that its config asks for."""
        if self.token_budget is not None and self._tokens >= self.token_budget:
            return True
        steps, epochs = self._max_steps, self._max_epochs
        return (steps is not None and self.step >= steps) or (
            epochs is not None and self.epoch + self.epoch_over >= epochs
        )

    @property
    def total_epochs(self) -> int | None:
        """The epochs that the run will begin, the last of which may be cut short."""
        if self.total_steps is None or not self.epoch_steps:
            return self._max_epochs
        left = self.total_steps - self._extra_steps
        for epochs in range(1, len(self._ramp_steps) + 1):
            if self._steps_in(epochs) >= left:
                return epochs
        return math.ceil((left - sum(self._ramp_steps)) / self.epoch_steps)

    def _steps_in(self, epochs: int) -> int:
        return epochs * (self.epoch_steps or 0) + sum(self._ramp_steps[:epochs])

    def count_steps(self, in_an_epoch: Sequence[int | None], ramp: Sequence[int] = ()) -> None:
        """Works out `total_steps` from each rank's steps, which are None where it has no length."""
        known = [steps for steps in in_an_epoch if steps is not None]
        self.epoch_steps = max(known) if len(known) == len(in_an_epoch) else None
        self._ramp_steps = ramp
        self._lay_out(extra_steps=0)

    def keep_count(self, length: Mapping[str, Any] | None) -> bool:
        """Counts as the launch that saved `length` did. False if its epochs had other steps."""
        if length is None or length["epoch_steps"] != self.epoch_steps:
            return False
        self._ramp_steps = length.get("ramp_steps", ())
        self._lay_out(length["extra_steps"])
        return True

    def keep_total(self, total_steps: int | None) -> None:
        """For a launch that does not train, and has nothing to count the steps from."""
        self.total_steps = total_steps

    def recount_steps(self, left_in_epoch: Sequence[int | None]) -> None:
        """Counts from here on, for data that has changed since the last launch."""
        if self.epoch_steps is not None:
            end_of_epoch = self.step + max(steps or 0 for steps in left_in_epoch)
            self._lay_out(end_of_epoch - self._steps_in(self.epoch + 1), at_least=self.step)

    def _lay_out(self, extra_steps: int, at_least: int = 0) -> None:
        self._extra_steps, self.total_steps = extra_steps, self._max_steps
        if self._max_epochs is not None and self.epoch_steps is not None:
            total = max(at_least, extra_steps + self._steps_in(self._max_epochs))
            self.total_steps = min(total, self._max_steps or total)
        self._planned_steps = self.total_steps
        self.note_tokens(self._tokens)

    def note_tokens(self, tokens: float) -> None:
        """Takes the steps to come to have as many tokens as those so far had on average.

        The share of `total_steps` that is done is then the share of the budget that is spent. So
        whatever follows `total_steps`, as schedules and ETAs do, follows the budget.
        """
        self._tokens, budget, done = tokens, self.token_budget, self.step + self.in_step
        if budget is not None and tokens > 0:
            total = done if tokens >= budget else max(done + 1, math.ceil(done * budget / tokens))
            self.total_steps = min(total, self._planned_steps or total)

    def planned_end_of_epoch(self) -> int | None:
        """The step at which this epoch ends by `total_steps`, if that rests on the epochs."""
        if self._max_epochs is None or self.epoch_steps is None:
            return None
        if self._planned_steps != self._max_steps:
            return self._extra_steps + self._steps_in(self.epoch + 1)
        return self._max_steps if self.epoch + 1 == self._max_epochs else None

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
        length: dict[str, Any] = {"epoch_steps": self.epoch_steps, "extra_steps": self._extra_steps}
        if self._ramp_steps:
            length["ramp_steps"] = list(self._ramp_steps)
        if self.token_budget is not None:
            length["tokens"] = self._tokens
        return {**place, "length": length, "events": events}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The run's length is not restored, since the config may have changed it."""
        events = state["events"]
        self.seek(state["step"], state["epoch"])
        self.epoch_started, self.step_finished = events["epoch_started"], events["step_concluded"]
        self.evaluated = events["evaluated"]
