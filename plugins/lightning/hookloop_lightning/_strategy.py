"""The Strategy of the Trainer behind a module. It hands each of its jobs to hookloop."""

import functools
import logging
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookloop.kit import is_sharded, map_leaves
from hookloop_lightning._ranks import Ranks

if TYPE_CHECKING:
    from hookloop_lightning._optimization import Optimization

logger = logging.getLogger("hookloop")


@functools.cache
def strategy_class(pl: ModuleType) -> Any:
    return type("HookloopStrategy", (_Strategy, pl.strategies.Strategy), {})


class _Strategy:
    """Owns what the module sees of the ranks. It is mixed with either namespace's Strategy."""

    lightning_module: Any
    checkpoint_io: Any

    def __init__(self, ranks: Ranks, device: torch.device, **options: Any) -> None:
        super().__init__(**options)
        self.global_rank, self.world_size = ranks.rank, ranks.size
        self.local_rank, self.node_rank = ranks.local_rank, ranks.node
        self.is_distributed = ranks.size > 1
        self.ranks = ranks
        self.optimization: Optimization | None = None
        """It is None outside a launch."""
        self.has_padding = False
        """Whether the batch in hand is padding."""
        self.offered_weights: dict[str, Any] = {}
        """The latest checkpoint's weights, as they were before its hooks could change them."""
        self._device = device
        self._has_warned = False

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def is_global_zero(self) -> bool:
        return self.ranks.rank == 0

    def model_to_device(self) -> None:
        """Core has moved it."""

    def barrier(self, name: str | None = None) -> None:
        self.ranks.gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.ranks.broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        _refuse_group(group)
        operation = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        is_tensor = isinstance(tensor, Tensor)
        return self.ranks.reduce(tensor, operation.replace("avg", "mean")) if is_tensor else tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self.ranks.gather(bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Tensors of unequal lengths cannot be stacked, so they come joined, as from one rank."""
        _refuse_group(group)
        if self.ranks.size == 1:
            return tensor
        parts = self.ranks.gather_tensors(tensor, counts=not self.has_padding, with_grad=sync_grads)
        are_alike = len({part.shape for part in parts}) == 1
        if not are_alike or len(parts) < self.ranks.size:
            self._warn_if_training()
        return torch.stack(parts) if are_alike else torch.cat(parts).unsqueeze(0)

    def _warn_if_training(self) -> None:
        is_training = self.optimization is not None and self.optimization.is_in_batch
        if is_training and self.is_global_zero and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "all_gather met batches of unequal sizes in training, because no sample is "
                "repeated to even them out, and has joined them. If your loss finds its own rows "
                "by the rank's number, give the DataLoader drop_last=True."
            )

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._optimization().manual_backward(loss, *args, **kwargs)
        return loss.detach()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        return self._optimization().step(optimizer, closure, **kwargs)

    def _optimization(self) -> "Optimization":
        if self.optimization is None:
            raise RuntimeError("the module can be optimized only while hookloop is training it.")
        return self.optimization

    def lightning_module_state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = self.lightning_module.state_dict()
        self.offered_weights = dict(weights)
        return weights

    def save_checkpoint(
        self, checkpoint: Mapping[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        self.offered_weights = {}
        if any(map(is_sharded, self.lightning_module.parameters())):
            checkpoint = map_leaves(self._whole, checkpoint)
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def _whole(self, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and is_sharded(leaf)):
            return leaf
        whole = leaf.full_tensor()  # type: ignore[attr-defined]
        return whole.cpu() if self.is_global_zero else None


def _refuse_group(group: object) -> None:
    if group is not None and group is not torch.distributed.group.WORLD:
        raise NotImplementedError(
            "hookloop combines values over all ranks, and takes no `group`. Call "
            "torch.distributed with your group instead."
        )
