"""Counting a batch's samples. The count weights the loss, so changing it changes old runs."""

from collections.abc import Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hookloop.kit._nested import Split, children, leaves


def split_into_columns(value: Any) -> dict[Any, Any] | None:
    """Like `children`, but a list of texts and a PackedSequence stay whole, as a tensor does."""
    if isinstance(value, (Tensor, PackedSequence)):
        return None
    if isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value):
        return None
    return children(value) or None


def count_samples(batch: Any, *, split: Split | None = None) -> int | None:
    """The first dimension on which the whole batch agrees, or None if there is no such size.

    This is how the loop counts a loader's batch. Tensors, arrays, packed sequences, lists of texts
    and other objects with a length are counted. A list of numbers is ignored, because it could be a
    shape, and an object that is not a container is not looked into. To count those too, pass a
    `split` that keeps such lists whole and opens such objects.
    """
    sizes = set()
    for _, leaf in leaves(batch, split=split or split_into_columns):
        if isinstance(leaf, Tensor) and leaf.is_nested:
            sizes.add(leaf.size(0))
        elif isinstance(leaf, (Tensor, np.ndarray)):
            sizes.update(leaf.shape[:1])
        elif isinstance(leaf, PackedSequence):
            sizes.add(int(leaf.batch_sizes[0]))
        elif isinstance(leaf, Sized) and not isinstance(leaf, (str, bytes)) and len(leaf):
            sizes.add(len(leaf))
    return sizes.pop() if len(sizes) == 1 else None
