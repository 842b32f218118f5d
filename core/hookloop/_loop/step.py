"""One training step, as a hand-written loop has it."""

import attrs

from hookloop._loop.activity import Activity
from hookloop._loop.batches import Batch
from hookloop._loop.closure import Closure
from hookloop._loop.events import Events
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._loop.prefetch import Prefetch
from hookloop._loop.requests import Requests
from hookloop._loop.retried_update import RetriedUpdate
from hookloop._loop.step_batches import StepBatches
from hookloop._loop.token_budget import TokenBudget
from hookloop._optim.update import Update
from hookloop._optim.updates import Updates


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """Owns the order of the work in an update. All state belongs to the objects that it calls."""

    _batches: StepBatches
    _forward: Forward
    _updates: Updates
    _events: Events
    _requests: Requests
    _position: Position
    _activity: Activity
    _footprint: Footprint
    _budget: TokenBudget
    _closure: Closure
    _prefetch: Prefetch | None
    """The CPU has none, as it has no wait in which to load."""
    _retried: RetriedUpdate | None
    """What goes over the batches under `train.micro_batch_size: auto`."""

    def update(self, name: str | None = None) -> float | None:
        """Trains the optimizer of that name, or all, on the step's batches. Returns the loss."""
        requests, activity = self._requests, self._activity
        update = self._updates.begin(name)
        if self._retried is None:
            for batch in self._batches.of_update():
                self._accumulate(update, batch)
        else:
            self._retried.accumulate(update, self._accumulate)
        if self._prefetch is not None:
            self._prefetch()
        update.reduce()  # The parameters now hold the gradient of the weighted mean loss.
        if update.gradients.is_spoilt:  # This is rare: see deferral.py.
            self._closure.repeat_passes(update)
            update.reduce()
        self._events.fire("on_gradients")
        update.decide(self._position.step + 1, skip=requests.agree_on_skip(name))
        self._footprint.before_update()
        activity.enter("optimizer", activity.batch)
        update.apply(requests.lr_scale)
        return update.result.loss

    def _accumulate(self, update: Update, batch: Batch) -> None:
        with update.accumulating(sync=batch.is_last):
            self._events.fire_for(batch, "on_batch_start")
            self._batches.keep_for_recompute(batch)
            losses = self._forward(batch)
            self._activity.enter("backward", batch.data)
            update.backward(losses["loss"])
        self._events.fire_for(batch, "on_batch_end")

    def finish(self) -> None:
        """Follows the step's last update."""
        self._batches.pass_over_if_unused()
        self._activity.enter("optimizer", self._activity.batch)
        self._budget.count()  # The schedules need it for their next rates.
        self._updates.finish_step()
