"""Weighted sums whose terms stay on the device until somebody asks for the result."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hookloop._metrics.mean import check_weight
from hookloop.kit import widest_float

Totals = dict[str, tuple[float, float]]
"""For each name, the sum of value times weight, and the sum of the weights."""

_MAX_WAITING = 16_384


def keep(value: Tensor | float) -> Tensor | float:
    """A copy that holds no graph and that no later in-place change can reach.

    It stays a tensor only where reading it would mean waiting for a device.
    """
    if isinstance(value, (float, int)) or not isinstance(value, Tensor):  # the first is quicker
        return float(value)
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()


def read_all(kept: Sequence[Tensor | float], vector: Tensor | None = None) -> list[float]:
    """Takes floats and what `keep` returns, and appends the numbers in `vector`.

    It makes one transfer for each device.
    """
    values: list[Any] = list(kept)
    by_device: dict[int, list[int]] = {}
    for index, value in enumerate(values):
        if type(value) is float:
            continue
        if value.is_cpu:
            values[index] = value.item()
        else:  # The device's number is quicker to get than the device.
            by_device.setdefault(value.get_device(), []).append(index)
    for device, indices in by_device.items():
        indices, stacks = _stack_by_type(values, indices)
        if vector is not None and vector.get_device() == device:
            stacks, vector = [*stacks, vector], None
        numbers = _joined(stacks).tolist()
        values += numbers[len(indices) :]
        for index, number in zip(indices, numbers, strict=False):
            values[index] = number
    return values if vector is None else values + vector.tolist()


def _stack_by_type(values: Sequence[Any], indices: list[int]) -> tuple[list[int], list[Tensor]]:
    """Also returns the order. An accelerator stacks mixed types with a kernel for each value."""
    by_type: dict[torch.dtype, list[int]] = {}
    for index in indices:
        by_type.setdefault(values[index].dtype, []).append(index)
    stacks = [torch.stack([values[index] for index in group]) for group in by_type.values()]
    return list(itertools.chain(*by_type.values())), stacks


def _joined(stacks: list[Tensor]) -> Tensor:
    if len(stacks) == 1 and stacks[0].is_floating_point():
        return stacks[0]
    wide = widest_float(stacks[0].device)
    return torch.cat([stack.to(wide) for stack in stacks])


class Read(Protocol):
    """A function that does what `read_all` does."""

    def __call__(
        self, kept: Sequence[Tensor | float], vector: Tensor | None = None
    ) -> list[float]: ...


def combine(parts: Iterable[Mapping[str, Sequence[float]]]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (total, weight) in part.items():
            before = totals.get(name, (0.0, 0.0))
            totals[name] = (before[0] + total, before[1] + weight)
    return totals


def means(totals: Totals) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in totals.items()}


class Sums:
    """Owns a weighted sum for each name.

    Terms are added in order and in double precision, so the moment of reading changes no bit.
    """

    def __init__(self) -> None:
        self._totals: Totals = {}
        self._waiting: list[tuple[str, Tensor | float, Tensor | float]] = []
        self._committed = 0

    def add(self, name: str, value: Tensor | float, weight: Tensor | float = 1.0) -> None:
        if type(value) is not float:
            value = keep(value)
        self._waiting.append((name, value, weight if type(weight) is float else keep(weight)))

    def commit(self) -> None:
        """Makes the terms that have been added final, so that `roll_back` keeps them."""
        self._committed = len(self._waiting)
        if self._committed > _MAX_WAITING:
            self.totals()

    def roll_back(self) -> None:
        del self._waiting[self._committed :]

    def undo_point(self) -> Callable[[], None]:
        """Returns what drops the terms that are added from now on, until the next commit."""
        kept = len(self._waiting) - self._committed

        def undo() -> None:
            del self._waiting[self._committed + kept :]

        return undo

    def read_with(self, kept: Sequence[Tensor | float], vector: Tensor | None) -> list[float]:
        """Returns what `read_all` does, and reads the waiting terms in the same transfer."""
        own = [part for _, value, weight in self._waiting for part in (value, weight)]
        flat, names = read_all([*own, *kept], vector), [name for name, _, _ in self._waiting]
        self._waiting = list(zip(names, flat[::2], flat[1::2], strict=False))
        return flat[len(own) :]

    def totals(self) -> Totals:
        self.read_with([], None)
        terms: list[Any] = self._waiting
        self._totals = _fold(self._totals, terms[: self._committed])
        self._waiting, self._committed = list(terms[self._committed :]), 0
        return _fold(self._totals, terms[len(terms) - len(self._waiting) :])

    def reset(self, totals: Totals | None = None) -> None:
        self._totals, self._waiting, self._committed = totals or {}, [], 0


def _fold(totals: Totals, terms: list[tuple[str, float, float]]) -> Totals:
    totals = dict(totals)
    for name, value, weight in terms:
        if weight != 0:
            check_weight(name, weight)
            total, weights = totals.get(name, (0.0, 0.0))
            totals[name] = total + value * weight, weights + weight
    return totals
