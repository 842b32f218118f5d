"""Gets the next step's first batch ready while the device works on this step's gradient."""

from time import perf_counter

from hookloop._config.schema import Config
from hookloop._data.feed import Feed
from hookloop._data.independence import Independence
from hookloop._data.loader import Loader
from hookloop._data.randomness import Randomness
from hookloop._loop.activity import Activity
from hookloop._loop.position import Position
from hookloop._plugins.registry import Registry

_BEFORE_EACH_FETCH = (
    *("on_gradients", "optimizer_step", "on_step_end", "on_step_start", "train_step"),
    *("fetch_batch", "save_checkpoint", "on_checkpoint_saved", "on_checkpoint_failed"),
)
"""The hooks that may fire between any step's last backward pass and the next step's loading."""


class Prefetch:
    """Owns the choice of whether the next batch may be loaded before its step has begun.

    It may where nothing that happens in between can change it. Workers have their own copy of the
    data. With none, a plugin could change the data in any hook, as a curriculum does.
    """

    def __init__(
        self,
        feed: Feed,
        config: Config,
        registry: Registry,
        position: Position,
        activity: Activity,
        randomness: Randomness,
    ) -> None:
        self._feed = feed
        self._config = config
        self._position = position
        self._activity = activity
        self._randomness = randomness
        # A later update may have to read its step again, from a stream that has not gone on.
        is_held_back = feed.source.shards_itself and registry.may_steer("train_step")
        has_workers = config.train.workers > 0 and not isinstance(feed.source, Loader)
        self._in_workers = has_workers and not is_held_back
        self._steps_steer = registry.may_steer(*_BEFORE_EACH_FETCH)
        self._rows_steer = registry.may_steer("derive_metrics", "on_metrics")
        saved = {p.name: p.instance for p in registry.plugins if p.has_state and not p.observes}
        self._independence = Independence(feed.source.contents, saved)

    def __call__(self) -> None:
        """Comes before the host waits for the update's gradient."""
        step, activity = self._position.step + 1, self._activity
        if step == self._config.train.steps:
            return
        phase, batch, started = activity.phase, activity.batch, perf_counter()
        activity.enter("data")
        if self._feed.can_load_ahead and self._may_load(step):
            with self._randomness.preserved():  # Loading seeds the generators.
                self._feed.load_ahead()
        was_in_time = self._feed.send_ahead()
        if not was_in_time:
            activity.add_data_wait(perf_counter() - started)
        activity.enter(phase, batch)

    def _may_load(self, step: int) -> bool:
        if self._in_workers:
            return True
        # A validation runs the task's code, and reads data that may share something with this.
        every = self._config.eval.every
        validates = isinstance(every, int) and step % every == 0
        logs = self._rows_steer and step % self._config.train.log_every == 0
        return not (self._steps_steer or validates or logs) and self._independence.holds(step)
