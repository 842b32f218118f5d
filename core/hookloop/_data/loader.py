"""Batches from a loader of the user's, `train.accumulate` of them a step."""

import copy
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from hookloop._data.contents import Contents
from hookloop._data.counting import (
    Count,
    Counted,
    collate_and_count,
    count_loaded,
    count_unseen,
    is_default,
)
from hookloop._data.generators import Generators
from hookloop._data.nested import count_samples
from hookloop._data.randomness import seed_host
from hookloop._data.source import Batching, Cursor, LoadedBatch, announce_epoch, snapshot_of
from hookloop._data.workers import iterate

_END = object()


def _is_plain_data_loader(loader: Any) -> bool:
    """Whether `loader` hands lists of samples to its collate function, and its batches on."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return False
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def visits_each_sample(loader: Any) -> bool:
    """Whether `loader` only batches a whole dataset, so that core can do that in its order."""
    if not _is_plain_data_loader(loader) or loader.batch_size is None:
        return False
    if loader.worker_init_fn is not None:  # Core's workers would not run it.
        return False
    return type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)


class Loader:
    """Owns a loader of the user's, which batches, shuffles and shards by itself."""

    shards_itself = True

    def __init__(self, loader: Any, batching: Batching, contents: Contents) -> None:
        self.contents = contents
        self._loader = loader
        self._batching = batching
        self._streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._sees_samples = _is_plain_data_loader(loader)
        self._list_lengths: set[int] = set()
        self.readers: int = getattr(loader, "num_workers", 0) if self._streams else 0

    @property
    def data(self) -> Any:
        return self._loader

    def steps_left(self, cursor: Cursor) -> int | None:
        if self._streams:
            return None  # the length is then an estimate
        try:
            batches: int = len(self._loader) - cursor.get("batches", 0)
        except (TypeError, NotImplementedError):
            return None
        # Past its stated length a loader may have more: only a failed read ends it.
        return math.ceil(max(batches, "batches" in cursor) / self._batching.accumulate)

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        return self._batching.accumulate, self._batching.accumulate

    def fixed_facts(self) -> dict[str, Any]:
        return {"the training loader's workers": getattr(self._loader, "num_workers", 0)}

    def carry_over(self, state: Any) -> None:
        if "state" in state:
            self._loader.load_state_dict(state["state"])
        elif "generator" in state:  # Early checkpoints have only this one, and have it here.
            self._loader.generator.set_state(state["generator"])

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        seed_host(self._batching.seed_at(epoch))
        sampler = getattr(loader, "batch_sampler", None)
        parts = [sampler, getattr(sampler, "sampler", None), getattr(loader, "sampler", None)]
        announce_epoch(epoch, loader, *parts, getattr(loader, "dataset", None))

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        self.set_epoch(epoch)
        self.carry_over(copy.deepcopy(cursor))
        with closing(iterate(self._counting_loader())) as source:
            yield from self._cut(source, epoch, cursor)

    def _counting_loader(self) -> Any:
        """A copy of a DataLoader whose collate function also counts, as it alone sees samples."""
        if not self._sees_samples or is_default(self._loader.collate_fn):
            return self._loader
        loader = copy.copy(self._loader)
        loader.collate_fn = functools.partial(collate_and_count, loader.collate_fn, count_loaded)
        return loader

    def _counted(self, item: Any) -> tuple[Any, int | None, Count | None]:
        """The batch, its rows, and what overrides those as its number of samples."""
        if type(item) is Counted:
            return item.batch, None, item.size
        rows, loader = count_samples(item), self._loader
        if self._sees_samples or is_default(getattr(loader, "collate_fn", None)):
            return item, rows, None
        stated = getattr(loader, "batch_size", None)
        stated = stated if type(stated) is int else None
        return item, rows, count_unseen(item, rows, stated, self._list_lengths)

    def _cut(self, source: Iterator[Any], epoch: int, cursor: Cursor) -> Iterator[LoadedBatch]:
        batching, done = self._batching, cursor.get("batches", 0)
        at_start = {"generator": cursor["generator"]} if "generator" in cursor else {}
        generators = self.contents.generators()

        def read(index: int) -> Any:
            seed_host(batching.seed_at(epoch, batching.rank, index))
            return next(source, _END)

        for index in range(0 if "state" in cursor else done):
            read(index)
        with generators.catching_up(cursor.get("generators", {})):
            ahead = read(done)
        for taken in itertools.count(1):
            if ahead is _END:
                return
            data, rows, size = self._counted(ahead)
            if ends_step := taken % batching.accumulate == 0:
                cursor = {"batches": done + taken, **at_start, **self._snapshot(generators)}
            # One batch ahead, because only a failed read tells that the epoch is over.
            ahead = read(done + taken)
            if ahead is _END:
                cursor = {"carried": self._snapshot(Generators({}))}
                yield LoadedBatch(data, rows, True, True, cursor, size=size)
            else:
                following = ahead.batch if type(ahead) is Counted else ahead
                yield LoadedBatch(data, rows, ends_step, False, cursor, following, size=size)

    def _snapshot(self, generators: Generators) -> Cursor:
        return snapshot_of(self._loader, generators) if self._batching.resumable else {}
