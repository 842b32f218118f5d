"""Finds weights that have turned NaN or infinite, as opposed to a mask that is meant to be."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import Run
from hookloop.kit import local_shard
from hookloop_checkpoint._tensors import StoredTensor

_VALUES_AT_A_TIME = 4 << 20

_Finding = tuple[str, str]
"""A tensor's name, and what it holds: "nan", "inf" or "-inf"."""


class FiniteCheck:
    """Owns the record of which tensors hold a NaN or an infinity by design, as a mask does."""

    def __init__(self, run: Run) -> None:
        """A collective. Whatever the model holds at this point is taken to be by design."""
        self._expected = _findings(run)

    def broken_weights(self, run: Run) -> list[str]:
        """The names of the tensors that a resume must not get. A collective."""
        found = _findings(run)
        if run.ending == "failed":
            # A model that has failed in its first step may have been broken from the start.
            expected = {(name, kind) for name, kind in self._expected if run.step or kind != "nan"}
            return sorted({name for name, _ in found - expected})
        # A mask may also be set in mid-run, and an overflow hardly ever leaves nothing but -inf.
        buffers = dict(run.model.named_buffers(remove_duplicate=False))
        self._expected |= {
            (name, kind)
            for name, kind in found
            if kind == "-inf" or (kind == "inf" and name in buffers)
        }
        return sorted({name for name, _ in found - self._expected})


def broken_stored_weights(run: Run, weights: Mapping[str, Any]) -> list[str]:
    """The same for the parameters in a checkpoint whose manifest does not say. A collective."""
    expected = {name for name, _ in _findings(run)}
    names = [name for name, _ in run.model.named_parameters() if name not in expected]
    broken = [
        name
        for name in names[run.rank :: run.world_size]
        if isinstance(stored := weights.get(name), StoredTensor)
        and any(_findings_in({name: piece}) - {(name, "-inf")} for piece in _pieces(stored))
    ]
    return sorted(name for share in run.all_gather(broken) for name in share)


def _pieces(stored: StoredTensor) -> Iterator[Tensor]:
    if not stored.shape:
        yield stored.read()
        return
    rows = max(1, _VALUES_AT_A_TIME // max(1, math.prod(stored.shape[1:])))
    for start in range(0, stored.shape[0], rows):
        yield stored[start : start + rows]


def _findings(run: Run) -> set[_Finding]:
    """Those of all ranks, in the model and in any other parameter that an optimizer has."""
    tensors = dict(run.model.state_dict(keep_vars=True))
    in_model = set(map(id, run.model.parameters()))
    groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
    outside = [each for group in groups for each in group["params"] if id(each) not in in_model]
    tensors |= {f"parameter {number} outside the model": p for number, p in enumerate(outside)}
    shards = {
        name: local_shard(tensor).detach()
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and not is_lazy(tensor) and "_extra_state" not in name
    }
    return set().union(*run.all_gather(_findings_in(shards)))


def _findings_in(tensors: Mapping[str, Tensor]) -> set[_Finding]:
    """One pass over the values, with no mask of their size, and one read for each device and type.

    A NaN hides any infinity beside it.
    """
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if (values := _real_values(tensor)) is not None:
            groups[values.device, values.dtype][name] = values
    found = set()
    for group in groups.values():
        extremes = torch.stack([end for values in group.values() for end in values.aminmax()])
        for name, pair in zip(group, extremes.view(-1, 2).tolist(), strict=True):
            found |= {(name, str(value)) for value in pair if not math.isfinite(value)}
    return found


def _real_values(tensor: Tensor) -> Tensor | None:
    """None for a tensor that is always finite, or that torch cannot reduce, as it cannot float8."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    if not is_plain or not tensor.numel():
        return None
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() and tensor.itemsize > 1 else None
