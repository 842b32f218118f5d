"""One training step, as a hand-written loop has it."""

import attrs

from hookloop._data.feed import Feed
from hookloop._loop.activity import Activity
from hookloop._loop.batches import Batch, Batches
from hookloop._loop.events import Events
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._optim.update import Update


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """Owns the order of the work in a step. All state belongs to the objects that it calls."""

    _feed: Feed
    _batches: Batches
    _forward: Forward
    _update: Update
    _events: Events
    _requests: Requests
    _position: Position
    _activity: Activity
    _footprint: Footprint

    def train(self) -> None:
        update, requests, activity = self._update, self._requests, self._activity
        step = self._position.step + 1
        update.begin()
        for batch in self._batches.of_step(self._feed):
            self._accumulate(batch)
        update.reduce()  # The parameters now hold the gradient of the weighted mean loss.
        self._events.fire("on_gradients")
        update.decide(step, skip=requests.agree_on_skip())
        self._footprint.before_update()
        activity.enter("optimizer", activity.batch)
        update.apply(step, requests.lr_scale)

    def _accumulate(self, batch: Batch) -> None:
        with self._update.accumulating(sync=batch.is_last):
            self._events.fire_for(batch, "on_batch_start")
            losses = self._forward(batch)
            self._activity.enter("backward", batch.data)
            self._update.backward(losses["loss"])
        self._events.fire_for(batch, "on_batch_end")
