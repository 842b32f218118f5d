"""The closure of an optimizer that computes the loss several times in a step, as L-BFGS does."""

import attrs

from hookloop._loop.batches import Batches
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._metrics.metrics import Metrics
from hookloop._optim.gradients import Gradients


@attrs.frozen(kw_only=True, eq=False)
class Closure:
    """Owns the repeat of a step's passes: the same batches and draws, and no other effect."""

    _batches: Batches
    _forward: Forward
    _gradients: Gradients
    _clip_norm: float | None
    _metrics: Metrics
    _position: Position

    def __call__(self) -> float:
        """Returns the loss at the current weights, and leaves its clipped gradient."""
        gradients = self._gradients
        gradients.clear()
        for batch in self._batches.again():
            with gradients.accumulating(sync=batch.is_last), self._metrics.muted():
                gradients.backward(self._forward.without_trace(batch))
        gradients.reduce()
        if not gradients.finite:
            step = self._position.step + 1
            raise FloatingPointError(f"step {step}: the optimizer met a non-finite value.")
        gradients.clip(self._clip_norm)
        return gradients.loss
