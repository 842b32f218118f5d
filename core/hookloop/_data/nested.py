"""What the loop does with nested batches: it collates, moves, counts and fingerprints them."""

import zlib
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from hookloop.kit import children, count_samples, leaves, map_leaves, with_children
from hookloop.kit._counting import split_into_columns

__all__ = ["collate", "count_samples", "fingerprint", "to_device"]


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


def to_device(value: Any, device: torch.device) -> Any:
    """A copy of `value`, in containers of the same types, with its tensors on `device`."""
    # Every step comes through here, and a flat list or dict of tensors needs no general walk.
    if type(value) is list and all(type(item) is Tensor for item in value):
        return [_move(device, item) for item in value]
    if type(value) is dict and all(type(item) is Tensor for item in value.values()):
        return {key: _move(device, item) for key, item in value.items()}
    return map_leaves(partial(_move, device), value, split=_split_unless_it_moves_itself)


def _move(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(device, non_blocking=device.type == "cuda")
    return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf


def _split_unless_it_moves_itself(value: Any) -> dict[Any, Any] | None:
    """An object with a `to` method knows best: a PackedSequence keeps a part on the CPU.

    A mutable mapping is copied all the same, because its `to` may change it in place.
    """
    if isinstance(value, Tensor):
        return None
    if not isinstance(value, (dict, MutableMapping)) and callable(getattr(value, "to", None)):
        return None
    return children(value)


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
