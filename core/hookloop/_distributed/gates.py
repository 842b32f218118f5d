"""Lets one rank abandon a pass through a sharded model, and takes the other ranks along.

They would otherwise wait for it in FSDP's next collective, which nothing can call off. So before
each of those, the ranks tell each other through the CPU whether all are still in the pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hookloop._distributed.topology import Topology

_COLLECTIVES = "_all_gather_comm", "_reduce_scatter_comm"


class AbandonedError(Exception):
    """Another rank has abandoned the pass."""


class Gates:
    """Owns the check that stands before each of FSDP's collectives."""

    def __init__(self, model: nn.Module, topology: Topology) -> None:
        self._topology = topology
        self._states = [
            module._get_fsdp_state()  # type: ignore[operator]
            for module in model.modules()
            if hasattr(module, "_get_fsdp_state")
        ]

    @property
    def cover_model(self) -> bool:
        return bool(self._states)

    @contextmanager
    def standing(self) -> Iterator[None]:
        """The block ends normally on all ranks or on none. One that leaves it must `abandon`."""
        own = [(g, name, getattr(g, name)) for g in self._groups() for name in _COLLECTIVES]
        for group, name, collective in own:
            kind = _Gated if group.mesh_info.shard_mesh_size > 1 else _GatedAllocation
            setattr(group, name, kind(collective, self._check))
        try:
            yield
        finally:
            for group, name, collective in own:
                setattr(group, name, collective)
        self._check()

    def _check(self) -> None:
        if any(self._topology.maximum([False])):
            raise AbandonedError

    def abandon(self) -> None:
        """Answers the check at which the other ranks are waiting."""
        self._topology.maximum([True])

    def recover(self) -> None:
        """Readies FSDP for a new pass."""
        for state in self._states:
            if state._is_root:
                state._reset_iter_state()
        # That leaves the gradients which a half-done backward pass has put on the whole weights.
        for parameter in (each for group in self._groups() for each in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None

    def _groups(self) -> list[Any]:
        return [group for state in self._states for group in state._fsdp_param_groups]


class _Gated:
    """Stands in for one of FSDP's collectives. FSDP allocates all that it needs before the call."""

    def __init__(self, collective: Any, check: Callable[[], None]) -> None:
        self.allocate = collective.allocate
        self._collective = collective
        self._check = check

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._check()
        return self._collective(*args, **kwargs)


class _GatedAllocation:
    """Stands in where one rank has all shards. FSDP then leaves the collective out, and goes from
    its last allocation to the sum over the replicas."""

    def __init__(self, collective: Any, check: Callable[[], None]) -> None:
        self._collective = collective
        self._check = check

    def allocate(self, *args: object, **kwargs: object) -> object:
        memory = self._collective.allocate(*args, **kwargs)
        self._check()
        return memory
