"""A batch's fields: naming them, copying them and picking samples from them.

Debugging looks further into a batch than the loop does, so the kit's walks get `split_batch`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from hookloop.kit import children, count_samples, leaves, map_leaves, with_children

_SCALARS = {str, bytes, int, float, bool, type(None)}

Ancestors = tuple[int, ...]
"""The ids of the containers around a value, to which it may point back."""


def split_batch(value: Any) -> dict[Any, Any] | None:
    """Like `children`, but it keeps a list of numbers whole, and opens objects with tensors."""
    if isinstance(value, Tensor | nn.Module) or type(value) in _SCALARS:
        return None
    is_sequence = isinstance(value, list | tuple) and not getattr(value, "_fields", None)
    if is_sequence and _SCALARS.issuperset(map(type, value)):
        return None
    if (items := children(value)) is not None:
        return items
    if attrs.has(type(value)) or dataclasses.is_dataclass(type(value)):
        return {}  # it has no fields, but an incident can still store its class
    attributes = getattr(value, "__dict__", {})
    return dict(attributes) if any(map(_has_tensor, attributes.values())) else None


def _has_tensor(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, Tensor) for item in items)
    return isinstance(value, Tensor)


def copied(value: Any, within: Ancestors = ()) -> Any:
    """A deep copy of the tensors, arrays and containers in `value`. Other leaves are shared."""
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if id(value) in within or (items := split_batch(value)) is None:
        return value.copy() if isinstance(value, list | np.ndarray) else value
    copies = {key: copied(item, (*within, id(value))) for key, item in items.items()}
    try:
        return with_children(value, copies)
    except Exception:  # a container that cannot be copied must not end the training
        return value


def fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf, under a name such as `audio.lengths`, or `1` for a tuple's second item."""
    for keys, leaf in leaves(value, split=split_batch):
        yield ".".join(map(str, keys)) or "batch", leaf


def shape_of(leaf: object) -> tuple[int, ...]:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return (leaf.size(0),)
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, list | tuple) else ()


def batch_size(batch: object, indices: Sequence[int] | None = None) -> int | None:
    """The loop's count of the samples, or where it has none, the length that all fields share."""
    if indices is not None:
        return len(indices)
    size = count_samples(batch)
    return count_samples(batch, split=split_batch) if size is None else size


class NoRowsError(Exception):
    """The batch is packed, so that a sample is no row of it."""


def with_rows(batch: Any, rows: list[int]) -> Any:
    """A batch of the same shape, whose sample number i is `batch`'s sample number `rows[i]`."""
    size = len(rows)

    def is_list_of_samples(value: Any) -> bool:
        if type(value) not in (list, tuple) or len(value) != size:
            return False
        # A pair of (inputs, targets) has as many items as a batch of two has samples.
        return any(count_samples(item, split=split_batch) != size for item in value)

    def pick(leaf: Any) -> Any:
        if is_list_of_samples(leaf):
            return type(leaf)(leaf[row] for row in rows)
        shape = shape_of(leaf) if isinstance(leaf, Tensor | np.ndarray) else ()
        if shape[:1] in ((), (1,)):  # all samples share it
            return leaf
        packed = isinstance(leaf, Tensor) and (leaf.is_nested or leaf.layout != torch.strided)
        if packed or size not in shape[:2]:
            raise NoRowsError
        return leaf[rows] if shape[0] == size else leaf[:, rows]

    return map_leaves(
        pick, batch, split=lambda value: None if is_list_of_samples(value) else split_batch(value)
    )
