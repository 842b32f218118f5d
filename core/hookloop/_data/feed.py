"""Hands out one split's batches on one rank, and remembers how far it has come."""

import copy
from collections.abc import Generator, Mapping
from typing import Any

import torch

from hookloop._data.checks import DataChecks
from hookloop._data.nested import fingerprint, to_device
from hookloop._data.source import Cursor, LoadedBatch, Source
from hookloop._distributed.topology import Topology


class Feed:
    """Owns the cursor in one split's data, and the padding for ranks that move in lock step.

    A step is `begin_step`, then `fetch` for as long as `has_batch`, then `finish_step`. Under
    `lock_step` every forward pass is a collective, as with FSDP. A rank whose share of a step is
    short then gets padding batches, until it has had as many as any other rank can have.
    """

    def __init__(
        self,
        split: str,
        source: Source,
        device: torch.device,
        topology: Topology,
        *,
        lock_step: bool,
    ) -> None:
        self.split = split
        self.source = source
        self.cursor: Cursor = {}
        """The place after the last whole step."""
        self.has_data = True
        """Whether this rank has data left in the epoch."""
        self.has_own_batch = False
        """Whether this rank has more of its own share of the step to fetch."""
        self._device = device
        self._topology = topology
        self._lock_step = lock_step
        self._checks = DataChecks(split, source, topology)
        self._batches: Generator[LoadedBatch, None, None] | None = None
        self._latest: LoadedBatch | None = None
        """The latest batch of this rank's own in the step."""
        self._read_ahead: LoadedBatch | None = None
        self._following: Any = None
        """The next step's first batch, where the source has read it already."""
        self._padding: Any = None
        self._passes_left = 0
        """The forward passes that lock step still asks of this rank in the step."""

    @property
    def has_batch(self) -> bool:
        """Whether the step has another batch for this rank, its own or padding."""
        return self.has_own_batch or self._passes_left > 0

    @property
    def samples(self) -> int | None:
        """The number of samples in the latest batch of this rank's own, if that is known."""
        return None if self._latest is None else self._latest.samples

    def begin_step(self, epoch: int) -> None:
        self._latest = self._following = None
        if self._lock_step:
            self._passes_left = self.source.passes(self.cursor)[1]
        is_first = self._batches is None
        if self._batches is None:
            self._batches = self.source.batches(epoch, self.cursor)
        if self._topology.size == 1:
            self.has_own_batch = True
            return
        # One rank among several may have no share of the step, and only reading shows that.
        if self.has_data and (is_first or self.source.passes(self.cursor)[0] == 0):
            self._read_ahead = next(self._batches, None)
            if self._read_ahead is None:
                self.cursor, self.has_data = {}, False
            elif self._read_ahead.samples == 0:
                self._latest, self._read_ahead = self._read_ahead, None
        if is_first:
            self._share_first_batch(starts_run=epoch == 0 and not self.cursor)
        self.has_own_batch = self.has_data and self._latest is None

    def _share_first_batch(self, *, starts_run: bool) -> None:
        """The ranks compare their first batches, and take one of them as their padding."""
        mine = None if self._read_ahead is None else self._read_ahead.data
        marks = self._topology.gather(None if self._read_ahead is None else fingerprint(mine))
        having = [rank for rank, mark in enumerate(marks) if mark is not None]
        if not having:
            raise self._no_batch()
        if self._lock_step:
            on_host = to_device(mine, torch.device("cpu"))
            self._padding = self._topology.broadcast(on_host, having[0])
        if starts_run:
            self._checks.compare_ranks([marks[rank] for rank in having])

    def fetch(self) -> tuple[Any, list[int] | None]:
        """The next batch, on the device, and its dataset indices if it has any."""
        assert self._batches is not None
        self._passes_left -= 1
        if not self.has_own_batch:
            return to_device(self._padding, self._device), None
        batch, self._read_ahead = self._read_ahead or next(self._batches, None), None
        if batch is None:
            raise self._no_batch()
        self._latest, self.has_own_batch = batch, not batch.ends_step
        if self._checks.pending:
            self._checks.look_at(batch)
        data = batch.data if self._device.type == "cpu" else to_device(batch.data, self._device)
        return data, batch.indices

    def _no_batch(self) -> RuntimeError:
        return RuntimeError(
            f"the '{self.split}' data gave no batch. If it has given some before, it is an "
            "iterator, good for one pass only: return something that can be iterated again."
        )

    def finish_step(self) -> None:
        """Moves the cursor past the step."""
        if self._latest is not None:
            self.cursor, self.has_data = self._latest.cursor, not self._latest.ends_epoch
            self._following = self._latest.following
        if not self.has_data and self._batches is not None:
            self._batches.close()

    def steps_left(self) -> int | None:
        """This rank's steps to the end of the epoch, if that can be known."""
        return self.source.steps_left(self.cursor) if self.has_data else 0

    def end_epoch_if_data_shrank(self) -> bool:
        """Returns True if a restored cursor lies past the end of the data as it is now."""
        shrank = self.has_data and self.steps_left() == 0
        if shrank:
            self.cursor, self.has_data = {}, False
        return shrank

    def next_epoch(self) -> None:
        self.close()
        self.has_data = True

    def rewind(self) -> None:
        """Goes back to the first sample, as each evaluation does."""
        self.cursor = {}
        self.next_epoch()

    def close(self) -> None:
        """Ends the workers. A step that begins after this starts new ones."""
        if self._batches is not None:
            self._batches.close()
        self._batches = self._read_ahead = self._padding = None

    def state_dict(self) -> dict[str, Any]:
        expected = self._checks.describe_next(self._following)
        return {"position": self.cursor, "dry": not self.has_data, "next": expected}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor, self.has_data = state["position"], not state["dry"]
        self._checks.expect_next(state["next"])
        self.source.carry_over(copy.deepcopy(self.cursor.get("carried", {})))
