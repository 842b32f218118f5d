"""Batches from a loader of the user's, `train.accumulate` of them a step."""

import copy
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterableDataset

from hookloop._data.contents import Contents
from hookloop._data.generators import Generators
from hookloop._data.nested import count_samples
from hookloop._data.randomness import seed_host
from hookloop._data.source import Batching, Cursor, LoadedBatch, announce_epoch, snapshot_of
from hookloop._data.workers import iterate

_END = object()


class Loader:
    """Owns a loader of the user's, which batches, shuffles and shards by itself."""

    shards_itself = True

    def __init__(self, loader: Any, batching: Batching, contents: Contents) -> None:
        self.contents = contents
        self._loader = loader
        self._batching = batching
        self._streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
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
        with closing(iterate(self._loader)) as source:
            yield from self._cut(source, epoch, cursor)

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
            if (data := ahead) is _END:
                return
            if ends_step := taken % batching.accumulate == 0:
                cursor = {"batches": done + taken, **at_start, **self._snapshot(generators)}
            # One batch ahead, because only a failed read tells that the epoch is over.
            ahead = read(done + taken)
            if ahead is _END:
                cursor = {"carried": self._snapshot(Generators({}))}
                yield LoadedBatch(data, count_samples(data), True, True, cursor)
            else:
                yield LoadedBatch(data, count_samples(data), ends_step, False, cursor, ahead)

    def _snapshot(self, generators: Generators) -> Cursor:
        return snapshot_of(self._loader, generators) if self._batching.resumable else {}
