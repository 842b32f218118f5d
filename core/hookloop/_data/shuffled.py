"""Lists and arrays that the user's data shuffles further with each epoch."""

import contextlib
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hookloop._data.contents import Part
from hookloop._model.search import mark_of

_AS_FIRST_SEEN: dict[int, dict[str, list[Any]]] = {}
"""By the id of a living owner, its lists as the first launch in this process found them."""


class WatchedList:
    """Owns a copy of one list as it was built, against which it states the list's order."""

    def __init__(self, part: Part, *, across_launches: bool) -> None:
        """With `across_launches`, an object that was trained on before counts from back then."""
        self.part = part
        self._first = _as_first_seen(part) if across_launches else list(part.value)

    def __len__(self) -> int:
        return len(self._first)

    def order(self) -> np.ndarray | None:
        """Each item's place as built. None unless the list has the same items in another order."""
        items = value_now(self.part)
        if type(items) is list and _are_identical(self._first, items):
            return None
        order = _permutation(self._first, items) if type(items) is list else None
        if order is None and self.part.owner is not None and self.is_replaced:
            # The data has loaded other samples, and the first ones must not be kept in memory.
            _AS_FIRST_SEEN.get(id(self.part.owner), {}).pop(self.part.name, None)
            self.part, self._first = self.part._replace(value=None), []
        return order

    @property
    def is_replaced(self) -> bool:
        return value_now(self.part) is not self.part.value

    def arrange(self, order: Sequence[int], *, replace: bool) -> None:
        """Data that makes a new list for each order may still need the old one as it is."""
        items = [self._first[place] for place in order]
        if replace:
            assign(self.part, items)
        else:
            value_now(self.part)[:] = items

    def reset(self) -> None:
        if self.order() is not None:
            self.arrange(range(len(self)), replace=self.is_replaced)


class WatchedArray:
    """Owns a mark of one array of samples, which is too large to copy."""

    def __init__(self, part: Part) -> None:
        self.part, self.shape = part._replace(value=None), part.value.shape
        self._first = weakref.ref(part.value)
        self._mark, self._total = mark_of(part.value), _total(part.value)

    def is_shuffled(self) -> bool:
        """Whether it seems to have the same rows in another order."""
        now = value_now(self.part)
        if now is self._first() and mark_of(now) == self._mark:
            return False
        is_alike = holds_rows(now) and now.shape == self.shape
        return is_alike and math.isclose(_total(now), self._total, abs_tol=1e-9)


def holds_rows(value: Any) -> bool:
    """Whether `value` is an array or a tensor of real numbers that lies in the host's memory."""
    if type(value) is Tensor:
        is_ordinary = value.is_cpu and not (
            value.is_sparse or value.is_nested or value.is_complex()
        )
        return is_ordinary and value.ndim > 0 and value.numel() > 1
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size > 1


def _total(rows: Any) -> float:
    """The sum of each row's first number, which no shuffle changes."""
    firsts = rows[(slice(None), *[0] * (rows.ndim - 1))]
    if isinstance(firsts, Tensor):
        return firsts.detach().double().sum().item()
    return float(firsts.sum(dtype=np.float64))


def _as_first_seen(part: Part) -> list[Any]:
    items, key = list(part.value), id(part.owner)
    if key not in _AS_FIRST_SEEN:
        with contextlib.suppress(TypeError):  # Not every object can be referred to weakly.
            weakref.finalize(part.owner, _AS_FIRST_SEEN.pop, key)
            _AS_FIRST_SEEN[key] = {}
    known = _AS_FIRST_SEEN.get(key, {})
    if _permutation(known.get(part.name, []), items) is None:
        known[part.name] = items
    return known[part.name]


def _are_identical(first: list[Any], items: list[Any]) -> bool:
    return len(first) == len(items) and all(map(operator.is_, first, items))


def _permutation(first: list[Any], items: list[Any]) -> np.ndarray | None:
    if len(first) != len(items) or _are_identical(first, items):
        return None
    places = {id(item): place for place, item in enumerate(first)}
    order = np.array([places.get(id(item), -1) for item in items], np.int64)
    return order if order.min() >= 0 else None


def value_now(part: Part) -> Any:
    return part.value if part.owner is None else getattr(part.owner, part.name, None)


def assign(part: Part, value: Any) -> None:
    object.__setattr__(part.owner, part.name, value)  # The owner's class may be frozen.
