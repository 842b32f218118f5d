"""The largest of each of a few integers over the ranks. A step may wait for this.

gloo's all_reduce goes twice round a ring, which is slow for few ranks and slower for many.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

FEW_RANKS = 8
"""Up to this many, it is quickest for each rank to send to every other."""

_TAG = 0x686C
"""Keeps these messages apart from any that a plugin sends."""


def maximum_over_ranks(flags: Sequence[int], rank: int, size: int, group: Any) -> list[int]:
    if size <= FEW_RANKS:
        sent = torch.tensor([flags] * size, dtype=torch.int64, device="cpu")
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return list(map(max, *received.tolist()))
    # Each round doubles the number of ranks that this one has heard of. To hear of one twice, as
    # happens where their number is no power of two, does not change a maximum.
    known = torch.tensor(flags, dtype=torch.int64, device="cpu")
    heard = torch.empty_like(known)
    for distance in (1 << n for n in range((size - 1).bit_length())):
        sending: Any = dist.isend(known, (rank + distance) % size, group, _TAG)
        dist.recv(heard, (rank - distance) % size, group, _TAG)
        sending.wait()
        known = known.maximum(heard)
    return known.tolist()
