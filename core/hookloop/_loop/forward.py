"""One forward pass: `compute_loss` under its seed and autocast."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hookloop._data.randomness import Randomness
from hookloop._loop.batches import Batch
from hookloop._metrics.mean import Mean, is_bare, is_void, read_result
from hookloop._metrics.metrics import Metrics
from hookloop._model.buffers import Buffers
from hookloop._model.cuda_graphs import CudaGraphs
from hookloop._model.half_weights import HALF_TYPES
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    dtype = HALF_TYPES.get(precision)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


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
        *,
        needs_loss: bool = True,
        graphs: CudaGraphs | None = None,
    ) -> None:
        """`needs_loss` says whether a training pass must return one."""
        self.model = model
        self._needs_loss = needs_loss
        self._graphs = graphs
        self._buffers = buffers
        self._precision = precision
        self._dtype = HALF_TYPES.get(precision)
        self._device = device
        self._hooks = hooks
        self._randomness = randomness
        self._metrics = metrics
        self._warned_of_weight = False

    def __call__(self, batch: Batch) -> dict[str, Mean]:
        """Returns the loss and the other entries, each with its weight, and records them."""
        if batch.is_padding:
            return {"loss": self.without_trace(batch)}
        losses, samples = self._weighed_loss(batch)
        self._metrics.add_batch(losses, samples)
        return losses

    def predict(self, batch: Batch) -> object:
        self._begin_pass(batch)
        with autocast(self._precision, self._device):
            return self._hooks.predict_batch(model=self.model, batch=batch.data)

    def without_trace(self, batch: Batch) -> Mean:
        """Returns the loss of a pass that changes no metric and no buffer."""
        with self._metrics.muted(), self._buffers.set_aside():
            loss = self._weighed_loss(batch)[0].get("loss", Mean(0.0, 0))
        return Mean(loss.value, 0) if batch.is_padding else loss

    def _weighed_loss(self, batch: Batch) -> tuple[dict[str, Mean], int | None]:
        """Returns the entries, and the number of samples that they cover."""
        if (size := batch.size) is None:
            return self._read(self._compute_loss(batch), batch.samples), batch.samples
        if size.is_blank:
            return self._loss_of_blank(batch)
        result = self._compute_loss(batch)
        if size.doubt is not None and not self._warned_of_weight and is_bare(result):
            self._warned_of_weight = True
            logger.warning(
                "%s, so the weight of %d that its loss gets may be wrong. Have compute_loss "
                "return Mean(loss, count), with the count of what the loss is a mean over.",
                *(size.doubt, batch.samples),
            )
        return self._read(result, size.weight or batch.samples), batch.samples

    def _loss_of_blank(self, batch: Batch) -> tuple[dict[str, Mean], int | None]:
        """A task may draw its samples in `compute_loss`, and then needs nothing in its batches."""
        try:
            result = self._compute_loss(batch)
        except Exception as error:
            error.add_note(
                "The batch holds no sample. To pass over such a batch, return Mean(0.0, 0) for it."
            )
            raise
        samples = 0 if is_void(result) else batch.samples
        return self._read(result, samples), samples

    def _read(self, result: object, weight: int | None) -> dict[str, Mean]:
        needs_loss = self._needs_loss and not self._metrics.is_evaluating
        return read_result(result, weight, needs_loss=needs_loss)

    def _compute_loss(self, batch: Batch) -> object:
        """Returns what the hook does, less any torchmetrics objects."""
        self._metrics.lend_states()
        try:
            result = self._call_hook(batch)
        except RuntimeError as error:
            self._explain(error)
            raise
        has_entries = not isinstance(result, Tensor) and isinstance(result, Mapping)
        return self._metrics.take_states(result) if has_entries else result

    def _explain(self, error: RuntimeError) -> None:
        if "mixed torch.Tensor and DTensor" in str(error):
            error.add_note(
                "Under FSDP, weights are whole only inside the model's forward. Use this part "
                "there, or give the model no forward, so that each of its parts can be called."
            )
        elif "does not require grad" in str(error) and self._metrics.is_evaluating:
            error.add_note(
                "An evaluation runs with no grad. Leave out a gradient penalty where run.split "
                "is not 'train', or compute it under torch.enable_grad()."
            )

    def _begin_pass(self, batch: Batch) -> None:
        self._randomness.set(batch.seed)
        if self._graphs is not None:
            self._graphs.begin_pass()

    def _call_hook(self, batch: Batch) -> Any:
        self._begin_pass(batch)
        if self._dtype is None:
            return self._hooks.compute_loss(model=self.model, batch=batch.data)
        with torch.autocast(self._device.type, self._dtype):
            return self._hooks.compute_loss(model=self.model, batch=batch.data)
