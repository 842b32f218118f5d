"""Taking nested containers apart, and putting them together again with their types kept."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import attrs

Split = Callable[[Any], dict[Any, Any] | None]
"""A function like `children`, which decides what is a container and what is a leaf."""


def children(value: Any) -> dict[Any, Any] | None:
    """A container's items by key, index or field name, or None if `value` is not a container.

    The containers are mappings, lists, tuples, named tuples, dataclasses and attrs classes.
    """
    if isinstance(value, (list, tuple)):
        if isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            return dict(zip(names, value, strict=True))
        return dict(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return dict(value.items())
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value))]
    elif dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)} or None


def with_children(container: Any, items: dict[Any, Any]) -> Any:
    """A copy of `container` that holds `items`, whose keys are those that `children` gave.

    The copy has the container's type, except that a read-only mapping becomes a dict. An object's
    `__init__` is not called, because its converters and checks have run already.
    """
    if type(container) is dict:
        return items
    if isinstance(container, (list, tuple)):
        return getattr(container, "_make", type(container))(list(items.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return items
    new = copy.copy(container)
    if isinstance(new, MutableMapping):
        for key, item in items.items():  # A Counter's `update` adds, and a ModelOutput's raises.
            new[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(new, name, item)
    return new


def leaves(value: Any, *, split: Split = children) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf in `value` with the keys that lead to it, as in `(("audio", 0), tensor)`.

    A leaf is whatever `split` returns None for. A container that is found inside itself is a leaf
    there, so the walk always ends.
    """
    return _leaves(value, split, (), ())


def _leaves(
    value: Any, split: Split, path: tuple[Any, ...], ancestors: tuple[int, ...]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if (items := split(value)) is None or id(value) in ancestors:
        yield path, value
    else:
        ancestors = (*ancestors, id(value))
        for key, item in items.items():
            yield from _leaves(item, split, (*path, key), ancestors)


def map_leaves(function: Callable[[Any], Any], value: Any, *, split: Split = children) -> Any:
    """A copy of `value` in new containers, with `function(leaf)` in the place of each leaf.

    The leaves are those that `leaves` finds with the same `split`.
    """
    return _map_leaves(function, value, split, ())


def _map_leaves(
    function: Callable[[Any], Any], value: Any, split: Split, ancestors: tuple[int, ...]
) -> Any:
    if (items := split(value)) is None or id(value) in ancestors:
        return function(value)
    ancestors = (*ancestors, id(value))
    mapped = {key: _map_leaves(function, item, split, ancestors) for key, item in items.items()}
    return with_children(value, mapped)
