"""Copies, compares and puts back the value of one attribute, whatever it may be."""

from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop._checkpoints.encoding import encode, same
from hookloop._model.search import mark_of

ABSENT = "(absent)"
OTHER = "(another kind of value)"

_MAX_NUMBERS = 1024
_MAX_DEPTH = 3


def plain(value: Any) -> Any:
    """A copy of a value that is small enough and simple enough to save, and otherwise `OTHER`."""
    if _is_scalar(value):
        return value
    return _copy(value) if _size(value, _MAX_DEPTH) <= _MAX_NUMBERS else OTHER


def is_other(value: object) -> bool:
    return isinstance(value, str) and value == OTHER


def equal(first: Any, second: Any) -> bool:
    """Compares two results of `plain`."""
    return first is second or same(encode(first, "an attribute"), encode(second, "an attribute"))


class Observation:
    """Owns a record of a value at one moment, from which it tells whether that has changed."""

    def __init__(self, value: Any) -> None:
        self.plain = plain(value)
        self.value = value
        self._mark: Hashable = mark_of(value) if is_other(self.plain) else None

    def still_holds(self, value: Any) -> bool:
        if is_other(self.plain):
            return value is self.value and mark_of(value) == self._mark
        return equal(self.plain, plain(value))


def put(holder: object, name: str, current: Any, saved: Any) -> None:
    """`current` is filled in place where it can be. With None, the attribute gets a new object."""
    saved = _copy(saved)
    if type(current) is type(saved) and _fill(current, saved):
        return
    if name in getattr(holder, "_buffers", ()):
        setattr(holder, name, saved)
    else:
        object.__setattr__(holder, name, saved)  # The holder's class may be frozen.


def _fill(current: Any, saved: Any) -> bool:
    if type(current) in (list, deque):
        current.clear()
        current.extend(saved)
    elif type(current) in (dict, set):
        current.clear()
        current.update(saved)
    elif type(current) in (Tensor, np.ndarray) and current.shape == saved.shape:
        current[...] = saved
    else:
        return False
    return True


def _copy(value: Any) -> Any:
    """Unlike `deepcopy`, it does not copy the whole of a tensor of which it is given a view."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copy, value))
    if isinstance(value, deque):
        return deque(map(_copy, value), value.maxlen)
    return value.copy() if isinstance(value, set | np.ndarray) else value


def _is_scalar(value: object) -> bool:
    return type(value) in (int, float, bool, str, type(None)) or isinstance(value, np.number)


def _size(value: Any, depth: int) -> float:
    """How many numbers and texts a value holds. It is infinite for one that cannot be saved."""
    if _is_scalar(value):
        return 1
    if type(value) is Tensor:
        is_ordinary = value.layout == torch.strided and not (value.is_meta or value.is_nested)
        return value.numel() if is_ordinary and not value.requires_grad else np.inf
    if type(value) is np.ndarray:
        return value.size if value.dtype.kind in "biufc" else np.inf
    if type(value) not in (list, tuple, set, dict, deque) or not depth:
        return np.inf
    if len(value) > _MAX_NUMBERS or (type(value) is dict and not all(map(_is_scalar, value))):
        return np.inf
    size = 0.0
    for item in value.values() if type(value) is dict else value:
        if (size := size + _size(item, depth - 1)) > _MAX_NUMBERS:
            break
    return size
