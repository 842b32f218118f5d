"""Finds what a task, a plugin or a dataset holds, by following its attributes."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor, nn

_MAX_DEPTH = 4
_MAX_ITEMS = 64
"""A longer list or dict holds data, and is not looked into."""


def attributes_of(holder: object) -> dict[str, Any]:
    """An object's own attributes, also where it keeps them in slots. No property is run."""
    found = dict(getattr(holder, "__dict__", {}))
    if attrs.has(cls := type(holder)):
        names = (field.name for field in attrs.fields(cls))
        found |= {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    return found


def reachable(roots: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Each object that is a few attributes away from a root, once, under its shortest path.

    A module is found, and not looked into. Neither are tensors, classes and core's own objects.
    """
    seen = {id(root) for root in roots.values()}
    queue = deque((path, root, 0) for path, root in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        yield path, value
        is_cores = depth > 0 and type(value).__module__.startswith("hookloop.")
        for key, part in _parts(value).items() if depth < _MAX_DEPTH and not is_cores else ():
            if id(part) not in seen and not isinstance(part, str | int | float | None):
                seen.add(id(part))
                queue.append((f"{path}.{key}", part, depth + 1))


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
