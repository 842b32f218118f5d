"""Batches from an indexable dataset. Each is a function of the seed, the epoch and its place."""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import Dataset

from hookloop._data.contents import Contents
from hookloop._data.counting import Count, Counted, collate_and_count, count_collated, is_default
from hookloop._data.generators import Generators
from hookloop._data.order import Order
from hookloop._data.randomness import seed_host
from hookloop._data.sampled import Indices, SampledOrder
from hookloop._data.source import Batching, Cursor, LoadedBatch, announce_epoch
from hookloop._data.workers import in_workers, iterate

logger = logging.getLogger("hookloop")

T = TypeVar("T")
AnyOrder = Order | SampledOrder
_Request = tuple[int, list[int]]


def _in_bursts(items: Iterator[T]) -> Iterator[T]:
    """Each step evicts this code from the processor's caches, so it is cheaper run in bursts."""
    while burst := list(itertools.islice(items, 32)):
        yield from burst


class _Fetcher(Dataset[Any]):
    """Loads and collates one batch under its own seed, in a worker or in the loop's process."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset = dataset
        self._collate = collate
        self._is_default = is_default(collate)

    def __getitem__(self, request: _Request) -> Any:
        seed, indices = request
        if not indices:
            return None
        seed_host(seed)
        try:
            if fetch_many := getattr(self._dataset, "__getitems__", None):
                return self._collate_fetched(fetch_many(indices), len(indices))
            dataset = self._dataset
            samples = [dataset[index] for index in indices]
            if self._is_default:
                return self._collate(samples)
            return collate_and_count(self._collate, count_collated, samples)
        except StopIteration as error:  # which would pass for the end of the epoch
            raise RuntimeError(f"the dataset raised StopIteration at one of {indices}") from error

    def _collate_fetched(self, fetched: Any, asked: int) -> Any:
        """`__getitems__` may leave samples out, or make the batch by itself."""
        is_whole = isinstance(fetched, list) and len(fetched) == asked
        if self._is_default:
            batch = self._collate(fetched)
            return batch if is_whole else Counted(batch, Count(len(fetched)))
        if is_whole:
            return collate_and_count(self._collate, count_collated, fetched)
        batch = self._collate(fetched)
        count = count_collated(range(asked), batch)
        return batch if count is None else Counted(batch, count._replace(places=None))


class _Drawn(NamedTuple):
    """A batch for which a worker has drawn from its copy of one of the data's own generators."""

    batch: Any
    generator: str


class _WatchedFetcher(Dataset[Any]):
    """Owns one worker's watch on the data's own generators, until it has seen one of them move."""

    def __init__(self, fetcher: _Fetcher, contents: Contents) -> None:
        self._fetcher = fetcher
        self._contents = contents
        self._generators: Generators | None = None

    def __getitem__(self, request: _Request) -> Any:
        if self._generators is None:
            self._generators = self._contents.generators()
        before, batch = self._generators.states(), self._fetcher[request]
        if (after := self._generators.states()) == before:
            return batch
        # A generator that the data seeds anew for each sample ends a repeat in the same state.
        generators, self._generators = self._generators, Generators({})
        self._fetcher[request]
        moved = [path for path, state in generators.states().items() if state != after[path]]
        generators.restore(after)
        return _Drawn(batch, moved[0]) if moved else batch


