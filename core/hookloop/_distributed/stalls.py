"""Tells from another thread how long the loop has stood still, and where."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

logger = logging.getLogger("hookloop")

TICK = 0.25
"""Seconds between two looks at the loop."""


class Status(NamedTuple):
    """What a rank is doing."""

    heartbeats: int
    """A count that rises while the rank works."""
    step: int
    phase: str


class StallClock:
    """Owns the time since the last heartbeat. The loop's thread makes it, and another reads it."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self.status = status()
        """As of the last tick."""
        self.seconds = 0.0
        self._read_status = status
        self._last_tick = time.monotonic()
        self._loop_thread = threading.get_ident()

    def tick(self) -> None:
        status, now = self._read_status(), time.monotonic()
        # After a long gap between ticks the whole process was suspended, which is no stall.
        elapsed = min(now - self._last_tick, 4 * TICK)
        self.seconds = self.seconds + elapsed if status.heartbeats == self.status.heartbeats else 0
        self.status, self._last_tick = status, now

    def restart(self) -> None:
        self.seconds, self._last_tick = 0.0, time.monotonic()

    def stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames()[self._loop_thread])

    def place(self) -> str:
        frame = self.stack()[-1]
        return (
            f"at step {self.status.step} ({self.status.phase}), in {frame.filename}:{frame.lineno}"
        )


class StallReporter:
    """Owns the thread that reports a stall of a job with one rank.

    It ends nothing: nobody waits for a single rank, which may be building a model or sitting in a
    debugger. It leaves faulthandler's one timer to the program, since pytest and others use that.
    """

    def __init__(self, timeout: float, status: Callable[[], Status]) -> None:
        self._timeout = timeout
        self._clock = StallClock(status)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hookloop-stalls", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        clock, reported = self._clock, None
        while not self._stop.wait(TICK):
            clock.tick()
            if clock.seconds > self._timeout and reported != clock.status.heartbeats:
                reported = clock.status.heartbeats
                logger.warning(
                    "the job is stuck %s. Nothing has moved for %g s (train.timeout). It goes on "
                    "waiting: raise train.timeout if this is expected. Its stack is:\n%s",
                    clock.place(),
                    self._timeout,
                    "".join(clock.stack().format()).rstrip(),
                )


def say(text: str) -> None:
    """Writes past `logging` and `sys.stderr`, since a stuck thread may hold their locks."""
    with suppress(OSError):
        os.write(2, f"hookloop: {text}\n".encode(errors="backslashreplace"))
