"""Tells the time spent training from the time spent on validation and saves."""

from collections.abc import Generator
from time import perf_counter
from typing import TypeVar

import torch

T = TypeVar("T")


def synchronized_time(device: torch.device) -> float:
    """The time, once `device` has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter()


class Stopwatch:
    """Owns the start of the current lap, and how much of the lap was not spent on training."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lap_start = self._marked = synchronized_time(device)
        self._left_out = 0.0
        self._started = False

    def start(self) -> None:
        """Starts the first lap at the first epoch or step, so core's set-up is not counted."""
        if not self._started:
            self._started = True
            self.lap()

    def mark(self) -> float:
        """Notes that everything until now was training, and returns the time."""
        self._marked = perf_counter()
        return self._marked

    def leave_out(self) -> Generator[None, T, T]:
        """Wraps a hook, and leaves out the time from the last mark to the hook's end.

        The span reaches back because core gathers the state, and waits for an earlier save, before
        it fires any hook. If the hook raises, the mark stays, and the next span covers this one.
        """
        entered = perf_counter()
        # Work that is still queued on the device belongs to training, so the wait for it moves the
        # mark.
        self._marked += synchronized_time(self._device) - entered
        result = yield
        now = synchronized_time(self._device)
        self._left_out += now - self._marked
        self._marked = now
        return result

    def lap(self) -> float:
        """The seconds of training since the last lap."""
        now = synchronized_time(self._device)
        seconds = now - self._lap_start - self._left_out
        self._lap_start = self._marked = now
        self._left_out = 0.0
        return seconds
