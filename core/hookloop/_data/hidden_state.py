"""What the user's data carries from one pass to the next without having a `state_dict` for it."""

import copy
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from hookloop._data.contents import Contents, Part
from hookloop._data.generators import generator_from, is_own_generator
from hookloop._data.shuffled import WatchedArray, WatchedList, assign, holds_rows, value_now
from hookloop._model.search import attributes_of, mark_of

logger = logging.getLogger("hookloop")

_NAMES_AN_ORDER = re.compile("indices|indexes|idx|order|perm")
_NAMES_A_PASS = re.compile("epoch|seed")


class HiddenState:
    """Owns a record of the data as it was at one moment, from which it tells what has changed.

    It follows all generators. In samplers, streams and loaders it also follows whole numbers, such
    as a count of epochs. In those, and in a dataset that has `set_epoch`, it follows the order of
    indices and of lists of samples. It cannot reorder an array of samples, and then it leaves the
    lists beside that array alone too, since inputs and targets would part.
    """

    def __init__(self, contents: Contents, *, across_launches: bool = False) -> None:
        """`across_launches` is for training data, which a later launch may be handed again."""
        self._contents = contents
        self._generators = contents.generators().states()
        parts = list(contents.parts())
        self._unset = {part.path: part for part in parts if part.value is None and part.name}
        parts = [part for part in parts if _steers_order(part) or _follows_epoch(part.owner)]
        self._counters = {part.path: part for part in parts if type(part.value) is int}
        orders = [part for part in parts if _is_order(part)]
        samples = [part for part in parts if _may_be_samples(part)]
        self._lists = {
            part.path: WatchedList(part, across_launches=across_launches)
            for part in (*orders, *samples)
            if type(part.value) is list
        }
        self._arrays = {p.path: (p, copy.deepcopy(p.value)) for p in orders if _is_index_array(p)}
        self._rows = [WatchedArray(part) for part in samples if holds_rows(part.value)]
        self._beside = {id(part.owner): _marks(part.owner) for part in self._counters.values()}
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        """What has not changed is left out, so that another launch may build it differently."""
        shuffled = [each.part for each in self._rows if each.is_shuffled()]
        counters, orders, reordered = {}, {}, set()
        for path, items in self._lists.items():
            is_beside = any(part.owner is items.part.owner for part in shuffled)
            if (_is_order(items.part) or not is_beside) and (order := items.order()) is not None:
                orders[path] = order
                reordered.add((id(items.part.owner), items.part.name))
        for path, (part, array) in self._arrays.items():
            if _are_alike(value := value_now(part), array) and (value != array).any():
                orders[path] = copy.deepcopy(value)
                reordered.add((id(part.owner), part.name))
        for path, part in self._counters.items():
            value = value_now(part)
            if type(value) is int and value != part.value and self._counts(part, reordered):
                counters[path] = value
        return {
            "generators": self._contents.generators().states(),
            "counters": counters,
            "orders": orders,
            "replaced": [
                p for p, items in self._lists.items() if p in orders and items.is_replaced
            ],
            "lost": [part.path for part in shuffled if not self._is_redrawn(part)],
        }

    def _counts(self, part: Part, reordered: set[tuple[int, str]]) -> bool:
        """Whether a number is to be restored. One that says what has been loaded must not be."""
        key, names_a_pass = id(part.owner), bool(_NAMES_A_PASS.search(part.name))
        if not _steers_order(part):
            return names_a_pass and any(owner == key for owner, _ in reordered)
        loaded = _marks(part.owner).items() - self._beside[key].items()
        return names_a_pass or all((key, name) in reordered for name, _ in loaded)

    def _is_redrawn(self, part: Part) -> bool:
        """Whether the owner still has these rows as they were, to draw each order from."""
        others = [each for each in self._rows if each.part.owner is part.owner]
        return any(
            each.shape == value_now(part).shape and not each.is_shuffled() for each in others
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        generators, orders = state["generators"], state["orders"]
        for path in generators.keys() & self._unset.keys():  # The data makes these on first use.
            assign(self._unset[path], generator_from(generators[path]))
        self._contents.generators().restore(generators)
        for path in state["counters"].keys() & self._counters.keys():
            assign(self._counters[path], state["counters"][path])
        for path, items in self._lists.items():
            if path not in orders:
                items.reset()
            elif len(orders[path]) == len(items):
                items.arrange(orders[path].tolist(), replace=path in state.get("replaced", ()))
        for path, (part, array) in self._arrays.items():
            if path in orders and _are_alike(orders[path], array):
                assign(part, copy.deepcopy(orders[path]))
        if state.get("lost") and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the training data shuffles %s further with each epoch, and a resume starts again "
                "from the order as built. Leave the samples as they are and shuffle indices, "
                "which are restored.",
                ", ".join(state["lost"]),
            )

    def undo_pass(self) -> None:
        """Puts back what one pass over the data has moved on, so that the next is the same."""
        changed = self.state_dict()
        self._contents.generators().restore(self._generators)
        for path in changed["generators"].keys() & self._unset.keys():
            assign(self._unset[path], None)
        for path, value in changed["counters"].items():
            # Any other number may be a size that the data works out once and then relies on.
            part = self._counters[path]
            if value == part.value + 1 and _NAMES_A_PASS.search(part.name):
                assign(part, part.value)
        for path in changed["orders"]:
            if path in self._lists:
                self._lists[path].reset()
            else:
                assign(*self._arrays[path])


def _steers_order(part: Part) -> bool:
    """Whether `part` belongs to a sampler, a stream or a loader of the user's own making."""
    if part.in_sampler or isinstance(part.owner, IterableDataset):
        return True
    is_loader = part.path == f"loader.{part.name}"
    return is_loader and type(part.owner) is not DataLoader


def _marks(owner: object) -> dict[str, object]:
    """A mark of each attribute that can hold what the owner has loaded."""
    return {
        name: (id(value), mark_of(value))
        for name, value in attributes_of(owner).items()
        if not isinstance(value, int | float | str | None) and not is_own_generator(value)
    }


def _follows_epoch(owner: object) -> bool:
    return hasattr(type(owner), "set_epoch") and not hasattr(type(owner), "state_dict")


def _is_order(part: Part) -> bool:
    return part.in_sampler or bool(_NAMES_AN_ORDER.search(part.name))


def _may_be_samples(part: Part) -> bool:
    """Data that has a `state_dict` puts its own samples in order."""
    return not (part.owner is None or _is_order(part) or hasattr(type(part.owner), "state_dict"))


def _is_index_array(part: Part) -> bool:
    value = part.value
    if part.owner is None or not isinstance(value, np.ndarray | Tensor) or value.ndim != 1:
        return False
    return "int" in str(value.dtype) and str(getattr(value, "device", "cpu")) == "cpu"


def _are_alike(value: Any, array: Any) -> bool:
    return type(value) is type(array) and value.shape == array.shape
