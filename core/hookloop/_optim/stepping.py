"""Calls an optimizer's `step`, with a closure if it takes one."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

_TRIAL_STEPS = 2


def takes_closure(optimizer: Optimizer) -> bool:
    """All of torch's own accept a closure, and only L-BFGS has a use for it."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is None:
        return False
    is_torchs = inspect.unwrap(type(optimizer).step).__module__.startswith("torch.")
    return closure.default is closure.empty or not is_torchs


class ClosureStepper:
    """Owns what has been learnt of how one optimizer uses its closure.

    Most optimizers that accept one only call it first thing, for a gradient that the loop has
    computed already. So a call that finds the weights and the gradients as they were returns at
    once. SAM moves the weights before its call, and gets a new gradient.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        closure = inspect.signature(type(optimizer).step).parameters["closure"]
        self._always_recomputes = closure.default is closure.empty
        self._trials_left = _TRIAL_STEPS

    def step(self, loss: float, recompute: Callable[[], float]) -> None:
        # A write through `.data` gets past the version counters, so the first steps look closer.
        norms = self._norms() if self._trials_left and not self._always_recomputes else None
        self._trials_left = max(0, self._trials_left - 1)
        marks = None if self._always_recomputes else self._marks()

        def closure() -> Tensor:
            nonlocal marks
            if marks is not None and norms is not None and self._norms() != norms:
                self._always_recomputes = True
            is_current = not self._always_recomputes and marks == self._marks()
            marks = None
            return torch.tensor(loss if is_current else recompute(), dtype=torch.float64)

        self._optimizer.step(closure=closure)  # type: ignore[arg-type]

    def _tensors(self) -> list[Tensor]:
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        return parameters + [p.grad for p in parameters if p.grad is not None]

    def _marks(self) -> list[tuple[int, int]]:
        return [(id(tensor), tensor._version) for tensor in self._tensors()]

    @torch.no_grad()
    def _norms(self) -> list[float]:
        dense = (tensor for tensor in self._tensors() if not tensor.is_sparse)
        # A sharded tensor's norm is that of all its shards, so every rank comes to one answer.
        return [float(_whole(torch.linalg.vector_norm(tensor))) for tensor in dense]


def _whole(norm: Tensor) -> Tensor:
    whole: Tensor = getattr(norm, "full_tensor", lambda: norm)()
    return whole
