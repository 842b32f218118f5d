"""A value that is kept as it was written, because the option that it is meant for comes later."""

import json
import re

import attrs

from hookloop._config import options
from hookloop._config.tree import Node, Text


@attrs.frozen
class RawValue:
    """The type of an option that holds a value for another option, such as one to try in a sweep.

    Nothing is made of it until it is given to `ConfigTemplate.resolve` with a key. That key's type
    then decides what it means, a path in it is relative to its own file, and an error gives its
    own line. `str(value)` spells it as an override would.
    """

    _node: Node

    def __str__(self) -> str:
        return _spelt(self._node, is_nested=False)


def node_of(value: RawValue) -> Node:
    return value._node


def _spelt(node: Node, *, is_nested: bool) -> str:
    if isinstance(node.value, list):
        return f"[{', '.join(_spelt(item, is_nested=True) for item in node.value)}]"
    if isinstance(node.value, dict):
        entries = (f"{name}: {_spelt(item, is_nested=True)}" for name, item in node.value.items())
        return f"{{{', '.join(entries)}}}"
    text: str = node.value.text
    if node.value.quoted or (is_nested and re.search(r"[][{},]", text)):
        return json.dumps(text, ensure_ascii=False)
    return text or "null"


def _escaped(node: Node) -> Node:
    """Its variables have been filled in, and what they held must not be taken for more of them."""
    if isinstance(node.value, list):
        return node.holding([_escaped(item) for item in node.value])
    if isinstance(node.value, dict):
        return node.holding({name: _escaped(item) for name, item in node.value.items()})
    return node.holding(Text(node.value.text.replace("${", "$${"), node.value.quoted))


options.add_reader(RawValue, lambda node, _: RawValue(_escaped(node)))
