"""Turns a plugin's call to a sharded model, on some ranks only, from a hang into an error."""

import sys
import threading
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hookloop._distributed.meeting import Meeting
from hookloop._distributed.topology import Topology
from hookloop._loop.activity import Activity
from hookloop._plugins.guards import Guards
from hookloop.kit import is_sharded

_CORES_PASSES = ("compute_loss", "backward", "optimizer_step", "evaluate", "predict_batch")
"""The hooks that core keeps in lock step, with padding batches where a rank has no data."""


def collective_modules(model: nn.Module) -> list[nn.Module]:
    """The modules whose forward pass may wait for other ranks, whoever has wrapped them."""
    kinds: tuple[type, ...] = (nn.SyncBatchNorm,)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):  # It is slow to import, if unused.
        kinds += (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return [module for module in model.modules() if isinstance(module, kinds)]


class ShardedCalls:
    """Owns the module hooks that have the ranks meet before a plugin's own call to the model."""

    def __init__(
        self, modules: list[nn.Module], topology: Topology, guards: Guards, activity: Activity
    ) -> None:
        self._topology = topology
        self._guards = guards
        self._activity = activity
        self._thread = threading.get_ident()
        self._entered: nn.Module | None = None
        """The outermost module of the call for which the ranks have met."""
        self._meeting = Meeting(topology, self._may_be_in_collective)
        before, after = _Hook(self._before), _Hook(self._after)
        self._handles = [
            *(module.register_forward_pre_hook(before, prepend=True) for module in modules),
            *(module.register_forward_hook(after, always_call=True) for module in modules),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._meeting.close()

    def _plugins_hook(self) -> str | None:
        """The running hook in which a call to the model is a plugin's own doing."""
        calls = self._guards.calls
        if calls and calls[0].hook == "train_step" and not self._activity.may_update:
            calls = calls[1:]  # It has handed over to core, with run.update.
        return next((call.hook for call in calls if call.hook not in _CORES_PASSES), None)

    def _before(self, module: nn.Module) -> None:
        if self._entered is not None or (hook := self._plugins_hook()) is None:
            return
        if threading.get_ident() != self._thread or not (ranks := self._ranks_of(module)):
            return
        if (absent := self._meeting.find_absent(ranks)) is not None:
            why = "has a SyncBatchNorm" if isinstance(module, nn.SyncBatchNorm) else "is sharded"
            raise RuntimeError(
                f"the model {why}, so every rank must call it together. Rank "
                f"{self._topology.rank} has called it in {hook}, but rank {absent} has gone on. "
                f"{_fix(hook)}"
            )
        self._entered = module

    def _after(self, module: nn.Module) -> None:
        if module is self._entered:
            self._entered = None

    def _ranks_of(self, module: nn.Module) -> list[int]:
        """The ranks that a call to `module` would wait for, as it is now."""
        if not isinstance(module, nn.SyncBatchNorm) and not hasattr(module, "process_group"):
            return _ranks_sharing(next(filter(is_sharded, module.parameters()), None))
        if isinstance(module, nn.SyncBatchNorm) and not module.training:
            return []
        group: Any = module.process_group
        return dist.get_process_group_ranks(group or dist.group.WORLD)

    def _may_be_in_collective(self) -> bool:
        """On a GPU the loop waits wherever it next reads a result, so all its passes count."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread])
        if any(frame.f_globals is vars(dist.distributed_c10d) for frame, _ in frames):
            return True
        return self._plugins_hook() is None and self._activity.phase != "data"


def _ranks_sharing(parameter: Any) -> list[int]:
    """The ranks with the other shards of `parameter`. Its replicas need not take part."""
    if parameter is None:  # The module is whole at the moment.
        return []
    mesh, place = parameter.device_mesh, parameter.device_mesh.get_coordinate()
    pairs = zip(parameter.placements, place, strict=True)
    index = tuple(own if placement.is_replicate() else slice(None) for placement, own in pairs)
    ranks: list[int] = mesh.mesh[index].flatten().tolist()
    return ranks


def _fix(hook: str) -> str:
    if "batch" in hook:
        return (
            "Ranks can have different numbers of batches. Call the model in compute_loss, or in a "
            "wrapper of it, which core runs equally often on all."
        )
    return "Call it on every rank, equally often, and test run.rank only when you use the result."


class _Hook:
    """A module hook that compiled code and copies of the model do without."""

    def __init__(self, action: Any = None) -> None:
        self._action = action

    def __call__(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(module)

    def __reduce__(self) -> tuple[object, ...]:
        return _Hook, ()
