"""Computes an update's loss and gradient again, as SAM and L-BFGS do inside their step."""

import attrs
import torch

from hookloop._data.randomness import Randomness
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._loop.step_batches import StepBatches
from hookloop._metrics.metrics import Metrics
from hookloop._optim.update import Update
from hookloop._optim.updates import Updates


@attrs.frozen(kw_only=True, eq=False)
class Closure:
    """Owns the repeat of an update's passes: the same batches and draws, and no other effect."""

    _batches: StepBatches
    _forward: Forward
    _updates: Updates
    _randomness: Randomness
    _metrics: Metrics
    _position: Position
    _auto_size: AutoSize | None

    def is_available(self) -> bool:
        return self._updates.result.is_stepping

    def __call__(self) -> float:
        """Returns the loss at the current weights, and leaves its clipped gradient."""
        update = self._updates.current
        while True:
            try:
                self.repeat_passes(update)
            except Exception as error:
                if self._auto_size is not None:
                    self._auto_size.explain_in_recompute(error)
                raise
            if (loss := update.reduce_again(self._position.step + 1)) is not None:
                return loss

    def repeat_passes(self, update: Update) -> None:
        # An optimizer's step runs with no grad, and may draw numbers that all ranks must share.
        with torch.enable_grad(), self._randomness.preserved(), self._metrics.muted():
            update.gradients.clear()
            for batch in self._batches.again():
                with update.accumulating(sync=batch.is_last):
                    update.gradients.backward(self._forward.without_trace(batch))
