"""Turns a signal into a pause, for as long as a launch lasts."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hookloop._distributed.signals import SIGNALS


def heeded_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in SIGNALS if number != signal.SIGHUP or not under_nohup]


def is_signal(reason: str | None) -> bool:
    return any(reason == number.name for number in SIGNALS)


def exit_after(reason: str | None) -> None:
    """If `reason` names a signal, ends the program as that signal would have."""
    for number in SIGNALS:
        if reason == number.name:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class Signals:
    """Owns the launch's signal handlers, and the first signal that they received."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._pause: Callable[[str], None] | None = None

    def pause_from_now_on(self, pause: Callable[[str], None]) -> None:
        """Until there is something to save, a signal ends the launch at once."""
        self._pause = pause

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # only the main thread may set handlers
            return
        before = {number: signal.signal(number, self._handle) for number in heeded_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: object) -> None:
        # Schedulers repeat SIGTERM, to the job and to each process. Only Ctrl-C means "now".
        name = signal.Signals(number).name
        is_repeat, self.received = self.received is not None, self.received or name
        if self._pause is None or (name == "SIGINT" and is_repeat):
            exit_after(name)
        else:
            self._pause(self.received)
