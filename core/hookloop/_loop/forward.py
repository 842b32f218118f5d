"""One forward pass: `compute_loss` under its seed and autocast."""

import torch
from torch import nn

from hookloop._data.randomness import Randomness
from hookloop._loop.batches import Batch
from hookloop._metrics.mean import Mean, read_result
from hookloop._metrics.metrics import Metrics
from hookloop._model.buffers import Buffers
from hookloop._plugins.registry import Hooks

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Forward:
    """Owns the model as `compute_loss` gets it, wrapped and compiled, and its precision."""

    def __init__(
        self,
        model: nn.Module,
        buffers: Buffers,
        precision: str,
        device: torch.device,
        hooks: Hooks,
        randomness: Randomness,
        metrics: Metrics,
    ) -> None:
        self.model = model
        self._buffers = buffers
        self._dtype = _AUTOCAST.get(precision)
        self._device = device
        self._hooks = hooks
        self._randomness = randomness
        self._metrics = metrics

    def __call__(self, batch: Batch) -> dict[str, Mean]:
        """Returns the loss and the other entries, each with its weight, and records them."""
        if batch.is_padding:
            return {"loss": Mean(self.without_trace(batch).value, 0)}
        losses = self._compute_loss(batch)
        self._metrics.add_batch(losses, batch.samples)
        return losses

    def without_trace(self, batch: Batch) -> Mean:
        """Returns the loss of a pass that changes no metric and no buffer."""
        with self._metrics.muted(), self._buffers.set_aside():
            return self._compute_loss(batch)["loss"]

    def _compute_loss(self, batch: Batch) -> dict[str, Mean]:
        self._randomness.set(batch.seed)
        if self._dtype is None:
            result = self._hooks.compute_loss(model=self.model, batch=batch.data)
        else:
            with torch.autocast(self._device.type, self._dtype):
                result = self._hooks.compute_loss(model=self.model, batch=batch.data)
        return read_result(result, batch.samples)
