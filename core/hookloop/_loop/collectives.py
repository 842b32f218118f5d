"""The collectives that plugins call through `run`, and the hooks in which they would hang."""

import numbers
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookloop._distributed.topology import Operation, Topology
from hookloop._loop.activity import Activity
from hookloop._plugins.guards import Guards

_BY_BATCH = "ranks can have different numbers of batches. Keep the values, and combine them in "
_UNEQUAL = {
    **dict.fromkeys(
        ["fetch_batch", "on_batch_start", "compute_loss", "backward", "on_batch_end"],
        f"{_BY_BATCH}on_gradients or on_step_end, or use run.log, run.count or run.collect",
    ),
    **dict.fromkeys(
        ["on_eval_batch_start", "on_eval_batch_end"],
        f"{_BY_BATCH}on_eval_end, or use run.log or run.collect",
    ),
    **dict.fromkeys(
        ["on_checkpoint_saved", "on_checkpoint_failed", "on_checkpoint_uploaded"],
        "ranks learn of a save's end at different steps. Use on_step_end",
    ),
    "predict_batch": "ranks can have different numbers of batches. Return the values instead",
    "on_retry": "one rank may run out of memory alone. Use on_step_end",
    "on_media": "one rank may fire it alone. Combine the values before firing it",
}
"""The hooks that ranks fire unequally often, each with the reason and the fix."""

_CLEAN_UPS = ("on_error", "finish_saving", "on_run_end", "store_run")

_OPERATIONS: dict[str, Callable[..., Any]] = {"sum": sum, "min": min, "max": max}


class _FromDevice(NamedTuple):
    """A tensor on its way between ranks, which each will want on its own device."""

    on_host: Tensor


class Collectives:
    """Owns the rule for where a plugin may wait for the other ranks.

    The rule holds on one rank too, so that a mistake shows before the job is scaled up.
    """

    def __init__(
        self, topology: Topology, guards: Guards, activity: Activity, device: torch.device
    ) -> None:
        self._topology = topology
        self._guards = guards
        self._activity = activity
        self._device = device
        self._thread = threading.get_ident()

    def all_reduce(self, value: Any, op: Operation) -> Any:
        self._require_all_ranks("all_reduce")
        if op not in _OPERATIONS:
            raise ValueError(f"run.all_reduce has no op {op!r}. Choose from: sum, min, max.")
        if isinstance(value, Tensor):
            return self._topology.all_reduce(value, op)
        if not isinstance(value, numbers.Real):
            kind = type(value).__name__
            raise TypeError(f"run.all_reduce takes a number or a tensor, not a {kind}.")
        values = self._topology.gather(value)
        # Python's min and max would pass over a NaN that does not come first.
        return next((each for each in values if each != each), None) or _OPERATIONS[op](values)

    def all_gather(self, value: Any) -> list[Any]:
        self._require_all_ranks("all_gather")
        return [self._unpack(each) for each in self._topology.gather(self._pack(value))]

    def broadcast(self, value: Any, source: int) -> Any:
        self._require_all_ranks("broadcast")
        if not 0 <= source < (size := self._topology.size):
            raise ValueError(
                f"run.broadcast: the source must be a rank below {size}, not {source}."
            )
        sent = self._pack(value) if self._topology.rank == source or size == 1 else None
        return self._unpack(self._topology.broadcast(sent, source))

    def _pack(self, value: Any) -> Any:
        if self._topology.size == 1 or not isinstance(value, Tensor):
            return value
        on_host = value.detach().to("cpu", copy=True)  # A view would take its whole storage along.
        return on_host if value.is_cpu else _FromDevice(on_host)

    def _unpack(self, value: Any) -> Any:
        return value.on_host.to(self._device) if isinstance(value, _FromDevice) else value

    def _is_cleaning_up(self) -> bool:
        """The one other thing that follows a failure is a save, which only a single rank makes."""
        calls = self._guards.calls
        return not calls or calls[0].hook in _CLEAN_UPS

    def _unequal_hook(self) -> str | None:
        found = None
        for call in self._guards.calls:
            if call.hook in ("on_gradients", "optimizer_step"):
                found = None  # Every rank makes an update, also from inside a manual compute_loss.
            elif call.hook in _UNEQUAL:
                found = found or call.hook
        return found

    def _require_all_ranks(self, name: str) -> None:
        if threading.get_ident() != self._thread:
            place = "in another thread, where it would cross the loop's own collectives"
        elif self._activity.ending == "failed" and self._is_cleaning_up():
            place = "after a failure, as the other ranks may be gone. Check run.ending first"
        elif hook := self._unequal_hook():
            place = f"in {hook}, because {_UNEQUAL[hook]}"
        else:
            return
        raise RuntimeError(f"run.{name} waits for every rank, so it could hang {place}.")
