"""The process that sends a run while it trains. `SenderProcess` starts it.

It leads a process group of its own and ignores the job's signals, so that it outlives the launch
and can say how that ended, even after a SIGKILL. It ends itself `timeout` seconds after the launch.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import IO, TYPE_CHECKING

from hookloop._config.problems import ConfigError
from hookloop.tracking._errors import explain
from hookloop.tracking._records import Ending, Record, is_latest_launch, read_records
from hookloop.tracking._secrets import without_passwords
from hookloop.tracking._transfer import Transfer, lock_for_sending, unsent_parents
from hookloop.tracking._unseen import failure_of_ranks

if TYPE_CHECKING:
    from hookloop.tracking._plugin import Tracker

_PAUSE = 2.0
"""Seconds between two rounds. It doubles after each failure."""
_LONGEST_PAUSE = 30.0
_LAST_TRIES = 2
"""A server that refuses so often after the launch's end is not waited for."""


class _Sender:
    """Owns the rounds of sending, and the knowledge of whether the launch has ended."""

    def __init__(self, pipe: Pipe, job: int, tracker: Tracker, run_dir: Path, record: Record):
        self._pipe = pipe
        self._job = job
        self._tracker = tracker
        self._run_dir = run_dir
        self._folder = run_dir / tracker.folder_name
        self._ending = record.ending
        self._ended = threading.Event()
        self._record = record
        self._parents = unsent_parents(self._folder, read_records(self._folder))
        self._open = functools.partial(Transfer, tracker, run_dir, warn=self._warn)
        self._own: Transfer | None = None
        self._url: str | None = None

    def run(self) -> bool:
        """Returns whether everything was sent."""
        threading.Thread(target=self._watch_launch, daemon=True).start()
        failures = last_tries = 0
        with self._wait_for_lock():
            while last_tries < _LAST_TRIES:
                ending = self._ending
                if self._own is None and self._is_superseded():
                    break
                try:
                    self._send(ending)
                except Exception as error:
                    self._own = None  # A scheduler's signal ends W&B's helper process, for one.
                    if not failures:
                        print(without_passwords(traceback.format_exc()), file=sys.stderr)
                        self._tell("failed", explain(error))
                    failures += 1
                    last_tries += ending is not None
                else:
                    if failures:
                        self._tell("info", "sending works again, and has caught up")
                    if ending is not None:
                        return True
                    failures = 0
                if ending is None:
                    self._ended.wait(min(_PAUSE * 2 ** min(failures, 8), _LONGEST_PAUSE))
                elif last_tries < _LAST_TRIES:
                    time.sleep(_PAUSE / 2)
        return False

    def _is_superseded(self) -> bool:
        """A connection that is opened now would be given the config of a later launch."""
        with suppress(OSError, ConfigError):  # Sending meets the same error, and reports it.
            return not is_latest_launch(self._run_dir, self._folder, self._record)
        return False

    def _send(self, ending: Ending | None) -> None:
        while self._parents:
            self._open(self._parents[0], is_latest=False).finish(self._parents[0].ending)
            self._parents.pop(0)
        if self._own is None:
            self._own = self._open(
                self._record, is_latest=True, is_live=True, has_ended=bool(ending)
            )
        if self._url != self._own.url:
            self._url = self._own.url
            self._tell("info", f"the run is at {self._url}")
        if ending is None:
            self._own.catch_up()
        else:
            self._own.finish(ending)

    def _wait_for_lock(self) -> IO[str]:
        """The last launch's sender, or a command, may still be at work."""
        while True:
            with suppress(ConfigError):
                return lock_for_sending(self._folder)
            time.sleep(0.1)

    def _watch_launch(self) -> None:
        # The job's data workers have its end of the pipe too, so a kill need not close that.
        with suppress(EOFError, OSError):
            while self._ending is None and os.getppid() == self._job:
                if self._pipe.poll(0.5):
                    self._ending = self._pipe.recv()
        self._ending = (
            self._ending
            or failure_of_ranks(self._run_dir, since=self._record.launch / 1000)
            or Ending(word="killed", time=time.time())
        )
        self._ended.set()
        time.sleep(self._tracker.timeout)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _warn(self, message: str) -> None:
        self._tell("warning", message)

    def _tell(self, kind: str, message: str) -> None:
        with suppress(OSError):  # The launch may have been killed.
            self._pipe.send((kind, message))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # A scheduler signals every process of the job.
    descriptor, job = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    pipe = Pipe(descriptor)
    has_sent_all = _Sender(pipe, job, *pipe.recv()).run()
    # The tracker's own exit handlers would wait for a server that has just been given up on.
    os._exit(0 if has_sent_all else 1)


if __name__ == "__main__":
    main()
