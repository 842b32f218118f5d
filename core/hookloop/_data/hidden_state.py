"""What the user's data carries from one pass to the next without having a `state_dict` for it."""

import copy
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from hookloop._data.contents import Contents, Part
from hookloop._data.generators import generator_from

_NAMES_AN_ORDER = re.compile("indices|indexes|idx|order|perm")
_NAMES_A_PASS = re.compile("epoch|seed")


class HiddenState:
    """Owns a record of the data as it was at one moment, from which it tells what has changed.

    It follows all generators. In samplers, streams and loaders it also follows whole numbers, such
    as a count of epochs, and orders of indices that each epoch shuffles further. It never reorders
    samples, since inputs and targets might then part.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._generators = contents.generators().states()
        parts = list(contents.parts())
        self._unset = {part.path: part for part in parts if part.value is None and part.name}
        parts = [part for part in parts if _steers_order(part)]
        self._counters = {part.path: part for part in parts if type(part.value) is int}
        orders = [part for part in parts if part.in_sampler or _NAMES_AN_ORDER.search(part.name)]
        self._lists = {p.path: (p.value, list(p.value)) for p in orders if type(p.value) is list}
        self._arrays = {p.path: (p, copy.deepcopy(p.value)) for p in orders if _is_index_array(p)}

    def state_dict(self) -> dict[str, Any]:
        """What has not changed is left out, so that another launch may build it differently."""
        counters, orders = {}, {}
        for path, part in self._counters.items():
            if type(value := _now(part)) is int and value != part.value:
                counters[path] = value
        for path, (items, first) in self._lists.items():
            if (order := _permutation(first, items)) is not None:
                orders[path] = order
        for path, (part, array) in self._arrays.items():
            if _are_alike(value := _now(part), array) and (value != array).any():
                orders[path] = copy.deepcopy(value)
        generators = self._contents.generators().states()
        return {"generators": generators, "counters": counters, "orders": orders}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        generators = state["generators"]
        for path in generators.keys() & self._unset.keys():  # The data makes these on first use.
            _assign(self._unset[path], generator_from(generators[path]))
        self._contents.generators().restore(generators)
        for path in state["counters"].keys() & self._counters.keys():
            _assign(self._counters[path], state["counters"][path])
        for path, order in state["orders"].items():
            if path in self._lists and len(order) == len(self._lists[path][1]):
                items, first = self._lists[path]
                items[:] = [first[place] for place in order.tolist()]
            elif path in self._arrays and _are_alike(order, self._arrays[path][1]):
                _assign(self._arrays[path][0], copy.deepcopy(order))

    def undo_pass(self) -> None:
        """Puts back what one pass over the data has moved on, so that the next is the same."""
        changed = self.state_dict()
        self._contents.generators().restore(self._generators)
        for path in changed["generators"].keys() & self._unset.keys():
            _assign(self._unset[path], None)
        for path, value in changed["counters"].items():
            # Any other number may be a size that the data works out once and then relies on.
            part = self._counters[path]
            if value == part.value + 1 and _NAMES_A_PASS.search(part.name):
                _assign(part, part.value)
        for path in changed["orders"]:
            if path in self._lists:
                items, first = self._lists[path]
                items[:] = first
            else:
                _assign(*self._arrays[path])


def _steers_order(part: Part) -> bool:
    """Whether `part` belongs to a sampler, a stream or a loader of the user's own making."""
    if part.in_sampler or isinstance(part.owner, IterableDataset):
        return True
    is_loader = part.path == f"loader.{part.name}"
    return is_loader and type(part.owner) is not DataLoader


def _is_index_array(part: Part) -> bool:
    value = part.value
    if part.owner is None or not isinstance(value, np.ndarray | Tensor) or value.ndim != 1:
        return False
    return "int" in str(value.dtype) and str(getattr(value, "device", "cpu")) == "cpu"


def _are_alike(value: Any, array: Any) -> bool:
    return type(value) is type(array) and value.shape == array.shape


def _permutation(first: list[Any], items: list[Any]) -> np.ndarray | None:
    """The place in `first` of each of `items`. None unless they are the same in another order."""
    if len(first) != len(items) or all(map(operator.is_, first, items)):
        return None
    places = {id(item): place for place, item in enumerate(first)}
    order = np.array([places.get(id(item), -1) for item in items], np.int64)
    return order if order.min() >= 0 else None


def _now(part: Part) -> Any:
    return getattr(part.owner, part.name, None)


def _assign(part: Part, value: Any) -> None:
    object.__setattr__(part.owner, part.name, value)  # The owner's class may be frozen.
