"""A barrier that fails where a collective would hang: when another rank is not coming.

The ranks meet through the process group's store, so a failed meeting leaves the group in order.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch.distributed as dist

from hookloop._distributed.stalls import TICK
from hookloop._distributed.topology import Topology


class Meeting:
    """Owns this rank's keys in the store, and the thread that tells the others where it waits."""

    def __init__(self, topology: Topology, may_be_in_collective: Callable[[], bool]) -> None:
        self._topology = topology
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore("hookloop/meeting", store)
        self._store.set(f"waits/{topology.rank}", "0")
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._publish, args=[may_be_in_collective], name="hookloop-meeting", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def find_absent(self, ranks: Sequence[int]) -> int | None:
        """Waits for all of `ranks`, or returns one that has gone on to a later collective."""
        store, key = self._store, f"arrivals/{hash(tuple(ranks))}"
        entered, started = self._topology.collectives_entered(), time.monotonic()
        arrivals = store.add(key, 1)
        complete = arrivals + -arrivals % len(ranks)  # The count runs on over all meetings.
        while arrivals < complete:
            waited = time.monotonic() - started
            time.sleep(min(waited / 4, TICK / 2))
            ahead = self._first_ahead(ranks, entered) if waited > TICK else None
            # This is read second, because a rank that did come has been free to go on since.
            if (arrivals := store.add(key, 0)) < complete and ahead is not None:
                store.add(key, -1)
                return ahead
        return None

    def _first_ahead(self, ranks: Sequence[int], entered: int) -> int | None:
        others = [rank for rank in ranks if rank != self._topology.rank]
        counts = self._store.multi_get([f"waits/{rank}" for rank in others])
        return next((r for r, n in zip(others, counts, strict=True) if int(n) > entered), None)

    def _publish(self, may_be_in_collective: Callable[[], bool]) -> None:
        """While this rank stays in one collective, the store has that collective's number."""
        last, published = 0, 0
        with suppress(RuntimeError):  # The store's host has gone, which the watchdog reports.
            while not self._stop.wait(TICK):
                entered = self._topology.collectives_entered()
                # gloo counts `send` and `recv` too, so a higher number alone proves nothing.
                waits_in = entered if entered == last and may_be_in_collective() else 0
                if waits_in != published:
                    self._store.set(f"waits/{self._topology.rank}", str(waits_in))
                last, published = entered, waits_in
