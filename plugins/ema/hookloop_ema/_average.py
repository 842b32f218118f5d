"""The averaged copies of a model's tensors. Under FSDP they are sharded as their originals are."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import ConfigError, Run
from hookloop.kit import is_sharded, local_shard, suggest


class WeightAverage:
    """Owns the averaged copy of each trained parameter and running statistic of the model."""

    def __init__(self, run: Run, include: Sequence[str]) -> None:
        self._run = run
        self._include = include
        self._copies: dict[Tensor, Tensor] = {}
        """The averaged copies by their originals, so that tied weights share one."""

    @functools.cached_property
    def _originals(self) -> dict[str, Tensor]:
        entries = self._run.model.state_dict(keep_vars=True)
        chosen = {
            id(entry)
            for name, entry in entries.items()
            if isinstance(entry, Tensor) and any(_matches(name, each) for each in self._include)
        }
        return {name: entry for name, entry in entries.items() if id(entry) in chosen}

    def check_patterns(self) -> None:
        model = self._run.model
        for pattern in self._include:
            if pattern != "*" and not any(_matches(name, pattern) for name in self._originals):
                fix = suggest(pattern, [name for name, _ in model.named_modules() if name])
                raise ConfigError(f"include: '{pattern}' matches nothing in the model. {fix}")

    @functools.cached_property
    def _statistics(self) -> set[Tensor]:
        """The norm layers' running statistics, which must be averaged along with the weights.

        Other buffers are left alone, because one may be a mask of infinities.
        """
        norms = (m for m in self._run.model.modules() if getattr(m, "track_running_stats", False))
        return {b for norm in norms for b in norm.buffers(recurse=False) if b.is_floating_point()}

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Moves each copy towards its original, by this share of the difference."""
        # This is checked at every step, because a plugin may unfreeze a parameter.
        for original in self._originals.values():
            changes = original.requires_grad or original in self._statistics
            if changes and original not in self._copies and not is_lazy(original):
                self._copies[original] = _at_least_fp32(original)
        copies, targets = [], []
        for original, copy in self._copies.items():
            if copy.dtype == original.dtype:
                copies.append(local_shard(copy))
                targets.append(local_shard(original))
            else:  # one at a time, so that there is never a third copy of the model
                local_shard(copy).lerp_(local_shard(original).to(copy.dtype), share)
        if copies:
            torch._foreach_lerp_(copies, targets, share)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        places = [local_shard(original.detach()) for original in self._copies]
        trained = [place.clone() for place in places]
        try:
            for place, copy in zip(places, self._copies.values(), strict=True):
                place.copy_(local_shard(copy))
            yield
        finally:
            for place, values in zip(places, trained, strict=True):
                place.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        """Only rank 0 saves the unsharded copies, or a checkpoint would hold them once per rank."""
        originals = self._originals if self._copies else {}  # The model may not be built yet.
        copies = {n: self._copies[t] for n, t in originals.items() if t in self._copies}
        mine = {n: c for n, c in copies.items() if self._run.rank == 0 or is_sharded(c)}
        return {"names": list(copies), "weights": mine}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._copies = {}
        for name in state["names"]:
            original = self._originals.get(name)  # `include` may have been narrowed since.
            if original is not None and original not in self._copies:
                self._copies[original] = self._restored(original, state["weights"].get(name))

    def _restored(self, original: Any, saved: Tensor | None) -> Tensor:
        copy = _at_least_fp32(original)
        if saved is not None and is_sharded(saved):
            return copy.copy_(saved)
        if (whole := self._run.broadcast(saved)) is None:
            return copy  # One process is replaying the step of a rank that saved no average.
        # The tensor was saved whole, but is sharded in this launch.
        if is_sharded(original):
            from torch.distributed.tensor import distribute_tensor  # slow to import

            whole = distribute_tensor(
                whole.to(copy.device, copy.dtype), original.device_mesh, original.placements
            )
        return copy.copy_(whole)


def _matches(name: str, pattern: str) -> bool:
    """Whether `pattern` names the tensor, or a module that it is in."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _at_least_fp32(original: Tensor) -> Tensor:
    """A copy in 32 bits or more: in 16, a thousandth of a small difference rounds to nothing."""
    return original.detach().to(torch.promote_types(original.dtype, torch.float32), copy=True)
