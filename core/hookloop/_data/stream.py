"""Batches from an IterableDataset, which core cuts into steps."""

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from hookloop._data.contents import Contents
from hookloop._data.counting import Count, Counted, collate_and_count, count_collated, is_default
from hookloop._data.generators import Generators, State
from hookloop._data.randomness import seed_host
from hookloop._data.source import Batching, Cursor, LoadedBatch, announce_epoch, snapshot_of
from hookloop._data.workers import in_workers, iterate

Collated = tuple[Any, int, Count | None]
"""A batch, the number of samples that it was made of, and what else is known of its size."""


class Share(NamedTuple):
    """One step's samples, from one reader: a worker, or the loop's own process."""

    batches: list[Collated]
    reader: int
    progress: Cursor


class Reader(IterableDataset[Share | None]):
    """Reads the stream a step at a time, in a worker or in the loop's process."""

    def __init__(self, stream: "Stream", epoch: int, cursor: Cursor) -> None:
        self._stream = stream
        self._epoch = epoch
        self._cursor = cursor
        in_epoch = sum(each["steps"] for each in cursor.get("readers", {}).values())
        self._first_step = stream.batching.steps_done() - in_epoch
        """The step with which the epoch began."""

    def __iter__(self) -> Iterator[Share | None]:
        stream, batching = self._stream, self._stream.batching
        worker = get_worker_info()
        reader = worker.id if worker else 0
        progress = self._cursor.get("readers", {}).get(str(reader), {})
        if reader < self._cursor.get("next", 0):
            yield None  # a DataLoader always asks worker 0 first: pass until the turn is right
        if progress.get("dry"):
            return
        done = progress.get("steps", 0)
        seed_host(batching.seed_at(self._epoch, batching.rank, reader))
        if "state" in progress:
            stream.dataset.load_state_dict(copy.deepcopy(progress["state"]))
        generators, states = stream.contents.generators(), progress.get("generators")
        samples = _resumed(stream.dataset, generators, states) if states else iter(stream.dataset)
        for step in itertools.count(done if "state" in progress else 0):
            seed_host(seed := batching.seed_at(self._epoch, batching.rank, reader, step))
            in_run = self._first_step + step * max(batching.workers, 1) + reader  # They take turns.
            share = len(batching.share(batching.size_at(in_run)))
            taken = list(itertools.islice(samples, share))
            dry = len(taken) < share
            if not taken or (dry and batching.drop_last):
                return
            if step >= done:  # the steps before are replayed, for a stream that has no state
                batches = stream.batches_of(taken, seed)
                place = {"steps": step + 1, "dry": dry, **stream.snapshot(generators)}
                yield Share(batches, reader, place)
            if dry:
                return


def _resumed(dataset: Any, generators: Generators, states: Mapping[str, State]) -> Iterator[Any]:
    """The samples of a stream that gave its `state_dict` when its generators had `states`."""
    with generators.catching_up(states):
        samples = iter(dataset)
        first = list(itertools.islice(samples, 1))
    yield from itertools.chain(first, samples)


class Stream:
    """Owns an IterableDataset, which shuffles and shards by itself, and which core batches."""

    shards_itself = True

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        batching: Batching,
        contents: Contents,
    ) -> None:
        self.contents = contents
        self.dataset = dataset
        self._collate = collate
        self.batching = batching
        self.readers = batching.workers

    @property
    def data(self) -> Any:
        return self.dataset

    def steps_left(self, cursor: Cursor) -> None:
        return None

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        batching = self.batching
        most = math.ceil(len(batching.share(batching.step_size, rank=0)) / batching.batch_size)
        return most, most

    def fixed_facts(self) -> dict[str, Any]:
        return {"the training stream's workers": self.batching.workers}

    def batches_of(self, samples: list[Any], seed: int) -> list[Collated]:
        """`seed` is the step's, whose draws go on in the collate function."""
        size = self.batching.batch_size
        return [self._batch_of(samples[at : at + size]) for at in range(0, len(samples), size)]

    def _batch_of(self, samples: list[Any]) -> Collated:
        asked = len(samples)
        if is_default(self._collate):
            return self._collate(samples), asked, None
        batch = collate_and_count(self._collate, count_collated, samples)
        return (batch.batch, asked, batch.size) if type(batch) is Counted else (batch, asked, None)

    def snapshot(self, generators: Generators) -> Cursor:
        return snapshot_of(self.dataset, generators) if self.batching.resumable else {}

    def carry_over(self, state: Any) -> None:
        if "state" in state:
            self.dataset.load_state_dict(state["state"])

    def set_epoch(self, epoch: int) -> None:
        seed_host(self.batching.seed_at(epoch))
        announce_epoch(epoch, self.dataset)

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        self.set_epoch(epoch)
        yield from self.read(epoch, cursor)

    def read(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        batching, reader = self.batching, Reader(self, epoch, cursor)
        with closing(iterate(in_workers(reader, batching) if batching.workers else reader)) as read:
            yield from self.cut(filter(None, read), cursor)

    def cut(self, shares: Iterator[Share], cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        workers, readers = self.batching.workers, cursor.get("readers", {})
        ahead = next(shares, None)
        while (share := ahead) is not None:
            for data, samples, size in share.batches[:-1]:
                yield LoadedBatch(data, samples, False, False, cursor, size=size)
            # One step ahead, because only a failed read tells that the epoch is over.
            ahead = next(shares, None)
            data, samples, size = share.batches[-1]
            if ahead is None:
                # What the stream carries into its next epoch. Workers' copies carry nothing.
                cursor = {} if workers else {"carried": self.snapshot(Generators({}))}
                yield LoadedBatch(data, samples, True, True, cursor, size=size)
            else:
                readers = {**readers, str(share.reader): share.progress}
                cursor = {"readers": readers, "next": (share.reader + 1) % max(workers, 1)}
                yield LoadedBatch(
                    data, samples, True, False, cursor, ahead.batches[0][0], size=size
                )
