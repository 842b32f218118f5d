"""The folder `ranks/`, through which the ranks communicate when a collective could hang.

Each rank holds a lock there for as long as it lives, and the first to know of a failure writes
`failure.json`. A shared file system fails now and then, so an error here is never taken to mean
that a rank has died.
"""

import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookloop._distributed.signals import call_in_forks
from hookloop._distributed.topology import Topology
from hookloop.kit import atomic_replace

Record = dict[str, Any]


def read_failure(run_dir: Path) -> Record | None:
    return _read(run_dir / "ranks" / "failure.json")


class RankFiles:
    """Owns this rank's lock and files in `ranks/`. All ranks make theirs together."""

    def __init__(
        self, run_dir: Path, holds_dir: Callable[[], bool], topology: Topology, peers: Sequence[int]
    ) -> None:
        """`peers` are the ranks that see this `run_dir`."""
        self._holds_dir = holds_dir
        self.folder = run_dir / "ranks"
        self._rank = topology.rank
        self._peers = peers
        self._failure: Record | None = None
        # NFS may go on showing a node the last launch's files for a minute after they have gone.
        old = topology.gather(self._clear() if self._rank == peers[0] else (None, None))
        self._old_failure, self._old_alarm = old[peers[0]]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.stack_file = self._stack_path(topology.rank).open("w")
        self._stop_closing_in_forks = call_in_forks(self.stack_file.close)  # Or they hold the lock.
        with suppress(OSError):
            fcntl.flock(self.stack_file, fcntl.LOCK_EX)
        topology.barrier()
        self.neighbour = peers[(peers.index(self._rank) + 1) % len(peers)]
        # Some file systems keep locks to one node, where a living rank would look dead.
        self._locks_work = all(topology.gather(self._is_locked(self.neighbour)))

    def close(self) -> None:
        self._stop_closing_in_forks()
        with suppress(OSError):
            self.stack_file.close()

    def _clear(self) -> tuple[Record | None, int | None]:
        """What the last launch left is kept only if it tells of a failure."""
        old = read_failure(self.folder.parent), self._alarm_time()
        names = "rank-*.stack.txt", "rank-*.json", "timeout", "failure.json"
        files = [file for name in names for file in self.folder.glob(name)]
        if self.folder / "failure.json" not in files:
            for file in files:
                file.unlink(missing_ok=True)
            return old
        folders = (self.folder / f"failure-{number}" for number in itertools.count(1))
        kept = next(folder for folder in folders if not folder.exists())
        kept.mkdir()
        for file in files:
            file.rename(kept / file.name)
        return old

    def is_dead(self, rank: int) -> bool:
        can_tell = self._locks_work and rank != self._rank and rank in self._peers
        return can_tell and self._is_locked(rank) is False

    def call_roll(self) -> None:
        """Asks the ranks whose locks cannot be seen from here whether they live."""

    def silent_rank(self) -> int | None:
        """A rank that has not answered `call_roll`."""
        return None

    def wait_until_known(self) -> None:
        """Waits for the other ranks to learn of a failure, which a shared folder shows at once."""

    def _is_locked(self, rank: int) -> bool | None:
        """None if the file system cannot say."""
        try:
            with self._stack_path(rank).open("r") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def _stack_path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.stack.txt"

    def failure(self) -> Record | None:
        """The launch's first failure. Once read, it stays known whatever happens to the file."""
        if not self._holds_dir():  # Nothing is written after a failure, so this guards all writes.
            summary = f"run.dir: {self.folder.parent} was moved, deleted or taken by another job"
            self._failure = self._failure or {"rank": None, "summary": summary}
        elif (found := read_failure(self.folder.parent)) not in (None, self._old_failure):
            self._failure = found
        return self._failure

    def report_failure(self, rank: int, summary: str, *, exit_code: int = 1) -> None:
        """Does nothing if another rank has been first."""
        record = {"format": 1, "time": time.time(), "rank": rank, "summary": summary}
        record["exit"] = exit_code
        if self.failure() is None:
            self._announce(record)

    def _announce(self, failure: Record) -> None:
        self._keep(failure)

    def _keep(self, failure: Record) -> None:
        _write(self.folder / "failure.json", failure)
        self._failure = failure

    def raise_alarm(self) -> None:
        """Asks every rank to write down where it is."""
        with suppress(OSError):
            (self.folder / "timeout").touch()

    def alarm_is_raised(self) -> bool:
        return self._alarm_time() not in (None, self._old_alarm)

    def _alarm_time(self) -> int | None:
        try:
            return os.stat(self.folder / "timeout").st_mtime_ns
        except OSError:
            return None

    def write_place(self, place: str, collectives_entered: int) -> None:
        _write(self.folder / f"rank-{self._rank}.json", {"place": place, "at": collectives_entered})

    def read_place(self, rank: int) -> Record | None:
        return _read(self.folder / f"rank-{rank}.json")


def _read(path: Path) -> Record | None:
    try:
        found: Record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return found


def _write(path: Path, record: Record) -> None:
    with suppress(OSError), atomic_replace(path, fsync=False) as draft:
        draft.write_text(json.dumps(record))
