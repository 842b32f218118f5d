"""A config before it has types: a tree of text in which every value knows its place."""

import enum
import numbers
import os
from collections.abc import Mapping
from typing import Any

import attrs

from hookloop._config.problems import ConfigError, Place, Problem

MAX_DEPTH = 32


@attrs.frozen
class Text:
    """Owns a scalar as it was written. The field that receives it decides what it means."""

    text: str
    quoted: bool = False


@attrs.frozen
class Node:
    """Owns one value of a config, with the place and the dotted key that an error gives for it."""

    value: Any
    """`Text`, a list or dict of nodes, or any other object that was passed from Python."""
    place: Place
    key: str = ""

    @property
    def word(self) -> str | None:
        """The text of an unquoted scalar, in lower case."""
        value = self.value
        return value.text.lower() if isinstance(value, Text) and not value.quoted else None

    @property
    def is_null(self) -> bool:
        return self.word in ("", "~", "null")

    def holding(self, value: object) -> "Node":
        return Node(value, self.place, self.key)

    def child(self, name: str) -> "Node":
        """The entry `name`, or an empty one that borrows this node's place."""
        if isinstance(self.value, dict) and name in self.value:
            found: Node = self.value[name]
            return found
        return Node(Text(""), self.place, f"{self.key}.{name}" if self.key else name)

    def entries(self) -> dict[str, "Node"]:
        if self.is_null:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"expected a mapping (name: value), not {self.describe()}.")
        return dict(self.value)

    def without(self, *names: str) -> "Node":
        return self.holding({k: v for k, v in self.entries().items() if k not in names})

    def describe(self) -> str:
        if self.is_null:
            return "an empty value"
        if isinstance(self.value, Text):
            return repr(shorten(self.value.text))
        kinds: dict[type, str] = {dict: "a mapping", list: "a list"}
        return kinds.get(type(self.value), f"a {type(self.value).__name__}")

    def error(self, message: str) -> ConfigError:
        return ConfigError(Problem(message, self.place, self.key))


def shorten(text: str) -> str:
    """A user's name or value, at a length that a message can quote."""
    return text if len(text) <= 80 else f"{text[:77]}..."


def from_python(value: object, place: Place, depth: int = 0) -> Node:
    """The tree for a config that was given as Python objects."""
    if depth > MAX_DEPTH:
        raise ConfigError(Problem(f"is nested more than {MAX_DEPTH} levels deep.", place))
    if isinstance(value, Mapping):
        value = {str(k): from_python(v, place, depth + 1) for k, v in value.items()}
    elif isinstance(value, list | tuple | set | frozenset):
        value = [from_python(item, place, depth + 1) for item in value]
    elif isinstance(value, enum.Enum):
        return from_python(value.value, place, depth)
    elif isinstance(value, str | os.PathLike):
        value = Text(os.fspath(value).replace("${", "$${"), quoted=True)
    elif isinstance(value, numbers.Real):
        value = Text(str(value))
    elif value is None:
        value = Text("null")
    return Node(value, place)
