"""Ends a job in which a rank has failed, died or got stuck, and says which.

A collective is no use by then, so the ranks meet in the folder `ranks/`. Each holds a lock there
for as long as it lives, and the first to know of a failure writes `failure.json`.
"""

import faulthandler
import fcntl
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hookloop._config.problems import ConfigError
from hookloop._distributed.topology import Topology

_TICK = 0.25
_GRACE = 10.0
"""Seconds for a rank to meet another's failure in a collective, and clean up by itself."""
_WAIT_FOR_STACKS = 3.0


class OtherRankError(RuntimeError):
    """This rank ends because another has failed."""


def read_failure(run_dir: Path) -> dict[str, Any] | None:
    return _read(run_dir / "ranks" / "failure.json")


def _read(path: Path) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return found


def _publish(path: Path, record: dict[str, Any]) -> None:
    """Writes `path` whole, unless another rank has been first."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    with suppress(OSError):
        draft.write_text(json.dumps(record))
        if not path.exists():
            draft.rename(path)
    draft.unlink(missing_ok=True)


class Watchdog:
    """Owns this rank's lock in `ranks/`, and the thread that watches the job's progress."""

    def __init__(
        self,
        run_dir: Path,
        topology: Topology,
        timeout: float,
        status: Callable[[], tuple[int, int, str]],
    ) -> None:
        """`status` gives a count that rises while the rank works, its step and its phase."""
        self._folder = run_dir / "ranks"
        self._topology = topology
        self._timeout = timeout
        self._status = status
        self._stop = threading.Event()
        self._main = threading.get_ident()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        topology.on_rank_zero(self._clear)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._stack = self._stack_file(topology.rank).open("w")
        os.register_at_fork(after_in_child=self._stack.close)  # a worker must not hold the lock
        with suppress(OSError):
            fcntl.flock(self._stack, fcntl.LOCK_EX)
        topology.barrier()
        # Some file systems keep locks to one node, where a living rank would look dead.
        self._locks_work = all(topology.gather(not self._is_free(self._neighbour())))
        self._thread = threading.Thread(target=self._watch, name="hookloop-watchdog", daemon=True)
        self._thread.start()

    def _clear(self) -> None:
        """What the last launch left is kept only if it tells of a failure."""
        names = "rank-*.stack.txt", "rank-*.json", "timeout", "failure.json"
        files = [file for name in names for file in self._folder.glob(name)]
        if self._failure() is None:
            for file in files:
                file.unlink()
            return
        folders = (self._folder / f"failure-{number}" for number in itertools.count(1))
        kept = next(folder for folder in folders if not folder.exists())
        kept.mkdir()
        for file in files:
            file.rename(kept / file.name)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        self._stack.close()

    def explain(self, error: Exception) -> Exception:
        """What to raise for `error`: itself, with the rank on it, or the failure that caused it."""
        rank, (_, step, phase) = self._topology.rank, self._status()
        if self._failure() is None and _is_lost_connection(error):
            deadline = time.monotonic() + 2
            while (
                not self._look_for_dead(range(self._topology.size)) and time.monotonic() < deadline
            ):
                time.sleep(0.02)
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        summary = f"rank {rank} failed at step {step} ({phase}): {cause}"
        self._report(rank, summary, usage=isinstance(error, ConfigError))
        first = self._failure() or {"rank": rank}
        if first["rank"] != rank and _is_lost_connection(error):
            return OtherRankError(first["summary"])
        if not isinstance(error, ConfigError):
            error.add_note(summary)
        return error

    def _stack_file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.stack.txt"

    def _neighbour(self) -> int:
        return (self._topology.rank + 1) % self._topology.size

    def _failure(self) -> dict[str, Any] | None:
        return read_failure(self._folder.parent)

    def _report(self, rank: int, summary: str, *, usage: bool = False) -> None:
        record = {"format": 1, "time": time.time(), "rank": rank, "summary": summary}
        _publish(self._folder / "failure.json", record | {"exit": 2 if usage else 1})

    def _is_free(self, rank: int) -> bool:
        try:
            with self._stack_file(rank).open("r") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def _look_for_dead(self, suspects: Iterable[int]) -> bool:
        for rank in suspects if self._locks_work else ():
            if rank != self._topology.rank and self._is_free(rank):
                cause = "it was killed, as by the system for want of memory, or it crashed"
                self._report(rank, f"rank {rank} died at step {self._status()[1]}: {cause}")
        return self._failure() is not None

    def _watch(self) -> None:
        beats, last_beat, failed_since = -1, 0.0, None
        while not self._stop.wait(_TICK):
            # This needs no GIL, so it fires even if a stuck call keeps this thread from running.
            faulthandler.dump_traceback_later(self._timeout + _GRACE, exit=True, file=self._stack)
            now = time.monotonic()
            if (count := self._status()[0]) != beats:
                beats, last_beat = count, now
            if self._launcher not in (None, os.getppid()):
                os._exit(1)  # an orphan would train on, and keep the run folder from its successor
            failure = self._failure()
            if failure is None and (now - last_beat > self._timeout or self._alarm().exists()):
                self._give_up()
            if failure is None and not (self._locks_work and self._is_free(self._neighbour())):
                continue
            failed_since = failed_since or now
            is_own = failure is not None and failure["rank"] == self._topology.rank
            if now - failed_since > (self._timeout if is_own else _GRACE):
                self._look_for_dead([self._neighbour()])
                self._exit()

    def _alarm(self) -> Path:
        return self._folder / "timeout"

    def _give_up(self) -> NoReturn:
        """Every rank writes down where it is. The one that the others wait for is to blame."""
        self._alarm().touch()
        faulthandler.dump_traceback(self._stack)
        _, step, phase = self._status()
        frame = traceback.extract_stack(sys._current_frames()[self._main])[-1]
        place = f"at step {step} ({phase}), in {frame.filename}:{frame.lineno}"
        files = [self._folder / f"rank-{rank}.json" for rank in range(self._topology.size)]
        _publish(
            files[self._topology.rank], {"place": place, "at": self._topology.collectives_entered()}
        )
        deadline = time.monotonic() + _WAIT_FOR_STACKS
        while not all(file.exists() for file in files) and time.monotonic() < deadline:
            time.sleep(0.02)
        silent: dict[str, Any] = {"place": f"at step {step} and does not answer", "at": -1}
        reports = [_read(file) or silent for file in files]
        rank = min(range(len(reports)), key=lambda rank: reports[rank]["at"])
        self._report(
            rank,
            f"rank {rank} is stuck {reports[rank]['place']}. Nothing has moved for "
            f"{self._timeout:g} s (train.timeout). Each rank's stack is in {self._folder}",
        )
        self._exit()

    def _exit(self) -> NoReturn:
        summary = (self._failure() or {"summary": "another rank has failed"})["summary"]
        with suppress(OSError):
            os.write(2, f"hookloop: error: {summary}\n".encode())
            tell_torchrun(summary)
        os._exit(1)


def _is_lost_connection(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, RuntimeError) and ("gloo" in text or "nccl" in text)


def tell_torchrun(summary: str) -> None:
    """torchrun has the last word, and quotes this file in it."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": summary, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": summary, "extraInfo": details}})
            )
