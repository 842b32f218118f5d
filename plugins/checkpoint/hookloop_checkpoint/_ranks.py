"""How ranks agree: by collectives while loading, and through the file system while saving."""

import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from hookloop import ConfigError, Run
from hookloop_checkpoint._format import CheckpointError

T = TypeVar("T")


def gather_results(run: Run, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it raises on one rank, all ranks raise that error."""
    if run.world_size == 1:
        return [work()]
    outcome: object
    try:
        outcome = work()
    except (CheckpointError, ConfigError, OSError) as error:
        outcome = error
    outcomes: list[Any] = run.all_gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


class FileBarrier:
    """Lets ranks wait for each other's part of a save, through files and not collectives.

    Each rank owns one empty file, `RANK.SAVE.FAILED_RANK`, which it renames after each save. A
    collective on the writer's thread could interleave with the loop's and hang. A rename needs no
    free space, so a full disk can be reported too.
    """

    def __init__(self, folder: Path, rank: int, timeout: float) -> None:
        self._folder, self._rank, self._timeout = folder, rank, timeout
        self._mine = folder / f"{rank}.0.none"
        self._deadline = math.inf
        folder.mkdir(parents=True, exist_ok=True)
        self._mine.touch()

    def report(self, save: int, failed: int | None) -> None:
        name = f"{self._rank}.{save}.{'none' if failed is None else failed}"
        self._mine = self._mine.rename(self._folder / name)

    def give_up_in(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def wait(self, save: int, ranks: Collection[int]) -> int | None:
        """Waits until all `ranks` have reported on `save`. Returns a rank that failed, if any."""
        started, awaited, failed = time.monotonic(), set(ranks), []
        while True:
            # The folder is listed each time, because NFS would answer a look-up by name from its
            # cache.
            for name in os.listdir(self._folder):
                rank, number, culprit = name.split(".")
                if int(rank) in awaited and int(number) >= save:
                    awaited.remove(int(rank))
                    # A rank that is at a later save has timed out while it waited for this rank.
                    if int(number) > save:
                        failed.append(self._rank)
                    elif culprit != "none":
                        failed.append(int(culprit))
            if not awaited:
                return min(failed, default=None)
            now = time.monotonic()
            if now > min(started + self._timeout, self._deadline):
                raise TimeoutError(
                    f"rank {min(awaited)} did not finish its part within {now - started:.0f} s"
                )
            time.sleep(min(0.002 + (now - started) / 10, 0.5))
