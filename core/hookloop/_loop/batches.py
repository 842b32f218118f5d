"""Takes a step's batches from a feed, through the `fetch_batch` hook."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from hookloop._data.counting import Count
from hookloop._data.feed import Feed
from hookloop._data.randomness import Randomness
from hookloop._distributed.topology import Topology
from hookloop._loop.activity import Activity
from hookloop._loop.position import Position
from hookloop._metrics.metrics import Metrics
from hookloop._plugins.registry import Hooks


class Batch(NamedTuple):
    """The data of one forward pass, with what the loop knows of it."""

    data: Any
    seed: int
    samples: int | None
    is_last: bool = True
    """Whether it is this rank's last batch of the step."""
    is_padding: bool = False
    """Whether it only keeps this rank in step with the others. It then has no weight."""
    size: Count | None = None
    """What else is known of `samples`, where a collate function or a wrapper has affected it."""


class Batches:
    """Owns the way from a feed to a forward pass: each batch's seed, and the time waited for it."""

    def __init__(
        self,
        hooks: Hooks,
        randomness: Randomness,
        position: Position,
        activity: Activity,
        metrics: Metrics,
        topology: Topology,
    ) -> None:
        self._hooks = hooks
        self._randomness = randomness
        self._position = position
        self._activity = activity
        self._metrics = metrics
        self._topology = topology

    def of_step(self, feed: Feed, first_number: int = 0) -> Iterator[Batch]:
        activity, position, trains = self._activity, self._position, feed.split == "train"
        # Every evaluation gets the same draws, so that scores differ by the weights alone.
        step, epoch = (position.step, position.epoch) if trains else (0, 0)
        rank, number = self._topology.data_rank, first_number
        activity.enter("data")
        asked = perf_counter()
        feed.begin_step(epoch)  # Several ranks may read ahead here.
        activity.add_data_wait(perf_counter() - asked)
        while feed.has_batch:
            activity.enter("data")
            activity.turn_to_batch(number, self._randomness.seed_at(feed.split, step, rank, number))
            batch = self._fetch(feed)
            activity.enter("forward" if trains else "evaluation", batch.data)
            yield batch
            number += 1

    def _fetch(self, feed: Feed) -> Batch:
        asked, is_padding = perf_counter(), not feed.has_own_batch
        if is_padding:
            with self._metrics.muted():
                data = self._hooks.fetch_batch(split=feed.split)
        else:
            data = self._hooks.fetch_batch(split=feed.split)
        self._activity.add_data_wait(perf_counter() - asked)
        seed, is_last = self._activity.batch_seed, not feed.has_batch
        if is_padding:
            return Batch(data, seed, 0, is_last, is_padding=True)
        samples, count = feed.count(data)
        if count is None:
            return Batch(data, seed, samples, is_last)
        self._activity.note_indices(count.left_of(self._activity.batch_indices))
        if self._is_alone(feed):  # Its weight then cannot matter.
            count = count._replace(doubt=None)
        return Batch(data, seed, samples, is_last, size=count)

    def _is_alone(self, feed: Feed) -> bool:
        """Whether the latest batch is the whole of its update or its evaluation."""
        ends = not feed.has_batch if feed.split == "train" else feed.is_at_last_batch
        return ends and self._activity.batch_number == 0 and self._topology.data_size == 1
