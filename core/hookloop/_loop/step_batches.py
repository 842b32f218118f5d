"""The batches of a training step, for as many passes over them as the step makes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hookloop._data.feed import Feed
from hookloop._data.randomness import derive_seed
from hookloop._loop.activity import Activity
from hookloop._loop.batch_copies import BatchCopies
from hookloop._loop.batches import Batch, Batches
from hookloop._loop.events import Events
from hookloop._metrics.metrics import Metrics
from hookloop._optim.deferral import Deferral


class _Kept(NamedTuple):
    """A batch, with the `run.batch_indices` that go with it."""

    batch: Batch
    indices: Any


class StepBatches:
    """Owns the step's batches, where a later update or `run.recompute` may want them again.

    The step's first update fetches them one by one, as an ordinary step does. Each pass gets
    a copy of its own, so that code which pops a field does not take it from the next.
    """

    def __init__(
        self,
        batches: Batches,
        feed: Feed,
        events: Events,
        activity: Activity,
        metrics: Metrics,
        deferral: Deferral,
        rank: int,
        *,
        several_updates: bool,
        recomputes: bool,
    ) -> None:
        self._batches = batches
        self._feed = feed
        self._events = events
        self._activity = activity
        self._metrics = metrics
        self._deferral = deferral
        self._rank = rank
        self._several_updates = several_updates
        self._recomputes = recomputes
        self._copies = BatchCopies()
        self._fetched: list[_Kept] | None = None
        """The step's batches as they came. It is None until they have been asked for."""
        self._of_update: list[_Kept] = []
        """The current update's batches, as `on_batch_start` left them."""

    def of_update(self) -> Iterator[Batch]:
        self._of_update = []
        if self._fetched is not None:
            return self._for_later_update(self._fetched)
        self._fetched = []
        fetching = self._batches.of_step(self._feed)
        if self._activity.updates:
            return self._fetched_again(fetching, self._fetched)
        return self._keeping(fetching, self._fetched) if self._several_updates else fetching

    def _fetched_again(self, batches: Iterator[Batch], kept: list[_Kept]) -> Iterator[Batch]:
        """What the wrappers of `fetch_batch` report of these samples has been counted already."""
        with self._metrics.muted():
            kept += (_Kept(batch, self._activity.batch_indices) for batch in batches)
        return self._for_later_update(kept)

    def _keeping(self, batches: Iterator[Batch], kept: list[_Kept]) -> Iterator[Batch]:
        for batch in batches:
            kept.append(_Kept(self._fresh(batch), self._activity.batch_indices))
            yield batch

    def _for_later_update(self, fetched: list[_Kept]) -> Iterator[Batch]:
        activity = self._activity
        self._copies.before_another_pass()
        for number, (batch, indices) in enumerate(fetched):
            batch = self._fresh(batch)._replace(
                seed=derive_seed(batch.seed, "update", activity.updates)
            )
            activity.turn_to_batch(number, batch.seed)
            activity.note_indices(indices)
            self._events.seed("fetch_batch", self._rank, number)
            activity.enter("forward", batch.data)
            yield batch

    def forget(self) -> None:
        """The feed is about to give the step's samples again, in other batches."""
        self._fetched, self._of_update = None, []

    def keep_for_recompute(self, batch: Batch) -> None:
        is_only = batch.is_last and self._activity.batch_number == 0
        if self._deferral.needs(batch.data, is_only=is_only) or self._recomputes:
            self._of_update.append(_Kept(self._fresh(batch), self._activity.batch_indices))

    def again(self) -> Iterator[Batch]:
        """The current update's batches once more, with the same seeds."""
        self._copies.before_another_pass()
        for number, (batch, indices) in enumerate(self._of_update):
            self._activity.turn_to_batch(number, batch.seed)
            self._activity.note_indices(indices)
            yield self._fresh(batch)

    def pass_over_if_unused(self) -> None:
        """A step with no update still takes its batches, so that the data moves on."""
        if self._fetched is None:
            for batch in self._batches.of_step(self._feed):
                self._metrics.add_batch({}, batch.samples)

    def release(self) -> None:
        self._fetched, self._of_update = None, []
        self._copies.end_step()
        self._activity.leave_batches()

    def _fresh(self, batch: Batch) -> Batch:
        return batch._replace(data=self._copies.of(batch.data))
