"""Says when a save is due by the clock, and when a launch must pause to end in time."""

import math
import time

# This share of the time limit is left for what runs before and after the launch's hooks.
_MARGIN = 0.02


class SaveTimer:
    """Owns a launch's timings: when it began and last saved, and its longest step and save."""

    def __init__(self, every_minutes: float | None, max_minutes: float | None) -> None:
        self._every = 60 * (every_minutes or math.inf)
        self._limit = 60 * (max_minutes or math.inf)
        self._started = self._saved = self._ticked = time.monotonic()
        self._ticks = 0
        self._longest_tick = 0.0
        self._longest_save: float | None = None
        self._longest_upload = 0.0

    def start_training(self) -> None:
        self._saved = self._ticked = time.monotonic()

    def tick(self) -> None:
        """Marks a point at which the launch could pause: the end of a step or of an eval batch."""
        now = time.monotonic()
        self._ticks += 1
        # The first step compiles and starts workers, so its time counts only until the second step
        # has been timed.
        earlier = self._longest_tick if self._ticks > 2 else 0.0
        self._longest_tick, self._ticked = max(earlier, now - self._ticked), now

    def start_save(self) -> None:
        self._saved = time.monotonic()
        self._longest_save = self._longest_save or 0.0

    def return_to_loop(self) -> None:
        """The wait for a save is no part of the next step's time."""
        self._ticked = time.monotonic()

    def end_save(self) -> None:
        self._longest_save = max(self._longest_save or 0.0, time.monotonic() - self._saved)

    def note_upload(self, seconds: float) -> None:
        self._longest_upload = max(self._longest_upload, seconds)

    def save_is_due(self) -> bool:
        # A launch saves once by half of its time limit, to learn how long its last save will take.
        untried = self._longest_save is None and self._ticked - self._started >= self._limit / 2
        return untried or self._ticked - self._saved >= self._every

    def time_is_up(self) -> bool:
        # Each time counts twice: the next step may be slower than any so far, and a save or an
        # upload may have to wait for the one before it.
        needed = 2 * (self._longest_tick + (self._longest_save or 0.0) + self._longest_upload)
        return self._ticked - self._started + needed >= self._limit * (1 - _MARGIN)
