"""Follows up a signal that the loop cannot act on, because it is stuck.

The launch says why it has not paused. If it is waiting for data and its state is whole, it stops
waiting and saves. Anywhere else it keeps waiting, until the signal is repeated.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

from hookloop._distributed.stalls import TICK, StallClock, Status, say
from hookloop._launch.arrivals import Arrivals

_PATIENCE = 5.0
"""Seconds without a heartbeat after which a signalled launch counts as stuck."""
_ECHO = 2.0
"""Seconds in which further signals are the same one, sent to the job and to each process."""


class Escalation:
    """Owns the thread that watches a signalled launch, and what it has done about it so far."""

    def __init__(
        self,
        arrivals: Arrivals,
        status: Callable[[], Status],
        timeout: float,
        *,
        is_handled: Callable[[int], bool],
        can_save: Callable[[], bool],
        interrupt: Callable[[int, Callable[[], bool]], bool],
    ) -> None:
        self._arrivals = arrivals
        self._status = status
        self._clock = StallClock(status)
        self._patience = min(_PATIENCE, timeout)
        self._echo = min(_ECHO, timeout / 4)
        self._is_handled = is_handled
        self._can_save = can_save
        self._interrupt = interrupt
        self._signal: signal.Signals | None = None
        self._echoes_until = math.inf
        self._repeated_at = -math.inf
        self._explained_at: dict[bool, float] = {}
        """When the launch said why it waits: in a save (True), and elsewhere (False)."""
        self._data_wait_seen: Status | None = None
        """The last wait for data that the launch has tried to give up."""
        self._has_interrupted = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hookloop-signals", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._arrivals.wake()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.is_set():
            for number in filter(self._is_handled, self._arrivals.wait(TICK)):
                self._note(signal.Signals(number))
            self._clock.tick()
            is_stuck = self._clock.seconds > self._patience
            if self._signal is not None and is_stuck and time.monotonic() > self._echoes_until:
                self._follow_up(self._signal)

    def _note(self, number: signal.Signals) -> None:
        now = time.monotonic()
        if self._signal is None:
            self._signal, self._echoes_until = number, now + self._echo
        elif now > self._echoes_until:
            self._repeated_at = now
            if number == signal.SIGINT:  # The handler ends the launch, if it gets to run.
                self._clock.restart()

    def _follow_up(self, number: signal.Signals) -> None:
        clock, status = self._clock, self._clock.status
        is_saving = status.phase == "checkpoint"
        stuck = f"nothing has moved for {clock.seconds:.0f} s {clock.place()}"

        def is_still_stuck() -> bool:
            return self._status() == status

        def gives_up_on_data() -> bool:
            """The loop's thread asks this, since `can_save` may wait for a device that is stuck."""
            if gives_up := is_still_stuck() and self._can_save():
                say(f"warning: got {number.name}, but {stuck}. The launch saves and ends.")
            return gives_up

        # A save is cut short only by someone who has been told that it is under way.
        if self._repeated_at > (self._explained_at.get(True, math.inf) if is_saving else -math.inf):
            say(f"warning: {number.name} was repeated, and {stuck}. The launch ends now.")
            # After an exception, the clean-ups would wait for the save.
            if not (is_saving or self._has_interrupted):
                self._interrupt_if(number, is_still_stuck)
                if self._has_interrupted or not is_still_stuck():
                    return
            os._exit(128 + number)
        elif status.phase == "data" and self._data_wait_seen != status:
            self._data_wait_seen = status
            self._interrupt_if(number, gives_up_on_data)
        elif is_saving not in self._explained_at:
            self._explained_at[is_saving] = time.monotonic()
            say(
                f"warning: got {number.name}, but {stuck}. The launch ends once that is done. Send "
                "the signal again to end it now, which may lose the work since the last checkpoint."
            )

    def _interrupt_if(self, number: signal.Signals, condition: Callable[[], bool]) -> None:
        if self._interrupt(number, condition):
            self._has_interrupted = True
            self._explained_at.clear()
            self._clock.restart()  # The clean-ups get time of their own.
        self._arrivals.wait(0)  # The interruption is itself a signal, and no repeat.
