"""What `run.collect` keeps of each batch, and how the batches are joined."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop.kit import map_leaves

Piece = Tensor | list[Any]


def detached(value: Any) -> Any:
    """A copy of `value` whose tensors are on the CPU, and hold no graph and no larger storage."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy, value)


def piece_of(name: str, values: object) -> Piece:
    if isinstance(values, Tensor):
        piece: Tensor = torch.atleast_1d(detached(values))
        return piece
    if isinstance(values, str):
        return [values]
    if isinstance(values, list | tuple | np.ndarray):
        return [detached(item) for item in values]
    raise TypeError(
        f"run.collect got a {type(values).__name__} for '{name}'. Give it a tensor, or a list "
        "with one item a sample."
    )


def join_pieces(pieces: Sequence[Piece]) -> Piece:
    """One tensor where the pieces are tensors whose rows fit together, else a list of the rows."""
    tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
    row_shapes = {tensor.shape[1:] for tensor in tensors if tensor.shape != (0,)}
    if len(tensors) == len(pieces) and len(row_shapes) <= 1:
        return torch.cat(tensors)
    return [item for piece in pieces for item in piece]
