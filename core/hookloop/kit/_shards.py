"""Tensors that FSDP has split over ranks. DTensor is slow to import, so it is not named here."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor, as parameters and gradients are under FSDP."""
    return hasattr(tensor, "to_local")


def local_shard(tensor: Any) -> "Tensor":
    """The part of a DTensor that this rank holds, detached and sharing its memory.

    Any other tensor is returned as it is.
    """
    # `to_local()` goes through autograd, which takes many times as long.
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach() if shard is not tensor and shard.requires_grad else shard


def is_replica(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor of which a lower rank holds the same part, as under HSDP.

    A sum over all ranks' shards counts each value once if it leaves these out.
    """
    if not is_sharded(tensor):
        return False
    for dimension, placement in enumerate(tensor.placements):
        if placement.is_replicate() and tensor.device_mesh.get_coordinate()[dimension]:
            return True
    return False
