"""Calls an optimizer's `step`, with a closure if it takes one."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

_TRIAL_STEPS = 2


def takes_closure(optimizer: Optimizer) -> bool:
    """All of torch's own accept a closure, and only L-BFGS has a use for it."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is None:
        return False
    is_torchs = inspect.unwrap(type(optimizer).step).__module__.startswith("torch.")
    return closure.default is closure.empty or not is_torchs


class _Marks(NamedTuple):
    """What shows whether an optimizer's tensors have changed."""

    weights: list[object]
    gradients: list[object]


class ClosureStepper:
    """Owns what has been learnt of how one optimizer uses its closure.

    Most optimizers that accept one only call it first thing, for a gradient that the loop has
    computed already. So a call that finds the weights and the gradients as they were returns at
    once. SAM moves the weights before its call, and gets a new gradient.

    Others edit the gradients or decay the weights, and then hand the closure on to the `step` of
    a base class or of an inner optimizer. A new gradient there would undo their work.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        closure = inspect.signature(type(optimizer).step).parameters["closure"]
        self._needs_it = closure.default is closure.empty
        """Whether every call gets a new gradient."""
        self._own_step = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
        self._trials_left = _TRIAL_STEPS

    def step(self, loss: float, recompute: Callable[[], float]) -> None:
        # A write through `.data` gets past the version counters, so the first steps look closer.
        with_norms = self._trials_left > 0
        self._trials_left = max(0, self._trials_left - 1)
        before = None if self._needs_it else self._marks(with_norms)
        calls = 0

        def closure() -> Tensor:
            nonlocal loss, before, calls
            calls += 1
            caller = sys._getframe(1)
            if before is None or self._is_stale(before, self._marks(with_norms), caller, calls):
                self._needs_it |= with_norms and calls == 1
                loss, before = recompute(), None
            return torch.tensor(loss, dtype=torch.float64)

        self._optimizer.step(closure=closure)  # type: ignore[arg-type]

    def _is_stale(self, before: _Marks, now: _Marks, caller: FrameType, calls: int) -> bool:
        is_handed_on = caller.f_code.co_name == "step" and caller.f_code is not self._own_step
        if not (is_handed_on and now.gradients):
            return calls > 1 or now != before
        module = caller.f_globals["__name__"]
        ignores_it = module.startswith("torch.optim.") and module != LBFGS.step.__module__
        return now.weights != before.weights and not ignores_it

    def _marks(self, with_norms: bool) -> _Marks:
        weights = [p for group in self._optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in weights if p.grad is not None]
        return _Marks(*([_mark(t, with_norms) for t in each] for each in (weights, gradients)))


def _mark(tensor: Tensor, with_norm: bool) -> object:
    if not with_norm or tensor.is_sparse:
        return id(tensor), tensor._version
    # A sharded tensor's norm is that of all its shards, so every rank comes to one answer.
    return id(tensor), tensor._version, float(_whole(torch.linalg.vector_norm(tensor.detach())))


def _whole(norm: Tensor) -> Tensor:
    whole: Tensor = getattr(norm, "full_tensor", lambda: norm)()
    return whole
