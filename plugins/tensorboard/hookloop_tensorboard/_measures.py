"""Norms and histograms of many tensors, worked out on the device and read from it once.

`sharded_in` is the run whose ranks hold the tensors' shards, or None if this rank has them whole.
With a run every rank must call, and each counts the rows that it holds.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from hookloop import Run
from hookloop.kit import is_replica, is_sharded, local_shard, widest_float

BUCKETS = 64
CHUNK = 1 << 22
"""Values looked at together. It bounds the memory that a histogram of a huge tensor takes."""


@attrs.frozen
class Histogram:
    """Of a tensor's finite values, in buckets of one width from `low` to `high`."""

    low: float
    high: float
    total: float
    squares: float
    counts: list[float]
    nonfinite: float


@torch.no_grad()
def norms(
    groups: Sequence[Sequence[Tensor]], device: torch.device, *, sharded_in: Run | None
) -> list[float | None]:
    """The 2-norm of each group of tensors, or None for a group that is empty."""
    # The first row sums squares. The second counts tensors, because a group may be empty on this
    # rank and not on another.
    sums = torch.zeros(2, len(groups), device=device, dtype=widest_float(device))
    sums[1] = torch.tensor([len(group) for group in groups])
    for square, group in zip(sums[0], groups, strict=True):
        for tensor in group:
            values = _own_values(tensor, sharded_in)
            kind = torch.promote_types(values.dtype, torch.float32)  # fp16 would overflow
            square += torch.linalg.vector_norm(values, dtype=kind).to(sums).square()
    if sharded_in is not None:
        sums = sharded_in.all_reduce(sums)
    squares, sizes = sums.tolist()
    return [math.sqrt(s) if size else None for s, size in zip(squares, sizes, strict=True)]


@torch.no_grad()
def histograms(
    tensors: Sequence[Tensor], device: torch.device, *, sharded_in: Run | None
) -> list[Histogram]:
    wide = widest_float(device)

    def chunks(tensor: Tensor) -> Iterator[Tensor]:
        if (values := _own_values(tensor, sharded_in)).numel():
            yield from (chunk.to(device, wide) for chunk in values.flatten().split(CHUNK))

    # The low end is negated, so that one maximum over the ranks finds both.
    ends = torch.full((len(tensors), 2), -math.inf, device=device, dtype=wide)
    for end, tensor in zip(ends, tensors, strict=True):
        for chunk in chunks(tensor):
            low = chunk.nan_to_num(math.inf, math.inf, math.inf).min()
            high = chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max()
            end.copy_(end.maximum(torch.stack([-low, high])))
    if sharded_in is not None:
        ends = sharded_in.all_reduce(ends, "max")
    ends[:, 0].neg_()

    # A row is the sum, the sum of squares, the buckets, and one more for what is not finite.
    sums = torch.zeros(len(tensors), BUCKETS + 3, device=device, dtype=wide)
    for row, (low, high), tensor in zip(sums, ends, tensors, strict=True):
        for chunk in chunks(tensor):
            place = ((chunk - low) / (high - low) * BUCKETS).nan_to_num_(0).clamp_(0, BUCKETS - 1)
            bucket = place.long().masked_fill_(~chunk.isfinite(), BUCKETS)
            # bincount and histc would each read from the device.
            row[2:].scatter_add_(0, bucket, row.new_ones(1).expand(len(bucket)))
            finite = chunk.nan_to_num(0, 0, 0)
            row[:2] += torch.stack([finite.sum(), finite.square().sum()])
    if sharded_in is not None:
        sums = sharded_in.all_reduce(sums)
    return [
        Histogram(low, high, total, squares, counts, nonfinite)
        for low, high, total, squares, *counts, nonfinite in torch.cat([ends, sums], 1).tolist()
    ]


def _own_values(tensor: Any, sharded_in: Run | None) -> Tensor:
    """The real values that this rank counts. Only the first rank counts a replicated tensor."""
    values = local_shard(tensor).detach()
    is_copy = sharded_in is not None and sharded_in.rank > 0
    if is_sharded(tensor):
        is_copy = is_replica(tensor)
    if values.is_sparse:
        values = values.coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.new_empty(0) if is_copy else values
