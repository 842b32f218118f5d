"""The trial's end of its link to the sweep. Each message is a line of JSON on a Unix socket."""

import json
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar

import attrs

from hookloop import hookimpl

if TYPE_CHECKING:
    from hookloop import Run

LINK_VARIABLE = "HOOKLOOP_SWEEP"
"""It holds the socket's path, the sweep's metric and whether it prunes, as JSON."""

_PROGRESS_SECONDS = 0.5
_ORPHANED = "the sweep has ended"


class _Link:
    """Owns the socket, and the thread that hears the sweep's answers and notices its death."""

    def __init__(self, address: str, metric: str, prunes: bool) -> None:
        self.metric, self.prunes = metric, prunes
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(address)
        except OSError:
            self._socket.close()
            raise
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._is_over = False
        self._thread = threading.Thread(target=self._listen, name="hookloop-sweep", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        with suppress(OSError):
            while answer := self._socket.recv(1):
                self._answers.put("pruned by the sweep" if answer == b"1" else None)
        was_over, self._is_over = self._is_over, True
        self._answers.put(_ORPHANED)
        if not was_over:  # The sweep was killed. Its trial saves and ends, and frees its device.
            os.kill(os.getpid(), signal.SIGTERM)

    def tell(self, **message: object) -> None:
        with suppress(OSError):
            self._socket.sendall(f"{json.dumps(message)}\n".encode())

    def reason_to_pause(self) -> str | None:
        """Waits for the verdict, so that the step at which a trial ends is not left to timing."""
        if not self.prunes:
            return None
        if self._is_over:
            return _ORPHANED
        self.tell(asks=True)
        return self._answers.get()

    def close(self) -> None:
        self._is_over = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()


@attrs.define(eq=False)
class SweepTrial:
    """Tells a sweep how its trial is doing, and pauses a trial that is pruned. `hookloop sweep`
    adds it to each trial, and anywhere else it does nothing."""

    observer: ClassVar[bool] = True

    _link: _Link | None = attrs.field(init=False, repr=False, default=None)
    _told_at: float = attrs.field(init=False, repr=False, default=0.0)

    @hookimpl
    def on_run_start(self, run: "Run") -> None:
        if run.rank == 0 and LINK_VARIABLE in os.environ:
            try:
                self._link = _Link(**json.loads(os.environ.pop(LINK_VARIABLE)))
            except OSError:
                # The sweep has been killed. An error would only switch this optional plugin off.
                signal.raise_signal(signal.SIGTERM)

    @hookimpl
    def on_train_start(self, run: "Run") -> None:
        if self._link is not None:
            self._link.tell(started=True, step=run.step, total=run.total_steps)
            _pause_if_pruned(self._link, run)

    @hookimpl
    def on_step_end(self, run: "Run") -> None:
        if self._link is not None and time.monotonic() > self._told_at + _PROGRESS_SECONDS:
            self._told_at = time.monotonic()
            self._link.tell(step=run.step, total=run.total_steps)

    @hookimpl
    def on_metrics(self, run: "Run", metrics: Mapping[str, float]) -> None:
        if (link := self._link) is None or run.step == 0:
            return
        if link.metric in metrics:
            link.tell(step=run.step, total=run.total_steps, value=metrics[link.metric])
            _pause_if_pruned(link, run)
        elif link.metric not in run.metrics and any(name.startswith("val/") for name in metrics):
            link.tell(logged=list(run.metrics))

    @hookimpl
    def on_run_end(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None


def _pause_if_pruned(link: _Link, run: "Run") -> None:
    """A pause leaves a checkpoint from which the trial can go on, and scores no test split."""
    is_at_end = run.step == run.total_steps or run.stop_reason is not None
    if not is_at_end and (reason := link.reason_to_pause()):
        run.pause(reason)
