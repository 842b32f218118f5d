"""One update of the weights: from the batches' losses to the optimizers' step."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from hookloop._config.schema import TrainOptions
from hookloop._distributed.reduction import Reduction
from hookloop._distributed.topology import Topology
from hookloop._metrics.mean import Mean
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.sums import read_all
from hookloop._model.buffers import Buffers
from hookloop._optim.deferral import Deferral
from hookloop._optim.gradients import Gradients
from hookloop._optim.loss_scale import LossScale
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.on_shards import AssignmentGuard
from hookloop._optim.rates import Rates
from hookloop.kit import is_sharded

logger = logging.getLogger("hookloop")


@attrs.define
class UpdateResult:
    """What `run` shows of the latest update. Only the updates write to it."""

    loss: float | None = None
    grad_norm: float | None = None
    loss_scale: float = 1.0
    applied: bool = False
    is_stepping: bool = False
    """Whether the optimizers are taking their step."""


@attrs.frozen(kw_only=True, eq=False)
class Shared:
    """What all the updates of a run work with."""

    options: TrainOptions
    optimizers: Sequence[Optimizer]
    rates: Rates
    result: UpdateResult
    backward: Callable[[torch.Tensor], object]
    optimizer_step: Callable[[], object]
    """These two fire the hooks of their names."""
    plugins_steer: bool
    """Whether a plugin may change the gradients, or skip the update, in `on_gradients`."""
    buffers: Buffers | None
    """Only a run that can outlive a NaN needs a way to take it out of the buffers again."""
    mistakes: Mistakes
    reduction: Reduction | None
    deferral: Deferral
    metrics: Metrics
    topology: Topology
    device: torch.device


class Update:
    """Owns one set of optimizers' gradients, loss scale and clipping.

    Its methods stand in the order in which a step calls them.
    """

    def __init__(self, name: str | None, optimizers: Sequence[Optimizer], shared: Shared) -> None:
        self.result = shared.result
        self._label = "" if name is None else f", update '{name}'"
        self._optimizers = optimizers
        self._shared = shared
        self._scale = LossScale(shared.options.precision)
        self.gradients = Gradients(
            optimizers,
            others=[each for each in shared.optimizers if each not in optimizers],
            backward=shared.backward,
            scale=self._scale,
            reduction=shared.reduction,
            deferral=shared.deferral,
            # A run that is measured in tokens needs their count in each step.
            read=shared.metrics.read_with_counters if shared.options.tokens else read_all,
            device=shared.device,
            usual_weight=shared.options.batch_size,
        )
        self._nonfinite_in_a_row = 0
        self._watches_shards = any(map(is_sharded, self.gradients.parameters()))
        """Whether the next step is watched. Only a launch's first is, as watching is slow."""

    @property
    def loss_scale(self) -> float:
        return self._scale.value

    def begin(self) -> None:
        shared = self._shared
        self.result.loss_scale = self._scale.value
        if shared.buffers:
            shared.buffers.remember()
        if shared.reduction is not None:
            shared.reduction.begin(self.gradients.parameters())
        shared.mistakes.begin_update()

    def accumulating(self, *, sync: bool) -> AbstractContextManager[object]:
        """Encloses a batch's forward and backward pass. `sync` marks the last batch."""
        return self.gradients.accumulating(sync=sync)

    def backward(self, loss: Mean) -> None:
        if self._shared.mistakes.wants_losses:
            self._shared.mistakes.look_at(loss.value)
        self.gradients.backward(loss)

    def reduce(self) -> None:
        """Leaves the gradient of the weighted mean loss, over all batches and ranks."""
        gradients = self.gradients
        gradients.reduce()
        self.result.loss = gradients.loss if gradients.weight else None
        self.result.grad_norm = gradients.norm

    def adopt(self, loss: float | None, weight: float) -> None:
        """Takes the place of `reduce`, for a gradient that the task has added up by itself."""
        self.gradients.adopt(loss or 0.0, weight)
        self.result.loss_scale = self._scale.value
        self.result.loss, self.result.grad_norm = loss if weight else None, self.gradients.norm

    def decide(self, step: int, *, skip: str | None) -> None:
        """Settles whether step number `step` changes the weights. `skip` is a plugin's reason."""
        gradients, norm = self.gradients, self.result.grad_norm
        if self._shared.plugins_steer:
            gradients.measure_again()
        if finite := gradients.finite:
            self._nonfinite_in_a_row = 0
            self._scale.note_good_update()
            if skip is not None:
                logger.info("step %d%s is skipped: %s", step, self._label, skip)
        elif math.isfinite(gradients.loss) and self._scale.back_off():
            norm = None  # An overflow of fp16 says nothing of the true norm.
        else:
            self._tolerate_nonfinite(step, skip)
        weight = gradients.weight
        gradients.usual_weight = weight or gradients.usual_weight
        self.result.applied = finite and weight > 0 and skip is None
        loss_weight = 0.0 if self.result.loss is None else weight
        self._shared.metrics.add_update(gradients.loss, loss_weight, norm if weight else None)

    def _tolerate_nonfinite(self, step: int, skip: str | None) -> None:
        allowed = self._shared.options.skip_nonfinite
        what = f"the loss is {self.gradients.loss} and the gradient's norm {self.gradients.norm}"
        if self._nonfinite_in_a_row >= allowed and skip is None:
            fix = f"That is {allowed + 1} in a row, and train.skip_nonfinite allows {allowed}."
            fix = fix if allowed else "To skip such steps, set train.skip_nonfinite."
            raise FloatingPointError(
                f"step {step}{self._label}: {what}. No update was applied. {fix}"
            )
        self._nonfinite_in_a_row += 1
        if self._shared.topology.rank == 0:
            logger.warning("step %d%s is skipped: %s", step, self._label, what)

    def apply(self, lr_scale: float) -> None:
        self.step_optimizers(lr_scale)
        self.gradients.clear()
        if self._shared.reduction is not None:
            self._shared.reduction.share_buffers()

    def step_optimizers(self, lr_scale: float) -> None:
        """Clips the gradient and steps the optimizers, unless the update is skipped."""
        gradients, shared = self.gradients, self._shared
        if self.result.applied:
            gradients.clip(shared.options.clip_norm)
        elif shared.buffers and self._nonfinite_in_a_row and not gradients.finite:
            shared.buffers.restore()  # Otherwise a NaN would stay in the running statistics.
        shared.rates.use(self._optimizers, lr_scale, self._step if self.result.applied else None)

    def _step(self) -> None:
        self.result.is_stepping = True
        try:
            if self._watches_shards:
                self._watches_shards = False
                with AssignmentGuard(self.gradients.parameters()):
                    self._shared.optimizer_step()
            else:
                self._shared.optimizer_step()
        finally:
            self.result.is_stepping = False

    def reduce_again(self, step: int) -> float | None:
        """Ends a recomputation, and returns its loss. None asks for another."""
        gradients = self.gradients
        gradients.reduce()
        if gradients.is_spoilt:
            return None
        if gradients.finite:
            gradients.clip(self._shared.options.clip_norm)
            return gradients.loss
        if math.isfinite(gradients.loss) and self._scale.back_off():
            return None
        raise self._nonfinite_in_step(step)

    def require_finite(self, step: int, loss: float | None, weight: float) -> None:
        """Checks a gradient that an optimizer has had the task compute in mid-step."""
        self.gradients.adopt(loss or 0.0, weight)
        if not self.gradients.finite:
            raise self._nonfinite_in_step(step)

    def _nonfinite_in_step(self, step: int) -> FloatingPointError:
        return FloatingPointError(
            f"step {step}{self._label}: the optimizer met a non-finite value at weights that it "
            "was trying. train.skip_nonfinite cannot skip an update that has begun. Have the "
            "optimizer try nearer weights, with a lower rate or radius."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "nonfinite_steps": self._nonfinite_in_a_row,
            "unit": self.gradients.usual_weight,
            "loss_scale": self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._nonfinite_in_a_row = state["nonfinite_steps"]
        self.gradients.usual_weight = state["unit"]
        self._scale.load_state_dict(state["loss_scale"])
