"""The signals that schedulers and terminals send to every process of a job, and forks."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)

_in_children: list[Callable[[], object]] = []
_forking = threading.local()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started in the block inherits the mask, so no signal can reach it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def call_in_forks(action: Callable[[], object]) -> Callable[[], None]:
    """Has each forked child do `action` before a signal can reach it. Returns what undoes this.

    `os.register_at_fork` cannot be undone, and would keep all that `action` refers to alive.
    """
    _in_children.append(action)
    return lambda: _in_children.remove(action) if action in _in_children else None


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS if _in_children else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    try:
        while _in_children:
            _in_children.pop()()
    finally:
        _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
