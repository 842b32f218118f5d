"""Looks for objects of some kind among the attributes of a user's object."""

import inspect
from typing import TypeVar

T = TypeVar("T")


def members_of(owner: object, kind: type[T]) -> dict[str, T]:
    """The attributes that are a `kind`, by name. No property is called."""
    slots = inspect.getmembers_static(type(owner), inspect.ismemberdescriptor)
    held = {name: getattr(owner, name, None) for name, _ in slots} | getattr(owner, "__dict__", {})
    return {name: value for name, value in held.items() if isinstance(value, kind)}
