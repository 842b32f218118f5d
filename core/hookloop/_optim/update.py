"""One update of the weights: from the batches' losses to the optimizers' step."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from hookloop._config.schema import TrainOptions
from hookloop._distributed.reduction import Reduction
from hookloop._distributed.topology import Topology
from hookloop._metrics.mean import Mean
from hookloop._metrics.metrics import Metrics
from hookloop._model.buffers import Buffers
from hookloop._optim.gradients import Gradients
from hookloop._optim.loss_scale import LossScale
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.rates import Rates

logger = logging.getLogger("hookloop")


@attrs.define
class UpdateResult:
    """What `run` shows of the latest update. Only `Update` writes to it."""

    loss: float | None = None
    grad_norm: float | None = None
    loss_scale: float = 1.0
    applied: bool = False


class Update:
    """Owns one set of optimizers' gradients, loss scale, clipping and schedule.

    Its methods stand in the order in which a step calls them.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        rates: Rates,
        options: TrainOptions,
        *,
        backward: Callable[..., object],
        optimizer_step: Callable[[], object],
        plugins_steer: bool,
        mistakes: Mistakes,
        reduction: Reduction | None,
        metrics: Metrics,
        topology: Topology,
        device: torch.device,
    ) -> None:
        """`backward` and `optimizer_step` fire those hooks. `plugins_steer` says that a plugin
        may change the gradients, or skip the update, in `on_gradients`."""
        self.result = UpdateResult()
        self.rates = rates
        self.mistakes = mistakes
        self._scale = LossScale(options.precision)
        self.gradients = Gradients(
            optimizers,
            backward=backward,
            scale=self._scale,
            reduction=reduction,
            device=device,
            usual_weight=options.batch_size,
        )
        self._options = options
        self._optimizer_step = functools.partial(mistakes.expecting_step, optimizer_step)
        self._plugins_steer = plugins_steer
        self._reduction = reduction
        self._metrics = metrics
        self._topology = topology
        self._nonfinite_in_a_row = 0
        self._before_step: tuple[float | None, float | None] = None, None
        # Only a run that can outlive a NaN needs a way to take it out of the buffers again.
        self._buffers = Buffers(model) if plugins_steer or options.skip_nonfinite else None

    def begin_step(self) -> None:
        self.result.loss_scale = self._scale.value
        self._before_step = self.result.loss, self.result.grad_norm

    def begin(self) -> None:
        if self._buffers:
            self._buffers.remember()
        if self._reduction is not None:
            self._reduction.begin(self.gradients.parameters())
        self.mistakes.begin_update()

    def accumulating(self, *, sync: bool) -> AbstractContextManager[object]:
        """Encloses a batch's forward and backward pass. `sync` marks the last batch."""
        return self.gradients.accumulating(sync=sync)

    def backward(self, loss: Mean) -> None:
        if self.mistakes.wants_losses:
            self.mistakes.look_at(loss.value)
        self.gradients.backward(loss)

    def reduce(self) -> None:
        """Leaves the gradient of the weighted mean loss, over all batches and ranks."""
        gradients = self.gradients
        gradients.reduce()
        self.result.loss = gradients.loss if gradients.weight else None
        self.result.grad_norm = gradients.norm

    def decide(self, step: int, *, skip: str | None) -> None:
        """Settles whether step number `step` changes the weights. `skip` is a plugin's reason."""
        gradients, norm = self.gradients, self.result.grad_norm
        if self._plugins_steer:
            gradients.measure_again()
        if finite := gradients.finite:
            self._nonfinite_in_a_row = 0
            self._scale.note_good_update()
            if skip is not None:
                logger.info("step %d is skipped: %s", step, skip)
        elif math.isfinite(gradients.loss) and self._scale.back_off():
            norm = None  # An overflow of fp16 says nothing of the true norm.
        else:
            self._tolerate_nonfinite(step, skip)
        weight = gradients.weight
        gradients.usual_weight = weight or gradients.usual_weight
        self.result.applied = finite and weight > 0 and skip is None
        self._metrics.add_step(
            gradients.loss, weight, norm if weight else None, updated=self.result.applied
        )

    def _tolerate_nonfinite(self, step: int, skip: str | None) -> None:
        allowed = self._options.skip_nonfinite
        what = f"the loss is {self.gradients.loss} and the gradient's norm {self.gradients.norm}"
        if self._nonfinite_in_a_row >= allowed and skip is None:
            fix = f"That is {allowed + 1} in a row, and train.skip_nonfinite allows {allowed}."
            fix = fix if allowed else "To skip such steps, set train.skip_nonfinite."
            raise FloatingPointError(f"step {step}: {what}. No update was applied. {fix}")
        self._nonfinite_in_a_row += 1
        if self._topology.rank == 0:
            logger.warning("step %d is skipped: %s", step, what)

    def apply(self, step: int, lr_scale: float) -> None:
        """Clips and steps, unless the update is skipped. The schedule advances either way."""
        gradients = self.gradients
        if self.result.applied:
            gradients.clip(self._options.clip_norm)
        elif self._buffers and self._nonfinite_in_a_row and not gradients.finite:
            self._buffers.restore()  # Otherwise a NaN would stay in the running statistics.
        self.rates.use(lr_scale, self._optimizer_step if self.result.applied else None)
        gradients.clear()
        self.rates.advance(step - 1, updated=self.result.applied)
        if self._reduction is not None:
            self._reduction.share_buffers()

    def roll_back(self) -> None:
        """Forgets a step that failed before `apply`."""
        self.result.loss, self.result.grad_norm = self._before_step

    def state_dict(self) -> dict[str, Any]:
        return {
            "grad_norm": self.result.grad_norm,
            "updated": self.result.applied,
            "rates": self.rates.state_dict(),
            "nonfinite_steps": self._nonfinite_in_a_row,
            "unit": self.gradients.usual_weight,
            "loss_scale": self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.result.grad_norm, self.result.applied = state["grad_norm"], state["updated"]
        self._nonfinite_in_a_row = state["nonfinite_steps"]
        self.gradients.usual_weight = state["unit"]
        self.rates.load_state_dict(state["rates"])
        self._scale.load_state_dict(state["loss_scale"])
