"""The thread that uploads while training goes on, and the loop's ways to wait for it."""

import logging
import threading
from collections.abc import Callable

from hookloop_checkpoint._remote.channel import NO_GOAL, TRAINING, Goal
from hookloop_checkpoint._remote.prefix import TakenOverError

logger = logging.getLogger("hookloop.checkpoint")

_LONGEST_PAUSE = 60


class Uploader:
    """Owns one rank's upload thread, the goal that it works toward, and its last failure."""

    def __init__(self, advance: Callable[[Goal, threading.Event], bool]) -> None:
        """`advance` does some work, and returns whether the goal is reached."""
        self.goal = Goal(0, TRAINING)
        self.taken_over: TakenOverError | None = None
        self._advance = advance
        self._reached = NO_GOAL
        self._attempts = self._failed_attempt = 0
        self._failure: Exception | None = None
        self._is_stopped = False
        self._changed = threading.Condition()
        self._woken = threading.Event()
        # This is a daemon thread, so that a second Ctrl-C does not wait for the store.
        threading.Thread(target=self._work, name="hookloop-upload", daemon=True).start()

    def move_on(self, *, saves: int = 0, stage: int = TRAINING) -> None:
        with self._changed:
            self.goal = Goal(max(saves, self.goal.saves), max(stage, self.goal.stage))
            self._woken.set()

    def wait(self, seconds: float | None = None) -> None:
        """Returns at the goal. It raises if an attempt that begins from now on fails."""
        with self._changed:
            goal, before = self.goal, self._attempts
            self._woken.set()
            self._changed.wait_for(
                lambda: self._reached >= goal or self.taken_over or self._failed_attempt > before,
                seconds,
            )
            if self._reached < goal:
                failure = self._failure if self._failed_attempt > before else None
                raise (
                    self.taken_over or failure or TimeoutError("another rank has not done its part")
                )

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def _work(self) -> None:
        pause = 0
        while not self._is_stopped and self.taken_over is None:
            with self._changed:
                self._woken.clear()
                self._attempts += 1
                goal = self.goal
            try:
                is_reached = self._reached >= goal or self._advance(goal, self._woken)
            except Exception as error:
                self._note_failure(error, is_first=not pause)
                pause = min(2 * pause or 1, _LONGEST_PAUSE)
                if not self._is_stopped:
                    self._woken.wait(pause)
                continue
            if pause:
                pause = 0
                logger.info("uploads work again")
            if is_reached:
                with self._changed:
                    self._reached = goal
                    self._changed.notify_all()
                if not self._is_stopped:
                    self._woken.wait()

    def _note_failure(self, error: Exception, *, is_first: bool) -> None:
        if isinstance(error, TakenOverError):
            self.taken_over = error
        elif is_first and self.goal.stage == TRAINING and not self._is_stopped:
            logger.warning(
                "an upload has failed. Training goes on, and the newest checkpoint is uploaded as "
                "soon as it can be. Until then it is on this disk alone. The cause: %s",
                error,
            )
        with self._changed:
            self._failure, self._failed_attempt = error, self._attempts
            self._changed.notify_all()
