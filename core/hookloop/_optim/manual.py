"""Gradients that a task adds up and clears by itself, in manual optimization."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hookloop._distributed.reduction import Reduction
from hookloop._distributed.topology import Topology
from hookloop._distributed.unwrapped import UnwrappedParameters
from hookloop._metrics.mean import Mean, check_weight
from hookloop._metrics.sums import keep
from hookloop._optim.updates import Updates
from hookloop.kit import is_sharded, local_shard


class ManualGradients:
    """Owns the losses that have gone backward since the step's last update, and their weight.

    The task may read, clip or keep the gradients at any time. So each backward pass leaves them
    as one process with the whole batch would: unscaled, and the same on every rank.
    """

    def __init__(
        self,
        updates: Updates,
        backward: Callable[[Tensor], object],
        reduction: Reduction | None,
        topology: Topology,
    ) -> None:
        """`backward` fires that hook, and `reduction` is None on one rank."""
        self._updates = updates
        self._backward = backward
        self._reduction = reduction
        self._topology = topology
        self._averaging = UnwrappedParameters(set(), topology)
        self._loss: Tensor | float | None = None
        """This rank's part of the sum of those losses."""
        self._weight = 0.0
        self._updated: set[str | None] = set()
        """The updates that have been made since the last backward pass."""

    def begin_step(self) -> None:
        self._loss, self._updated = None, set()

    def unreduced(self) -> AbstractContextManager[object]:
        """DDP expects one backward pass after each forward pass, so it is kept out of both."""
        return self._reduction.syncing(last=False) if self._reduction else nullcontext()

    def backward(self, loss: Mean) -> None:
        if not (isinstance(loss.value, Tensor) and loss.value.requires_grad):
            raise ValueError(
                "the loss has no gradient. Give run.backward one that is not detached."
            )
        share, self._weight = self._share_of(float(loss.weight))
        scale, parameters = self._updates.lowest_loss_scale, self._updates.parameters()
        if all(parameter.grad is None for parameter in parameters):
            self._loss = None  # The task has dropped the gradient of the earlier losses.
        _multiply(parameters, scale)
        factor = scale * share * self._topology.size
        self._backward(loss.value if factor == 1 else loss.value.float() * factor)
        if self._reduction is not None:  # FSDP has averaged its own shards.
            self._averaging.reduce(parameters, self._topology.size)
        _multiply(parameters, 1 / scale)
        earlier = 0.0 if self._loss is None or self._updated else self._loss
        self._loss, self._updated = earlier + keep(loss.value) * share, set()

    def prepare(self, name: str | None, samples: int) -> None:
        """Comes before an update, whose gradient the task may have made with `loss.backward()`."""
        if self._loss is None or name in self._updated:
            self._loss, (share, self._weight) = None, self._share_of(samples)
            if self._reduction is not None:
                parameters = self._updates.current.gradients.parameters()
                _multiply([p for p in parameters if not is_sharded(p)], share * self._topology.size)
                self._averaging.reduce(parameters, self._topology.size)
        self._updated.add(name)

    def loss_and_weight(self) -> tuple[float | None, float]:
        """Over all ranks. The loss is None if none has come through `backward`."""
        loss = None if self._loss is None else self._topology.combine(float(self._loss), sum)
        return loss, self._weight

    def share_buffers(self) -> None:
        if self._reduction is not None:
            self._reduction.share_buffers()

    def _share_of(self, weight: float) -> tuple[float, float]:
        """This rank's share of the ranks' total weight, and that total."""
        check_weight("loss", weight)
        total = self._topology.combine(weight, sum)
        return weight / total if total else 0.0, total


def _multiply(parameters: list[Tensor], factor: float) -> None:
    gradients = [local_shard(p.grad) for p in parameters if factor != 1 and p.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, factor)
