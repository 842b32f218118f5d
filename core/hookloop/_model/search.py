"""Finds what a task, a plugin or a dataset holds, by following its attributes."""

import inspect
import itertools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
from torch import Tensor, nn

_MAX_DEPTH = 4
_MAX_ITEMS = 64
"""A longer list or dict holds data, and is not looked into."""
_SAMPLED = 64


def attributes_of(holder: object) -> dict[str, Any]:
    """An object's own attributes, also where it keeps them in slots. No property is run."""
    found = dict(getattr(holder, "__dict__", {}))
    if attrs.has(cls := type(holder)):
        names = (field.name for field in attrs.fields(cls))
        found |= {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    return found


def reachable(roots: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Each object that is a few attributes away from a root, once, under its shortest path.

    A module is found, and not looked into. Neither are tensors, classes and machinery.
    """
    seen = {id(root) for root in roots.values()}
    queue = deque((path, root, 0) for path, root in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        yield path, value
        is_open = depth < _MAX_DEPTH and not (depth > 0 and is_machinery(value))
        for key, part in _parts(value).items() if is_open else ():
            if id(part) not in seen and not isinstance(part, str | int | float | None):
                seen.add(id(part))
                queue.append((f"{path}.{key}", part, depth + 1))


def is_machinery(value: object) -> bool:
    """Whether `value` is core's own, or a logger, a queue, a writer or the like."""
    if isinstance(value, list | tuple | dict | Namespace | SimpleNamespace | nn.Module):
        return False
    package = str(type(value).__module__).partition(".")[0]
    if package == "hookloop" or (package in sys.stdlib_module_names and not callable(value)):
        return True
    return hasattr(type(value), "write") or hasattr(type(value), "flush")


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Tensor | nn.Module | type) or inspect.ismodule(value):
        return {}
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_ITEMS:
            return {}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: item for key, item in items if isinstance(key, str | int)}
    if inspect.isfunction(value):  # A loss function may have a parameter in its closure.
        try:
            return inspect.getclosurevars(value).nonlocals
        except ValueError:  # One of its variables has no value yet.
            return {}
    of_class = vars(type(value)).items()
    return {k: v for k, v in of_class if isinstance(v, Tensor | nn.Module)} | attributes_of(value)


def parameter_paths(roots: Mapping[str, object]) -> dict[Tensor, str]:
    """The tensors that the roots hold, alone or as a module's parameters, with a path to each."""
    paths: dict[Tensor, str] = {}
    for path, value in reachable(roots):
        if isinstance(value, Tensor):
            paths.setdefault(value, path)
        elif isinstance(value, nn.Module):
            for name, parameter in value.named_parameters(path):
                paths.setdefault(parameter, name)
    return paths


def mark_of(value: Any) -> Hashable:
    """Changes when a tensor, an array or a container is changed in place, at a cost that is fixed.

    Only some items are looked at, which shows a shuffle or a refill and may miss a single write.
    """
    if isinstance(value, Tensor):
        return None if value.is_inference() else value._version
    if isinstance(value, np.memmap):  # Looking would read from the disk.
        return None
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // _SAMPLED + 1].tobytes()
    if type(value) is list:
        return len(value), *map(id, value[:: len(value) // _SAMPLED + 1])
    if isinstance(value, dict | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return len(value), *map(id, itertools.islice(items, _SAMPLED))
    return None
