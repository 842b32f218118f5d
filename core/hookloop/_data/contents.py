"""Looks through the user's data for what it holds: samplers, transforms, generators, counters."""

import contextlib
import functools
import itertools
import logging
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from hookloop._data.generators import Generators, is_own_generator

_MAX_PARTS = 10_000
_MAX_ITEMS = 32
"""A longer collection is taken to hold samples, unless its first item shows otherwise."""
_METHODS = ("__iter__", "__getitem__", "__getitems__", "__call__", "set_epoch")
_PLAIN = (type(None), int, float, str, bytes, np.ndarray, np.generic, Tensor)
_FOREIGN = (type, types.ModuleType, logging.Logger)


class Part(NamedTuple):
    """One thing that the data holds."""

    path: str
    """The way to it, as in `data.batch_sampler.sampler`. It is the same in every launch."""
    value: Any
    owner: Any = None
    """The object of which it is an attribute, if it is one."""
    name: str = ""
    in_sampler: bool = False


class Contents:
    """Owns the roots from which one split's data is searched, and the limits of that search."""

    def __init__(self, roots: Mapping[str, Any], besides: Collection[object] = ()) -> None:
        """The objects in `besides` save their own state, so the search does not enter them."""
        self._roots = roots
        self._besides = {id(each) for each in besides}

    def in_full(self) -> "Contents":
        """The same search, which enters the objects that save their own state too."""
        return Contents(self._roots)

    def generators(self) -> Generators:
        """The generators that the data holds at this moment."""
        found = {part.path: part.value for part in self.parts() if is_own_generator(part.value)}
        return Generators(found)

    def parts(self) -> Iterator[Part]:
        """The nearest come first, and an object that is held twice comes once."""
        queue = deque(Part(name, root) for name, root in self._roots.items())
        seen, room = set(self._besides), _MAX_PARTS
        while queue:
            part = queue.popleft()
            if isinstance(part.value, _PLAIN):
                yield part
            elif id(part.value) not in seen:
                seen.add(id(part.value))
                yield part
                if room > 0:
                    inside = list(_parts_of(part))
                    room -= len(inside)
                    queue.extend(inside)


def _parts_of(part: Part) -> Iterator[Part]:
    value = part.value
    is_sampler = isinstance(value, Sampler) or part.name.endswith("sampler")
    in_sampler = (is_sampler or part.in_sampler) and not isinstance(value, Dataset)
    for key, item in _items(value, in_sampler=in_sampler):
        if not isinstance(item, _PLAIN):
            yield Part(f"{part.path}[{key}]", item, in_sampler=in_sampler)
    if type(value) in (dict, list, tuple) or _is_opaque(value):
        return
    for name, item in _attributes(value).items():
        yield Part(f"{part.path}.{name}", item, value, name, in_sampler)
    for name, item in _used_by_code(value).items():
        yield Part(f"{part.path}.{name}", item)


def _is_opaque(value: Any) -> bool:
    """A model, and the run itself, may be within reach of the data, but are no part of it."""
    if isinstance(value, _FOREIGN) or is_own_generator(value):
        return True
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return True
    return str(type(value).__module__).startswith("hookloop._")


def _items(value: Any, *, in_sampler: bool) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return ()
    items = value.items() if isinstance(value, dict) else enumerate(value)
    if len(value) > _MAX_ITEMS:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        if isinstance(first, list):
            holds_samples = not in_sampler
        else:
            is_part = isinstance(first, Dataset | Sampler) or callable(first)
            holds_samples = not (is_part or is_own_generator(first))
        if holds_samples:
            return ()
    return itertools.islice(items, _MAX_PARTS)


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)  # It has the slots too, and runs no property.
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _used_by_code(value: Any) -> dict[str, Any]:
    """What a function, or an object's methods, can reach other than through its attributes."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, types.FunctionType):
        return _outer_variables(value)
    methods = {name: getattr(type(value), name, None) for name in _METHODS}
    shared = {name: item for name, item in vars(type(value)).items() if is_own_generator(item)}
    return shared | {n: m for n, m in methods.items() if isinstance(m, types.FunctionType)}


def _outer_variables(function: types.FunctionType) -> dict[str, Any]:
    """Of a function's globals only generators count, since the others lead all over the program."""
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in code.co_names if is_own_generator(scope.get(name))}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found
