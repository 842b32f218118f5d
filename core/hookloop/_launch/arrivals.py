"""Learns of signals as they arrive, which a Python handler cannot.

Python runs a handler only once the main thread is back from native code, and that may be never.
But it writes each signal's number to its wake-up descriptor at once.
"""

import os
import select
import signal
from contextlib import suppress

from hookloop._distributed.signals import call_in_forks

_NO_SIGNAL = b"\0"


class Arrivals:
    """Owns Python's wake-up descriptor for a launch. The main thread makes and closes it."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._poll = select.poll()
        self._poll.register(self._reader, select.POLLIN)
        self._previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        # A forked child's signals would pass for this process's own.
        self._stop_resetting_in_forks = call_in_forks(lambda: signal.set_wakeup_fd(-1))

    def wait(self, seconds: float) -> list[int]:
        """The signals that have arrived, after waiting up to `seconds` for one."""
        if not self._poll.poll(seconds * 1000):
            return []
        numbers = os.read(self._reader, 1024).replace(_NO_SIGNAL, b"")
        if self._previous != -1:  # asyncio learns of its signals in this way too.
            with suppress(OSError):
                os.write(self._previous, numbers)
        return list(numbers)

    def wake(self) -> None:
        """Ends a `wait` in another thread."""
        with suppress(BlockingIOError):
            os.write(self._writer, _NO_SIGNAL)

    def close(self) -> None:
        self._stop_resetting_in_forks()
        try:
            signal.set_wakeup_fd(self._previous)
        except (OSError, ValueError):  # Its owner has closed it meanwhile.
            signal.set_wakeup_fd(-1)
        os.close(self._reader)
        os.close(self._writer)
