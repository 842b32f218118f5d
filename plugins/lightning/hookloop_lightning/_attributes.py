"""What a module, its metrics, its data module and its callbacks keep in plain attributes.

Lists of outputs, counters and the states of torchmetrics objects are in no `state_dict`. A resume
in mid-epoch needs them, and a pass that does not count must leave nothing in them.
"""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from hookloop.kit import leaves

logger = logging.getLogger("hookloop")

_CONTAINERS = (list, dict, deque, set)
_MOST_CLONED = 1 << 20
"""A larger tensor is a table or a cache, and not worth a copy that could undo a write to it."""
_MOST_LEAVES = 1000
"""A container that starts with more is taken for data, such as a list of files."""
DATAMODULE = "datamodule"

Key = tuple[str, str]
"""The path of an object, and the name of its attribute."""


class _Record:
    """Owns a value as it was at one moment, from which it tells a change or undoes it."""

    def __init__(self, value: Any, *, clones: bool) -> None:
        self.value = value
        self._marks = _marks(value)
        self._content = _copy(value, clones=clones)

    def holds(self, value: Any) -> bool:
        return value is self.value and _marks(value) == self._marks

    def put_back(self, holder: object, name: str) -> None:
        vars(holder)[name] = _refilled(self.value, self._content)


class Attributes:
    """Owns a record of those attributes from the start of training, and saves what has changed."""

    def __init__(self, holders: Mapping[str, object], besides: Collection[str]) -> None:
        """The attributes that are named in `besides` are torch's or Lightning's own."""
        self._holders = dict(holders)
        self._besides = besides
        own = vars(holders[DATAMODULE]) if DATAMODULE in holders else {}
        self._data = {(DATAMODULE, name) for name, value in own.items() if not _is_small(value)}
        self._holders |= {".".join(key): each for key, each in self._values() if _is_record(each)}
        self._at_start = self._records(clones=False)
        self._restored: set[Key] = set()
        """Those that had their saved value from the start, as in a module that is passed again."""

    def _values(self) -> Iterator[tuple[Key, Any]]:
        for path, holder in self._holders.items():
            for name, value in getattr(holder, "__dict__", {}).items():
                if name not in self._besides and (path, name) not in self._data:
                    yield (path, name), value

    def _records(self, *, clones: bool) -> dict[Key, _Record]:
        return {key: _Record(value, clones=clones) for key, value in self._values()}

    @contextmanager
    def undone(self, *, but_counters: bool = False) -> Iterator[None]:
        """With `but_counters`, only containers and metrics are put back."""
        before = self.snapshot()
        yield
        self.undo(before, but_counters=but_counters)

    def snapshot(self) -> dict[Key, _Record]:
        return self._records(clones=True)

    def undo(self, before: Mapping[Key, _Record], *, but_counters: bool = False) -> None:
        for (path, name), record in before.items():
            holder = self._holders[path]
            collects = isinstance(holder, Metric) or isinstance(record.value, _CONTAINERS)
            is_due = _is_data(record.value) and (collects or not but_counters)
            if is_due and not record.holds(vars(holder).get(name)):
                record.put_back(holder, name)

    def state_dict(self) -> dict[str, Any]:
        saved, lost, rewired = [], [], set()
        for key, value in self._values():
            record = self._at_start.get(key)
            # A later launch may be handed this very module, with more in it by then.
            is_wanted = key in self._restored or _starts_over(self._holders[key[0]], key[1], value)
            if is_wanted or record is None or not record.holds(value):
                is_data = _is_data(value) or isinstance(self._holders[key[0]], Metric)
                if is_data and _can_be_saved(value):
                    saved.append([*key, value])
                elif isinstance(value, _CONTAINERS):
                    lost.append(list(key))
                elif not isinstance(value, Tensor):
                    rewired.add(key[0])
        # A flag may say that such an object has been made, and would keep it from being made again.
        saved = [row for row in saved if not (row[0] in rewired and type(row[2]) is bool)]
        return {"saved": saved, "lost": lost}

    def load_state_dict(self, state: Mapping[str, Any], *, metrics: bool) -> None:
        for path, name, value in state["saved"]:
            holder = self._holders.get(path)
            if holder is not None and (metrics or not isinstance(holder, Metric)):
                vars(holder)[name] = _refilled(vars(holder).get(name), value)
                record = self._at_start.get((path, name))
                if record is not None and record.holds(vars(holder)[name]):
                    self._restored.add((path, name))
        values = dict(self._values())
        if lost := [".".join(key) for key in state["lost"] if not values.get(tuple(key), True)]:
            logger.warning(
                "%s held objects that a checkpoint cannot, and is empty again. If the training or "
                "its metrics depend on it, keep tensors, arrays, numbers and text in it.",
                ", ".join(lost),
            )


