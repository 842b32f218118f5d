"""What this rank is doing at the moment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

Phase = Literal[
    "setup", "data", "forward", "backward", "optimizer", "evaluation", "checkpoint", "events"
]
Ending = Literal[
    "finished", "stopped", "paused", "signalled", "failed", "already_finished", "evaluated"
]


class Activity:
    """Owns the phase, the split and the batch in hand, and the heartbeat that the watchdog reads.

    None of this outlives the launch, so no checkpoint holds it.
    """

    def __init__(self) -> None:
        self.phase: Phase = "setup"
        self.heartbeats = 0
        self.split = "train"
        self.batch: Any = None
        self.batch_number = 0
        """The place of the batch in this rank's share of the step, or in the evaluated split."""
        self.batch_seed = 0
        self.batch_indices: Sequence[int] | None = None
        self.data_wait = 0.0
        self.update: str | None = None
        """The name of the update under way."""
        self.updates = 0
        """How many updates `train_step` has made in this step."""
        self.may_update = False
        self.ending: Ending | None = None

    def enter(self, phase: Phase, batch: Any = None) -> None:
        """Notes what `on_error` would be told, and shows the watchdog that the rank lives."""
        self.phase, self.batch = phase, batch
        self.heartbeats += 1

    def turn_to_batch(self, number: int, seed: int) -> None:
        self.batch_number, self.batch_seed = number, seed

    def note_indices(self, indices: Sequence[int] | None) -> None:
        self.batch_indices = indices

    def add_data_wait(self, seconds: float) -> None:
        if self.split == "train":
            self.data_wait += seconds

    def leave_batches(self) -> None:
        self.batch_number = 0

    @contextmanager
    def driving(self) -> Iterator[None]:
        """Encloses `train_step`."""
        self.may_update = True
        try:
            yield
        finally:
            self.may_update, self.updates = False, 0

    @contextmanager
    def updating(self, name: str | None) -> Iterator[None]:
        """After a failure the name stays, so that `on_error` can see which update it was."""
        self.update, self.may_update = name, False
        yield
        self.update, self.may_update = None, True
        self.updates += 1

    @contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        self.split = split
        try:
            yield
        finally:
            self.split = "train"
            self.leave_batches()

    def end(self, ending: Ending) -> None:
        self.ending = ending
