"""What a training loop and a `LaunchTracker` know of each other."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

import torch

Phase = Literal["data_wait", "forward", "backward", "optimizer", "paused"]


class Job(Protocol):
    """One rank of the loop that is being recorded. The tracker reads each fact as it needs it."""

    @property
    def dir(self) -> Path:
        """The run's folder. The files go into its `telemetry/`."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def step(self) -> int:
        """The steps that the run has finished, in earlier launches too."""

    @property
    def hooks_between_steps(self) -> Collection[str]:
        """The hooks that run outside a step's phases, but whose work holds other ranks up."""

    def broadcast(self, number: int) -> int:
        """Returns rank 0's `number`. Every rank calls this once, from `open_folder`."""

    def holds_dir(self) -> bool:
        """Whether this job may still write in `dir`."""

    def replicated_parameters(self) -> Iterable[torch.Tensor]:
        """The parameters under DDP, whose last gradient ends a rank's own work. Otherwise none."""

    def timed(self, add: Callable[[str, str, float], None]) -> AbstractContextManager[object]:
        """While this is entered, the loop calls `add(plugin, hook, seconds)` after each hook."""


class Phases(Protocol):
    """Divides the step under way. A step begins in `data_wait`."""

    def switch_to(self, phase: Phase) -> None:
        """Begins a phase. Time that is `paused` is no part of the step's duration."""

    def await_batch(self) -> None:
        """Begins the data wait for one more batch, before which no update has come."""

    def begin_batch(self, update: str | None) -> None:
        """A batch of this update begins. Only a loop with several updates in a step needs it."""

    def note_loading_ahead(self, seconds: float) -> None:
        """The last backward pass was followed by this wait for the next step's batch."""

    def end_batches(self, update: str | None) -> None:
        """The update's last backward pass is over. It goes with `begin_batch`."""