def _is_data(value: object) -> bool:
    if isinstance(value, Tensor):  # Weight norm keeps a weight that each pass computes anew.
        return type(value) is Tensor and value.grad_fn is None
    kinds = (*_CONTAINERS, tuple, int, float, str, np.ndarray, np.number)
    return value is None or isinstance(value, kinds)


def _is_record(value: object) -> bool:
    """Whether it is an object with nothing but a few plain values, such as a meter or a config."""
    if callable(value) or _is_data(value) or isinstance(value, Tensor):
        return False
    own = getattr(value, "__dict__", None)
    return type(own) is dict and bool(own) and _is_small(own) and _can_be_saved(own)


def _is_small(value: object) -> bool:
    found = [leaf for _, leaf in itertools.islice(leaves(value, split=_parts), _MOST_LEAVES + 1)]
    sizes = (np.prod(leaf.shape) for leaf in found if isinstance(leaf, Tensor | np.ndarray))
    return len(found) <= _MOST_LEAVES and bool(sum(sizes) <= _MOST_CLONED)


def _starts_over(holder: object, name: str, value: object) -> bool:
    if isinstance(holder, Metric):
        return name in holder.metric_state or name in ("_update_count", "_forward_cache")
    return type(value) is list and not value


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque | set) else None


def _marks(value: Any) -> list[tuple[object, ...]]:
    return [(path, id(leaf), _version(leaf)) for path, leaf in leaves(value, split=_parts)]


def _version(leaf: object) -> object:
    if isinstance(leaf, np.ndarray) and leaf.size <= _MOST_CLONED:
        return hash(leaf.tobytes())
    return leaf._version if isinstance(leaf, Tensor) and not leaf.is_inference() else None


def _can_be_saved(value: Any) -> bool:
    def is_plain(leaf: object) -> bool:
        if isinstance(leaf, np.ndarray):
            return leaf.dtype.kind in "biufc"
        return type(leaf) is Tensor or isinstance(leaf, int | float | str | np.number | None)

    found = leaves(value, split=_parts)
    return all(is_plain(leaf) and all(map(is_plain, path)) for path, leaf in found)


def _copy(value: Any, *, clones: bool) -> Any:
    """It has containers of its own. With `clones`, so has a small tensor that stands alone."""
    if isinstance(value, dict):
        return {key: _copy(item, clones=clones) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [_copy(item, clones=False) for item in value]
    if isinstance(value, Tensor | np.ndarray) and clones and not isinstance(value, nn.Parameter):
        is_small = np.prod(value.shape) <= _MOST_CLONED
        return (value.clone() if isinstance(value, Tensor) else value.copy()) if is_small else value
    return copy.copy(value) if isinstance(value, set) else value


def _refilled(current: Any, content: Any) -> Any:
    """A container is filled in place, because others may refer to it."""
    if isinstance(current, list | deque) and isinstance(content, list | deque):
        items = list(content)
        current.clear()
        current.extend(items)
    elif isinstance(current, dict) and isinstance(content, dict):
        entries = {key: _refilled(current.get(key), item) for key, item in content.items()}
        current.clear()
        current.update(entries)
    else:
        return content
    return current
