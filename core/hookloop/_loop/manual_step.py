"""A step whose `compute_loss` calls `run.backward` and `run.apply_gradients` by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hookloop._data.randomness import Randomness
from hookloop._loop.activity import Activity
from hookloop._loop.batches import Batch
from hookloop._loop.events import Events
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._loop.step_batches import StepBatches
from hookloop._metrics.mean import Mean, as_mean
from hookloop._metrics.metrics import Metrics
from hookloop._optim.manual import ManualGradients
from hookloop._optim.updates import Updates
from hookloop._plugins.registry import naming


class ManualStep:
    """Owns the batch for which the task may make those two calls.

    The ranks move in lock step, so all of them make the same calls. The task clears the gradients.
    """

    def __init__(
        self,
        *,
        batches: StepBatches,
        forward: Forward,
        gradients: ManualGradients,
        updates: Updates,
        events: Events,
        randomness: Randomness,
        requests: Requests,
        position: Position,
        activity: Activity,
        metrics: Metrics,
        footprint: Footprint,
        device: torch.device,
    ) -> None:
        self._batches = batches
        self._forward = forward
        self._gradients = gradients
        self._updates = updates
        self._events = events
        self._randomness = randomness
        self._requests = requests
        self._position = position
        self._activity = activity
        self._metrics = metrics
        self._footprint = footprint
        self._device = device
        self._batch: Batch | None = None

    def __call__(self) -> None:
        self._updates.begin(None)
        self._gradients.begin_step()
        self._footprint.before_update()  # Even a backward pass changes what a checkpoint holds.
        with self._activity.driving():
            for batch in self._batches.of_update():
                self._events.fire_for(batch, "on_batch_start")
                with self._offering(batch), self._gradients.unreduced():
                    self._forward(batch)
                self._events.fire_for(batch, "on_batch_end")
        self._gradients.share_buffers()

    def backward(self, loss: Tensor | Mean) -> None:
        batch, activity = self._batch_for("backward"), self._activity
        mean = as_mean("loss", loss, batch.samples)
        update, phase = self._updates.current, activity.phase
        activity.enter("backward", batch.data)
        with torch.autocast(self._device.type, enabled=False):
            self._gradients.backward(Mean(mean.value, 0) if batch.is_padding else mean)
        if update.result.is_stepping:  # The optimizer has asked for it, through a closure.
            update.require_finite(self._position.step + 1, *self._gradients.loss_and_weight())
        activity.enter(phase, batch.data)

    def apply(self, name: str | None) -> bool:
        batch, activity = self._batch_for("apply_gradients"), self._activity
        if self._updates.result.is_stepping:
            raise RuntimeError("run.apply_gradients cannot be called from inside an update.")
        update = self._updates.turn_to(name)
        self._requests.allow_skip()
        with self._in_update(name):
            self._gradients.prepare(name, 0 if batch.is_padding else batch.samples or 1)
            update.adopt(*self._gradients.loss_and_weight())
            self._events.fire("on_gradients")
            update.decide(self._position.step + 1, skip=self._requests.agree_on_skip(name))
            activity.enter("optimizer", batch.data)
            update.step_optimizers(self._requests.lr_scale)
        activity.enter("forward", batch.data)
        return update.result.applied

    @contextmanager
    def _offering(self, batch: Batch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def _batch_for(self, call: str) -> Batch:
        if self._batch is None:
            raise RuntimeError(f"run.{call} can be called only in a training step's compute_loss.")
        return self._batch

    @contextmanager
    def _in_update(self, name: str | None) -> Iterator[None]:
        """The task's own draws and autocast go on afterwards as if nothing had come between."""
        with (
            self._activity.updating(name),
            self._metrics.updating(name),
            naming(self._events.hooks, name),
            self._randomness.preserved(),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield
        torch.clear_autocast_cache()  # It holds copies of the weights from before the update.
