"""Turns a signal into a pause, for as long as a launch lasts."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from hookloop._distributed.signals import SIGNALS, call_in_forks
from hookloop._distributed.stalls import Status
from hookloop._launch.arrivals import Arrivals
from hookloop._launch.escalation import Escalation


def handled_signals() -> list[signal.Signals]:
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
        self.interrupted = False
        """Whether the launch was stuck, and a handler has raised to get it out."""
        self._pause: Callable[[str], None] | None = None
        self._raise_if: Callable[[], bool] | None = None
        """Set while an interruption is on its way to the handler."""
        self._answered = threading.Event()

    def pause_from_now_on(self, pause: Callable[[str], None]) -> None:
        """Until there is something to save, a signal ends the launch at once."""
        self._pause = pause
        if self.received is not None:  # The code that it came to has swallowed the exception.
            pause(self.received)

    @contextmanager
    def installed(
        self, status: Callable[[], Status], can_save: Callable[[], bool], timeout: float
    ) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # only the main thread may set handlers
            return
        with ExitStack() as stack:
            for number in handled_signals():
                before = signal.signal(number, self._handle) or signal.SIG_DFL
                restore = stack.callback(functools.partial(signal.signal, number, before))
                if number == signal.SIGTERM:  # A forked child, such as a pool's, is ended with it.
                    stack.callback(call_in_forks(restore))
            arrivals = stack.enter_context(closing(Arrivals()))
            escalation = Escalation(
                arrivals,
                status,
                timeout,
                is_handled=self._is_handled,
                can_save=can_save,
                interrupt=self._interrupt,
            )
            stack.callback(escalation.close)
            yield

    def _interrupt(self, number: int, condition: Callable[[], bool]) -> bool:
        """Has the main thread raise if `condition` holds there, and returns whether it has.

        Another thread calls this. A main thread that is stuck in native code does not answer.
        """
        # One SIGINT too many would be taken for a second Ctrl-C.
        number = signal.SIGTERM if self._is_handled(signal.SIGTERM) else number
        self._answered.clear()
        self._raise_if = condition
        for _ in range(10):  # A signal that comes just before a wait begins does not end that wait.
            signal.pthread_kill(threading.main_thread().ident or 0, number)
            if self._answered.wait(0.1):
                break
        return self.interrupted

    def _is_handled(self, number: int) -> bool:
        """A plugin may have set a handler of its own."""
        return signal.getsignal(number) == self._handle

    def _handle(self, number: int, _frame: object) -> None:
        name = signal.Signals(number).name
        is_first, self.received = self.received is None, self.received or name
        if self._pause is not None:
            self._pause(self.received)
        if (condition := self._raise_if) is not None:
            self._raise_if = None
            self.interrupted = condition()
            self._answered.set()
            if self.interrupted:
                exit_after(self.received)
        # Schedulers repeat SIGTERM, to the job and to each process. Only Ctrl-C means "now".
        elif (is_first and self._pause is None) or (name == "SIGINT" and not is_first):
            exit_after(name)
