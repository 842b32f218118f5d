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
    shard: Tensor = tensor.to_local().detach() if is_sharded(tensor) else tensor
    return shard