class Indexed:
    """Owns an indexable dataset, which core shuffles, batches and shares among the ranks."""

    shards_itself = False
    readers = 0
    can_repeat = True

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        batching: Batching,
        contents: Contents,
    ) -> None:
        self.contents = contents
        self._dataset = dataset
        self._fetcher = _Fetcher(dataset, collate)
        self.batching = batching
        self._warned_of_copies = False
        self.sampled: Indices | None = None
        """The epoch's order, where a sampler has given it."""
        self._expected_length: int | None = None

    @property
    def data(self) -> Any:
        return self._dataset

    def follow(self, indices: Indices | None) -> None:
        """Takes the epoch's order from a sampler. None stands for core's own."""
        self.sampled, self._expected_length = indices, None

    def expect(self, length: int) -> None:
        """Counts on an epoch of that many samples until its order is known."""
        self._expected_length = length

    @property
    def _length(self) -> int:
        return self._expected_length or len(self._dataset if self.sampled is None else self.sampled)

    def steps_left(self, cursor: Cursor) -> int:
        return self.batching.steps_for(self._samples_left(cursor), self.batching.steps_done())

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        batching, samples = self.batching, self._samples_in_step(cursor)
        shares = batching.share(samples), batching.share(samples, rank=0)
        mine, most = (math.ceil(len(share) / batching.batch_size) for share in shares)
        return mine, most

    def largest_batch(self, cursor: Cursor) -> int:
        batching, samples = self.batching, self._samples_in_step(cursor)
        return min(batching.batch_size, len(batching.share(samples, rank=0)))

    def resize(self, batch_size: int) -> None:
        self.batching = self.batching.shrunk_to(batch_size)

    def _samples_in_step(self, cursor: Cursor) -> int:
        return min(self.batching.size_at(self.batching.steps_done()), self._samples_left(cursor))

    def _samples_left(self, cursor: Cursor) -> int:
        return self._length - int(cursor.get("sample", 0))

    def fixed_facts(self) -> dict[str, Any]:
        return {"the training data's samples": len(self._dataset)}

    def carry_over(self, state: Any) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        seed_host(self.batching.seed_at(epoch))
        announce_epoch(epoch, self._dataset)
        if self.sampled is not None:  # A resumed run's dataset may have lost samples.
            self.sampled = self.sampled[self.sampled < len(self._dataset)]

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        self.set_epoch(epoch)
        self.contents.generators().restore(cursor.get("generators", {}))
        yield from self.again(epoch, cursor)

    def again(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        batching, generators = self.batching, self.contents.generators()
        saves_generators = bool(generators) and batching.resumable and not batching.workers
        plan, ahead = itertools.tee(_in_bursts(self._plan(epoch, cursor)))
        requests = (request for request, _ in ahead)
        loader: Iterable[Any] = map(self._fetcher.__getitem__, requests)
        if batching.workers:
            watches = generators and not self._warned_of_copies
            fetcher = _WatchedFetcher(self._fetcher, self.contents) if watches else self._fetcher
            # New workers each epoch see what on_epoch_start did to the dataset, as the loop does.
            loader = in_workers(fetcher, batching, keys=requests)
        with closing(iterate(loader)) as loaded:
            for (_, indices), (ends_step, ends_epoch, after) in plan:
                data = next(loaded)
                if type(data) is _Drawn:
                    self._warn_of_copies(data.generator)
                    data = data.batch
                data, size = data if type(data) is Counted else (data, None)
                if saves_generators and ends_step and not ends_epoch:
                    after["generators"] = generators.states()
                yield LoadedBatch(
                    data, len(indices), ends_step, ends_epoch, after, None, indices, size
                )

    def _warn_of_copies(self, generator: str) -> None:
        if self.batching.rank == 0 and not self._warned_of_copies:
            logger.warning(
                "the '%s' data draws from a generator of its own (%s), and each worker has a copy "
                "of that. So draws repeat, and they change with train.workers and on a resume. "
                "Draw from the global generators, which are seeded for each batch.",
                *(self.batching.split, generator),
            )
        self._warned_of_copies = True

    def _plan(
        self, epoch: int, cursor: Cursor
    ) -> Iterator[tuple[_Request, tuple[bool, bool, Cursor]]]:
        batching, length, order = self.batching, self._length, self._order_of(epoch)
        done = cursor.get("sample", 0)
        countdown = reversed(range(self.steps_left(cursor)))
        for step, steps_after in enumerate(countdown, batching.steps_done()):
            samples = min(batching.size_at(step), length - done)
            batches, done = self._cut(order, done, samples), done + samples
            after = {"sample": done} if steps_after else {}
            for number, (start, indices) in enumerate(batches, 1):
                request, ends_step = (
                    (batching.seed_at(epoch, start), indices),
                    number == len(batches),
                )
                yield request, (ends_step, ends_step and not steps_after, after)

    def _order_of(self, epoch: int) -> AnyOrder:
        key = self.batching.seed_at(epoch) if self.batching.shuffle else None
        return Order(self._length, key) if self.sampled is None else SampledOrder(self.sampled)

    def _cut(self, order: AnyOrder, first: int, samples: int) -> list[tuple[int, list[int]]]:
        """This rank's batches of a step, each as its first sample's place and its indices.

        A rank with no share of the step gets one batch of no samples, to keep its place by.
        """
        share, size = self.batching.share(samples), self.batching.batch_size
        first, end = first + share.start, first + share.stop
        starts = range(first, end, size) or [first]
        return [(start, order.between(start, min(start + size, end))) for start in starts]
