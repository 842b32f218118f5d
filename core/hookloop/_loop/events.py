"""Fires the loop's events, each with the random state that its listeners are promised."""

from collections.abc import Collection

from hookloop._data.randomness import Randomness
from hookloop._loop.activity import Activity
from hookloop._loop.batches import Batch
from hookloop._loop.position import Position
from hookloop._plugins.registry import Hooks, Registry

_BETWEEN_STEPS = (
    "on_train_start",
    "on_epoch_start",
    "on_step_start",
    "on_step_end",
    "on_epoch_end",
    "on_train_end",
)
_SEEDED = {
    **{hook: (hook,) for hook in (*_BETWEEN_STEPS, "train_step", "on_gradients", "optimizer_step")},
    "fetch_batch": ("fetch_batch", "on_batch_start", "on_eval_batch_start"),
    "derive_metrics": ("derive_metrics", "on_eval_end"),
    "on_metrics": ("on_metrics", "derive_metrics"),
}
"""Each place at which the generators are seeded, with the hooks that then draw from them."""


def places_to_seed(registry: Registry, *, optimizers_draw: bool) -> set[str]:
    """Seeding takes time, so it is left out where only observers could draw."""
    places = {place for place, hooks in _SEEDED.items() if registry.may_steer(*hooks)}
    return places | {"optimizer_step"} if optimizers_draw else places


class Events:
    """Owns the choice of the hooks before which the generators are seeded."""

    def __init__(
        self,
        hooks: Hooks,
        seeded: Collection[str],
        randomness: Randomness,
        position: Position,
        activity: Activity,
    ) -> None:
        self.hooks = hooks
        self._seeded = seeded
        self._randomness = randomness
        self._position = position
        self._activity = activity

    def fire(self, hook: str) -> object:
        """Fires a hook that takes no argument but `run`."""
        if hook in _BETWEEN_STEPS:
            self._activity.enter("events")
        if hook in self._seeded:
            self.seed(hook)
        return getattr(self.hooks, hook)()

    def fire_for(self, batch: Batch, event: str) -> None:
        """Padding is no data, so plugins do not hear of it."""
        if not batch.is_padding:
            getattr(self.hooks, event)(batch=batch.data)

    def seed(self, place: str, *batch: int) -> None:
        """Makes what plugins draw from here on depend on the place in the run alone.

        Only the draws for a `batch` differ by rank. Any other may go into the weights or the
        dataset, which must stay the same on all ranks.
        """
        if place in self._seeded:
            if earlier_updates := self._activity.updates:  # Each has draws of its own.
                batch = (*batch, earlier_updates)
            self._randomness.set(self._randomness.seed_at(place, self._position.step, *batch))
