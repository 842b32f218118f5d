"""Tensors that FSDP has split by rows. Nothing here imports DTensor unless one is at hand."""

from typing import Any

import torch
from torch import Tensor


def shard_beside(stored: Any, sharded: Any) -> Tensor:
    """This rank's rows of `stored`, which need only offer slices, on the ranks of `sharded`."""
    mesh, shape = sharded.device_mesh, torch.Size(stored.shape)
    across = mesh.ndim - 1  # Under HSDP, the mesh's first dimension counts the replicas.
    rows = -(-shape[0] // mesh.size(across))
    start, stop = (min(rows * (mesh.get_local_rank(across) + edge), shape[0]) for edge in (0, 1))
    mine = stored[start:stop].to(sharded.device)
    stride = torch.empty(shape, device="meta").stride()
    found: Tensor = type(sharded).from_local(
        mine, mesh, sharded.placements, shape=shape, stride=stride
    )
    return found
