"""Names the class of a stored value, and finds it again without importing anything."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import MappingProxyType

from torch import Tensor

CONTAINERS = (dict, list, tuple, set, deque)
_ROOTS = (*CONTAINERS, int, float, str, bytes, Mapping, MappingProxyType, Enum, Tensor)
"""A checkpoint can name only these and their subclasses, so it cannot run just any code."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def can_be_found(cls: type) -> bool:
    return any(root in cls.__mro__ for root in _ROOTS)


def find_class(name: str) -> type | None:
    """Of several classes of that name, it gives the one that its module has, or else the newest."""
    named = [cls for root in _ROOTS for cls in _family(root) if name_of(cls) == name]
    module, _, attribute = name.partition(":")
    current = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return current if current in named else next(reversed(named), None)


def _family(cls: type) -> Iterator[type]:
    """In the order of their definition. Unlike a module's names, these include local classes."""
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _family(subclass)
