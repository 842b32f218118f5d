"""Hands out one split's batches on one rank, and remembers how far it has come."""

import copy
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from hookloop._data.by_tokens import ByTokens
from hookloop._data.checks import DataChecks
from hookloop._data.counting import Before, Count
from hookloop._data.hidden_state import HiddenState
from hookloop._data.nested import fingerprint, to_device
from hookloop._data.source import Cursor, LoadedBatch, Resizable, Source
from hookloop._data.staleness import StalenessCheck
from hookloop._data.transfer import Transfer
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
        is_wrapped: bool,
        staleness: StalenessCheck | None = None,
    ) -> None:
        """`is_wrapped` says that a plugin may change a batch on its way from `fetch`."""
        self.split = split
        self.source = source
        self.cursor: Cursor = {}
        """The place after the last whole step."""
        self.has_data = True
        """Whether this rank has data left in the epoch."""
        self.has_own_batch = False
        """Whether this rank has more of its own share of the step to fetch."""
        self._transfer = Transfer(device)
        self._is_on_host = device.type == "cpu"
        self._topology = topology
        self._lock_step = lock_step
        self._is_wrapped = is_wrapped
        self._staleness = staleness
        self._before_wrappers: Before | None = None
        self._checks = DataChecks(split, source, topology)
        self._hidden = HiddenState(source.contents, across_launches=split == "train")
        self._hidden_at_start: dict[str, Any] | None = None
        """The hidden state with which the training epoch under way began, to replay it from."""
        self._batches: Generator[LoadedBatch, None, None] | None = None
        self._latest: LoadedBatch | None = None
        """The latest batch of this rank's own in the step."""
        self._read_ahead: LoadedBatch | None = None
        self._early: LoadedBatch | Exception | None = None
        """The next step's first batch, if it has been loaded in this step, or why that failed."""
        self._following: Any = None
        """The next step's first batch, where the source has read it already."""
        self._padding: Any = None
        self._padding_size = 0
        self._epoch = 0
        self._must_share = False
        """Whether the ranks have yet to compare their first batches, and choose their padding."""
        self._passes_left = 0
        """The forward passes that lock step still asks of this rank in the step."""

    @property
    def has_batch(self) -> bool:
        """Whether the step has another batch for this rank, its own or padding."""
        return self.has_own_batch or self._passes_left > 0

    @property
    def is_at_last_batch(self) -> bool:
        """Whether the latest batch of this rank's own is its last in the epoch."""
        return self._latest is not None and self._latest.ends_epoch

    def count(self, data: Any) -> tuple[int | None, Count | None]:
        """The samples of the latest own batch, which has come back from the wrappers as `data`.

        The second value is None unless a collate function or a wrapper has affected the first.
        """
        if self._latest is None:  # A wrapper has answered for a fetch that failed.
            return None, None
        size, before, self._before_wrappers = self._latest.size, self._before_wrappers, None
        # The places in the first count have been applied by `fetch`.
        size = (before and before.count(data)) or (size and size._replace(places=None))
        return (self._latest.samples, None) if size is None else (size.samples, size)

    def first_number(self, step: int) -> int:
        """The number of the first batch of an evaluation's step, which no earlier batch has had."""
        return step * self.source.batching.batch_size if isinstance(self.source, ByTokens) else step

    def begin_step(self, epoch: int) -> None:
        self._latest = self._following = None
        if self._batches is None:
            self._epoch, self._must_share = epoch, self._topology.size > 1
            self._note_hidden_state()
            self._batches = self.source.batches(epoch, self.cursor)
            if self._staleness is not None and self._staleness.pending:
                self._batches = self._staleness.watch(self._batches)
        if self._topology.size == 1:
            self.has_own_batch = True
            return
        # One rank among several may have no share of the step, and only reading shows that.
        if self.has_data and (self._must_share or self.source.passes(self.cursor)[0] == 0):
            self._read_ahead = self._next()
            if self._read_ahead is None:
                self.cursor, self.has_data = {}, False
            elif self._read_ahead.samples == 0:
                self._latest, self._read_ahead = self._read_ahead, None
        if self._must_share:
            self._share_first_batch(starts_run=epoch == 0 and not self.cursor)
            self._must_share = False
        if self._lock_step:  # Only after the first read does the data have this epoch's length.
            self._passes_left = self.source.passes(self.cursor)[1]
        self.has_own_batch = self.has_data and self._latest is None

    def _note_hidden_state(self) -> None:
        if self.split != "train":
            self._hidden = HiddenState(self.source.contents)
        elif self._hidden_at_start is None:
            self._hidden_at_start = self._hidden.state_dict()
        else:
            self._hidden.load_state_dict(self._hidden_at_start)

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
            if isinstance(self.source, Resizable):
                self._padding_size = self.source.largest_batch(self.cursor)
        if starts_run:
            self._checks.compare_ranks([marks[rank] for rank in having])

    def fetch(self) -> tuple[Any, Sequence[int] | None]:
        """The next batch, on the device, and its dataset indices if it has any."""
        self._passes_left -= 1
        if not self.has_own_batch:
            return self._transfer.move(self._padding), None
        batch, self._read_ahead = self._read_ahead or self._next(), None
        if batch is None:
            raise self._no_batch()
        self._latest, self.has_own_batch = batch, not batch.ends_step
        if self._checks.pending:
            self._checks.look_at(batch)
        data = batch.data if self._is_on_host else self._transfer.move(batch.data)
        if batch.size is None and not self._is_wrapped:
            return data, batch.indices
        size = batch.size or Count(batch.samples)
        if self._is_wrapped and size.samples and not size.is_blank:
            self._before_wrappers = Before(data, size.weight or size.samples)
        return data, size.left_of(batch.indices)

    def _next(self) -> LoadedBatch | None:
        assert self._batches is not None
        early, self._early = self._early, None
        if isinstance(early, Exception):
            raise early
        return early or next(self._batches, None)

    @property
    def outlasts_step(self) -> bool:
        """Once the step has had its batches: whether this rank has more data in the epoch."""
        return self._latest is not None and not self._latest.ends_epoch

    @property
    def can_load_ahead(self) -> bool:
        return self._early is None and self.outlasts_step

    def load_ahead(self) -> None:
        """A failure is kept for the batch's own step, so that this one can end and be saved."""
        try:
            self._early = self._next()
        except Exception as error:
            self._early = error

    def send_ahead(self) -> bool:
        """Starts the next step's first batch on its way to the device, if it has been loaded.

        It returns whether the device is still at work, and so has not had to wait for that.
        """
        if isinstance(self._early, LoadedBatch):
            self._transfer.send_ahead(self._early.data)
        elif self._latest is not None:
            self._transfer.send_ahead(self._latest.following)
        return self._transfer.is_device_busy()

    def _no_batch(self) -> RuntimeError:
        return RuntimeError(
            f"the '{self.split}' data gave no batch. If it has given some before, it is an "
            "iterator, good for one pass only: return something that can be iterated again."
        )

    @property
    def can_repeat_step(self) -> bool:
        """It cannot while ranks in lock step are on their way to sharing their first batches."""
        source, is_sharing = self.source, self._lock_step and self._must_share
        return isinstance(source, Resizable) and source.can_repeat and not is_sharing

    def largest_batch(self) -> int:
        """The most samples that any rank has in one batch of the step, padding included."""
        assert isinstance(self.source, Resizable)
        return max(self.source.largest_batch(self.cursor), self._padding_size)

    def repeat_step(self) -> None:
        """Has the next `begin_step` begin the same step again, in the source's present size."""
        assert isinstance(self.source, Resizable)
        self.close()
        self._latest = self._following = self._before_wrappers = None
        self._batches = self.source.again(self._epoch, self.cursor)
        self._must_share |= self._lock_step  # The padding must shrink too.

    def finish_step(self) -> None:
        """Moves the cursor past the step."""
        if self._latest is not None:
            self.cursor, self.has_data = self._latest.cursor, not self._latest.ends_epoch
            self._following = self._latest.following
        if not self.has_data and self._batches is not None:
            self._batches.close()

    def steps_left(self, epoch: int) -> int | None:
        """This rank's steps from a restored cursor to the end of `epoch`, if that can be known."""
        if not self.has_data:
            return 0
        if self._is_mid_epoch():
            self.set_epoch(epoch)
        return self.source.steps_left(self.cursor)

    def set_epoch(self, epoch: int) -> None:
        """Tells the data its epoch before the first read, which starts from the same state."""
        self._note_hidden_state()
        self.source.set_epoch(epoch)

    def _is_mid_epoch(self) -> bool:
        return bool(self.cursor.keys() - {"carried"})

    def end_epoch_if_data_shrank(self, epoch: int) -> bool:
        """Returns True if a restored cursor lies past the end of the data as it is now."""
        # The data is not told its epoch this early without need: `on_train_start` has yet to fire.
        seems_over = self.has_data and self.source.steps_left(self.cursor) == 0
        shrank = seems_over and self._is_mid_epoch() and self.steps_left(epoch) == 0
        if shrank:
            self.cursor, self.has_data = {}, False
        return shrank

    def next_epoch(self) -> None:
        self.close()
        self.has_data, self._hidden_at_start = True, None

    def rewind(self) -> None:
        """Goes back to the first sample and the first draw, as each evaluation does."""
        self.cursor = {}
        self.next_epoch()
        self._hidden.undo_pass()

    def close(self) -> None:
        """Ends the workers. A step that begins after this starts new ones."""
        if self._batches is not None:
            self._batches.close()
        self._batches = self._read_ahead = self._early = self._padding = None
        self._transfer.forget()

    def state_dict(self) -> dict[str, Any]:
        expected = self._checks.describe_next(self._following)
        at_start = self._hidden_at_start if self.has_data else None
        hidden = at_start or self._hidden.state_dict()
        return {
            "position": self.cursor,
            "dry": not self.has_data,
            "next": expected,
            "hidden": hidden,
            "facts": self.source.fixed_facts(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor, self.has_data = state["position"], not state["dry"]
        self._checks.expect_next(state["next"])
        if hidden := state.get("hidden"):
            self._hidden.load_state_dict(hidden)
            self._hidden_at_start = hidden if self._is_mid_epoch() else None
        self.source.carry_over(copy.deepcopy(self.cursor.get("carried", {})))
