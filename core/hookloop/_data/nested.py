"""What the loop does with nested batches: it collates, moves, counts and fingerprints them."""

import zlib
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from hookloop.kit import children, count_samples, leaves, map_leaves, with_children
from hookloop.kit._counting import split_into_columns

__all__ = ["collate", "copy_of", "count_samples", "fingerprint", "map_tensors", "to_device"]

Move = Callable[[Tensor], Tensor]


def collate(samples: Any) -> Any:
    """Like torch's `default_collate`, but it also takes dataclasses and attrs classes."""
    first = samples[0]
    if type(first) is Tensor:
        return default_collate(samples)
    if type(first) is dict:
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if type(first) is tuple:
        return [collate(column) for column in zip(*samples, strict=True)]
    if not isinstance(first, (list, tuple, Mapping)) and (fields := children(first)):
        columns = {name: collate([getattr(sample, name) for sample in samples]) for name in fields}
        return with_children(first, columns)
    return default_collate(samples)


def to_device(value: Any, device: torch.device, move: Move | None = None) -> Any:
    """A copy of `value`, in containers of the same types, with its tensors on `device`.

    `move` takes the place of a tensor's own `to`.
    """
    move = move or partial(_to, device)
    return map_tensors(move, value, others=partial(_to, device))


def _to(device: torch.device, leaf: Any) -> Any:
    return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf


def map_tensors(move: Move, value: Any, others: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """`others` gets the other leaves, among which is any object that has a `to` method."""
    # Every step comes through here, and a flat list or dict of tensors needs no general walk.
    if type(value) is list and all(type(item) is Tensor for item in value):
        return [move(item) for item in value]
    if type(value) is dict and all(type(item) is Tensor for item in value.values()):
        return {key: move(item) for key, item in value.items()}
    return map_leaves(
        lambda leaf: move(leaf) if isinstance(leaf, Tensor) else others(leaf),
        value,
        split=_split_unless_it_moves_itself,
    )


def _split_unless_it_moves_itself(value: Any) -> dict[Any, Any] | None:
    """An object with a `to` method knows best: a PackedSequence keeps a part on the CPU.

    A mutable mapping is copied all the same, because its `to` may change it in place.
    """
    if isinstance(value, Tensor):
        return None
    if not isinstance(value, (dict, MutableMapping)) and callable(getattr(value, "to", None)):
        return None
    return children(value)


def copy_of(value: Any) -> Any:
    """Code may pop the copy's fields or write to its tensors, and `value` stays as it is."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy, value)


def fingerprint(batch: object) -> int:
    """A checksum of a batch's tensors and text, to tell whether two batches are the same.

    Checkpoints store it, so its value for a given batch must never change.
    """
    checksum = 0
    for _, leaf in leaves(batch, split=split_into_columns):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
        elif isinstance(leaf, np.ndarray | list | tuple | str | int | float):
            checksum = zlib.crc32(repr(leaf).encode(errors="replace"), checksum)
    return checksum
