"""The launch's side of the process that sends its run."""

from __future__ import annotations

import logging
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from hookloop.tracking._records import Ending, Record

if TYPE_CHECKING:
    from hookloop.tracking._plugin import Tracker

logger = logging.getLogger("hookloop.tracking")

_LOOK_EVERY = 1.0


class SenderProcess:
    """Owns the process, and logs what it has to say.

    A thread would not do: a tracker's client cannot be interrupted, takes seconds to import, and
    would share the GIL with the loop.
    """

    def __init__(self, tracker: Tracker, run_dir: Path, record: Record) -> None:
        self._name, self._timeout, self._run_dir = tracker.folder_name, tracker.timeout, run_dir
        self._log = run_dir / self._name / "sender.log"
        self._next_look = 0.0
        self._deadline: float | None = None
        """Set once the launch has ended."""
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = str(theirs.fileno()), str(os.getpid())
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hookloop.tracking._sender", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._tell((attrs.evolve(tracker), run_dir.absolute(), record))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def relay(self) -> None:
        """Logs any messages. It is cheap enough for every step."""
        if not self._pipe.closed and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY
            if not self._relay_until(0):
                self._pipe.close()
                logger.warning(
                    "%s: the process that sends the run has died: see %s. Training goes on, and "
                    "the rest is sent when the launch ends.",
                    *(self._name, self._log),
                )

    def _relay_until(self, deadline: float) -> bool:
        """Returns False as soon as the process has ended."""
        try:
            while self._pipe.poll(max(0.0, deadline - time.monotonic())):
                kind, message = self._pipe.recv()
                if kind == "failed":
                    follows = "Training goes on, and the rest is sent as soon as that works."
                    message = f"cannot send: {message}. {'' if self._deadline else follows}"
                level = logging.INFO if kind == "info" else logging.WARNING
                logger.log(level, "%s: %s", self._name, message.rstrip())
        except (EOFError, OSError):
            return False
        return True

    def _tell(self, message: object) -> None:
        with suppress(OSError):  # Its death shows when the pipe is read.
            self._pipe.send(message)

    def end(self, ending: Ending) -> None:
        self._deadline = time.monotonic() + self._timeout
        self._tell(ending)

    def wait(self) -> None:
        """Waits for the rest to be sent, until the plugin's `timeout` has passed since `end`."""
        deadline = self._deadline or 0.0
        try:
            self._relay_until(deadline)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            self.close()
        if code := self._process.returncode:
            why = f" within its timeout of {self._timeout:g} s" if code == -signal.SIGKILL else ""
            logger.warning(
                "%s: not all of the run was sent%s. Send the rest with: hookloop send-%s %s",
                *(self._name, why, self._name, shlex.quote(str(self._run_dir))),
            )

    def close(self) -> None:
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()
