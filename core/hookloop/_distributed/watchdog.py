"""Ends a job in which one of several ranks has failed, died or got stuck, and says which."""

import faulthandler
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from hookloop._config.problems import ConfigError
from hookloop._distributed.nodes import ranks_sharing
from hookloop._distributed.rank_files import RankFiles, Record
from hookloop._distributed.relayed_files import RelayedFiles
from hookloop._distributed.stalls import TICK, StallClock, Status, say
from hookloop._distributed.topology import Topology

_GRACE = 10.0
"""Seconds for a rank to meet another's failure in a collective, and clean up by itself."""
_WAIT_FOR_STACKS = 3.0


class OtherRankError(RuntimeError):
    """This rank ends because another has failed."""


class Watchdog:
    """Owns the thread that watches the job's progress, and the files through which it does."""

    def __init__(
        self,
        run_dir: Path,
        holds_dir: Callable[[], bool],
        topology: Topology,
        timeout: float,
        status: Callable[[], Status],
    ) -> None:
        self._topology = topology
        self._timeout = timeout
        self._status = status
        self._stop = threading.Event()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        peers = ranks_sharing(run_dir / "ranks", topology)
        files = RankFiles if len(peers) == topology.size else RelayedFiles
        self._files = files(run_dir, holds_dir, topology, peers)
        self._clock = StallClock(status)
        self._thread = threading.Thread(target=self._watch, name="hookloop-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        self._files.close()

    def explain(self, error: Exception) -> Exception:
        """What to raise for `error`: itself, with the rank on it, or the failure that caused it."""
        rank, (_, step, phase) = self._topology.rank, self._status()
        if self._files.failure() is None and _is_lost_connection(error):
            self._find_cause_of_lost_connection()
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        summary = f"rank {rank} failed at step {step} ({phase}): {cause}"
        is_usage = isinstance(error, ConfigError)
        self._files.report_failure(rank, summary, exit_code=2 if is_usage else 1)
        self._files.wait_until_known()
        first = self._files.failure() or {"rank": rank}
        if first["rank"] != rank and _is_lost_connection(error):
            return OtherRankError(first["summary"])
        if not is_usage:
            error.add_note(summary)
        return error

    def _find_cause_of_lost_connection(self) -> None:
        self._files.call_roll()
        deadline = time.monotonic() + 2
        while not self._look_for_dead(range(self._topology.size)) and time.monotonic() < deadline:
            time.sleep(0.02)
        if (silent := self._files.silent_rank()) is not None:
            cause = "it was killed or crashed, or its node has gone"
            summary = f"rank {silent} died at step {self._status().step}: {cause}"
            self._files.report_failure(silent, summary)

    def _look_for_dead(self, suspects: Iterable[int]) -> bool:
        for rank in filter(self._files.is_dead, suspects):
            self._report_death(rank)
        return self._files.failure() is not None

    def _report_death(self, rank: int) -> None:
        cause = "it was killed, as by the system for want of memory, or it crashed"
        self._files.report_failure(rank, f"rank {rank} died at step {self._status().step}: {cause}")

    def _watch(self) -> None:
        files, clock, failed_since = self._files, self._clock, None
        while not self._stop.wait(TICK):
            # This needs no GIL, so it fires even if a stuck call keeps this thread from running.
            patience = self._timeout + _GRACE
            faulthandler.dump_traceback_later(patience, exit=True, file=files.stack_file)
            clock.tick()
            if self._launcher not in (None, os.getppid()):
                os._exit(1)  # an orphan would train on, and keep the run folder from its successor
            failure = files.failure()
            if failure is None and (clock.seconds > self._timeout or files.alarm_is_raised()):
                self._give_up()
            if failure is None and not files.is_dead(files.neighbour):
                failed_since = None  # A lock can look free for a moment, as when a server restarts.
                continue
            failed_since = failed_since or time.monotonic()
            is_own = failure is not None and failure["rank"] == self._topology.rank
            if time.monotonic() - failed_since > (self._timeout if is_own else _GRACE):
                self._report_death(files.neighbour)  # This holds only if no cause is known yet.
                self._exit()

    def _give_up(self) -> NoReturn:
        """Every rank writes down where it is. The one that the others wait for is to blame."""
        files, ranks = self._files, range(self._topology.size)
        files.raise_alarm()
        faulthandler.dump_traceback(files.stack_file)
        own: Record = {"place": self._clock.place(), "at": self._topology.collectives_entered()}
        files.write_place(own["place"], own["at"])
        deadline = time.monotonic() + _WAIT_FOR_STACKS
        while not all(map(files.read_place, ranks)) and time.monotonic() < deadline:
            time.sleep(0.02)
        step = self._clock.status.step
        silent: Record = {"place": f"at step {step} and does not answer", "at": -1}
        places = [files.read_place(rank) or silent for rank in ranks]
        places[self._topology.rank] = own
        rank = min(ranks, key=lambda rank: places[rank]["at"])
        files.report_failure(
            rank,
            f"rank {rank} is stuck {places[rank]['place']}. Nothing has moved for "
            f"{self._timeout:g} s (train.timeout). Each rank's stack is in {files.folder}",
        )
        self._exit()

    def report_signal(self, name: str) -> None:
        """Tells the other ranks why this one leaves, or they would take it for dead."""
        rank, (_, step, phase) = self._topology.rank, self._status()
        summary = f"rank {rank} was ended by a repeated {name} at step {step} ({phase})"
        self._files.report_failure(rank, summary, exit_code=128 + signal.Signals[name])
        self._files.wait_until_known()

    def _exit(self) -> NoReturn:
        self._files.wait_until_known()
        summary = (self._files.failure() or {"summary": "another rank has failed"})["summary"]
        say(f"error: {summary}")
        tell_torchrun(summary)
        os._exit(1)


def _is_lost_connection(error: Exception) -> bool:
    text = str(error).lower()
    in_a_collective = isinstance(error, RuntimeError) and ("gloo" in text or "nccl" in text)
    return in_a_collective or isinstance(error, dist.DistNetworkError)


def tell_torchrun(summary: str) -> None:
    """torchrun prints a summary last of all, and quotes this file in it."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": summary, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": summary, "extraInfo": details}})
            )
