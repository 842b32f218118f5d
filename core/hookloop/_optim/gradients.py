"""Makes the gradient of a step's weighted mean loss out of its batches' backward passes.

The mean needs the total weight, which is known only after the last batch of the last rank. So
each loss goes backward times its own weight, and the sum is divided once at the end.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookloop._distributed.reduction import Reduction
from hookloop._metrics.mean import Mean, check_weight
from hookloop._metrics.sums import Read, keep, read_all
from hookloop._optim.deferral import Deferral
from hookloop._optim.loss_scale import LossScale
from hookloop.kit import is_replica, is_sharded, local_shard

_HALF = (torch.float16, torch.bfloat16)
_NOTHING = nullcontext()


class Gradients:
    """Owns the gradients of some optimizers' parameters, with the loss and weight behind them."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        *,
        others: Sequence[Optimizer],
        backward: Callable[[Tensor], object],
        scale: LossScale,
        reduction: Reduction | None,
        deferral: Deferral,
        read: Read,
        device: torch.device,
        usual_weight: float,
    ) -> None:
        """A gradient that lands on a parameter of the `others` alone is dropped. `backward` fires
        that hook, and `reduction` is None on one rank."""
        self.loss = self.weight = self.norm = 0.0
        self.usual_weight = usual_weight
        """The last update's weight. Dividing by it keeps fp16 gradients near their final size."""
        self.is_spoilt = False
        """Whether an empty batch has affected the sum, so that the passes must be done again."""
        self._optimizers = optimizers
        self._others = others
        self._backward = backward
        self._scale = scale
        self._reduction = reduction
        self._deferral = deferral
        self._read = read
        self._device = device
        self._terms: list[Any] = []
        """On one rank: each batch's loss, followed by its weight."""
        self._weighted = reduction is not None
        """Whether the update has several batches. A single one is its own mean."""

    def accumulating(self, *, sync: bool) -> AbstractContextManager[object]:
        """Encloses a batch's forward and backward pass. `sync` marks the update's last batch."""
        self._weighted |= not sync
        return self._reduction.syncing(last=sync) if self._reduction else _NOTHING

    def backward(self, loss: Mean) -> None:
        value, weight = loss.value, loss.weight
        differentiable = isinstance(value, Tensor) and value.requires_grad
        factor: Tensor | float = self._scale.value
        if self._weighted and differentiable and isinstance(weight, Tensor) and not weight.is_cpu:
            # The arithmetic is the same to the last bit, whether or not the weight is read.
            weight = cast(Tensor, keep(weight))
            factor = weight.to(_wide(value)) * (factor / self.usual_weight)
            is_empty = not self._deferral.allows() and _checked(weight) == 0
        elif self._weighted or not differentiable:
            weight = _checked(keep(weight))
            factor *= weight / self.usual_weight
            is_empty = weight == 0
        else:
            is_empty = not isinstance(weight, Tensor) and weight == 0
        if is_empty:  # Its NaNs would spoil the other batches' sum.
            if self._reduction is not None:
                self._reduction.backward_nothing(value)
            return
        if not (isinstance(value, Tensor) and differentiable):
            raise ValueError("the loss has no gradient. Return a tensor that is not detached.")
        if self._reduction is None:
            self._terms += keep(value), keep(weight)
        else:
            self._reduction.note_backward(_wide(value), weight)
        is_plain = not isinstance(factor, Tensor) and factor == 1
        self._backward(value if is_plain else _wide(value) * factor)

    def reduce(self) -> None:
        """Measures the sum, with the update's one read from the device, and divides it."""
        factor = 1 / self._scale.value
        if self._reduction is None:
            gradients = self._gradients()
            read, terms = self._read(self._terms + _norms(gradients)), len(self._terms)
            values, weights, norm = read[:terms:2], read[1:terms:2], _joined(read[terms:])
            if any_empty := not min(weights, default=1) > 0:
                _check_weights(weights)
                values = [value if w else 0.0 for value, w in zip(values, weights, strict=True)]
            total, self.weight = sum(map(operator.mul, values, weights)), sum(weights)
        else:
            unread = self._reduction.tally.weights_on_device()
            packed = self._reduction.finish(self.parameters(), self._norm_of_kind)
            norm, *tally = self._read([], packed)
            total, self.weight, _, any_empty, _ = self._reduction.settle(tally)
            if any_empty:
                _check_weights(read_all(unread))
            gradients = self._gradients()
            factor *= self._reduction.divisor
        self._terms, weighted, self._weighted = [], self._weighted, self._reduction is not None
        if self._others:
            for parameter in set(_parameters_of(self._others)).difference(self.parameters()):
                parameter.grad = None
        check_weight("loss", self.weight)
        self.is_spoilt = any_empty and self.weight > 0 and self._shows_empty(gradients, norm)
        self._deferral.note_sum(is_spoilt=self.is_spoilt)
        if self.weight == 0 or self.is_spoilt:
            self.loss = self.norm = 0.0
            self.clear()
            return
        if weighted:
            factor *= self.usual_weight / self.weight
        self.loss, self.norm = total / self.weight, norm * factor
        _multiply(gradients, factor)

    def _shows_empty(self, gradients: Sequence[Tensor], norm: float) -> bool:
        """Whether the sum would differ without the batches that went backward times zero.

        They leave NaNs or zeros. A parameter that only they have reached should have no gradient,
        and so no decay and no momentum. In lock step it gets zeros in any case.
        """
        if not math.isfinite(norm):
            return True
        in_lock_step = self._reduction is not None and self._reduction.lock_step
        return not in_lock_step and 0 in read_all(_norms(gradients))

    def adopt(self, loss: float, weight: float) -> None:
        """Measures gradients that are those of the mean loss already."""
        self.loss, self.weight, self.norm = loss, weight, math.nan
        self.measure_again()

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)

    def measure_again(self) -> None:
        """Takes the norm anew, after plugins have had the chance to change the gradients."""
        if self._reduction is None:
            norm = _joined(read_all(_norms(self._gradients())))
        else:
            norm = self._reduction.measure(self._norm_of_kind)
        # Mere rounding is no change, or a plugin that only looked would alter the clipping.
        if not math.isclose(norm, self.norm, rel_tol=1e-2 if self._has_half() else 1e-4):
            self.norm = norm

    def _has_half(self) -> bool:
        return any(gradient.dtype in _HALF for gradient in self._gradients())

    def clip(self, limit: float | None) -> None:
        if limit is not None and self.norm + 1e-6 > limit:  # as torch's clip_grad_norm_ does
            _multiply(self._gradients(), limit / (self.norm + 1e-6))

    def clear(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def undo_point(self) -> Callable[[], None]:
        """Before an update's first batch: returns what takes back the backward passes to come."""
        before = {p: p.grad.clone() for p in self.parameters() if p.grad is not None}

        def undo() -> None:
            self._terms, self._weighted = [], self._reduction is not None
            if self._reduction is not None:
                self._reduction.forget_batches()
            for parameter in (*_parameters_of(self._others), *self.parameters()):
                parameter.grad = before[parameter].clone() if parameter in before else None

        return undo

    def parameters(self) -> list[Tensor]:
        return _parameters_of(self._optimizers)

    def _gradients(self) -> list[Tensor]:
        return [gradient for p in self.parameters() if (gradient := p.grad) is not None]

    def _norm_of_kind(self, sharded: bool) -> Tensor:
        of_kind = (g for g in self._gradients() if is_sharded(g) == sharded)
        chosen = [local_shard(gradient) for gradient in of_kind if not is_replica(gradient)]
        norms = [norm.to(self._device) for norm in _norms(chosen)]
        if not norms:
            return torch.zeros((), device=self._device)
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm


def _parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    parameters = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    # Named optimizers may share a parameter.
    return parameters if len(optimizers) == 1 else list(dict.fromkeys(parameters))


def _multiply(gradients: Sequence[Tensor], factor: float) -> None:
    if gradients and factor != 1:
        torch._foreach_mul_([local_shard(gradient) for gradient in gradients], factor)


def _checked(weight: Tensor | float) -> float:
    check_weight("loss", number := float(weight))
    return number


def _check_weights(weights: Sequence[float]) -> None:
    for weight in weights:
        check_weight("loss", weight)


def _wide(loss: Any) -> Tensor:
    wide: Tensor = loss.float() if loss.dtype in _HALF else loss
    return wide


def _norms(gradients: Sequence[Tensor]) -> list[Tensor]:
    kinds: dict[Any, list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        dense = gradient.coalesce().values() if gradient.is_sparse else gradient
        kinds[dense.get_device(), dense.dtype].append(dense)
    norms: list[Tensor] = []
    for (_, dtype), group in kinds.items():
        norms += torch._foreach_norm(group, 2, torch.float32 if dtype in _HALF else None)
    return norms


def _joined(norms: Sequence[float]) -> float:
    return math.sqrt(sum(map(operator.mul, norms, norms)))
