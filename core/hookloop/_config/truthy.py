"""Warns where a word that reads as false reaches an option with no type, and so stays text."""

import logging
import types
import typing
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from hookloop._config.problems import Problem
from hookloop._config.tree import Node, Text

logger = logging.getLogger("hookloop")

# A value is read again when config.yaml is made, and is warned of only the first time.
_warned: weakref.WeakValueDictionary[int, Text] = weakref.WeakValueDictionary()


def warn_of_truthy_text(option: Node, kind: object) -> None:
    """One warning for the option, however many such words it holds."""
    for node in _untyped_scalars(option, kind):
        # `none` in lower case is the name of a choice, as in `reduction: none`.
        if node.word in ("no", "off") or node.value == Text("None"):
            if id(node.value) not in _warned:
                _warned[id(node.value)] = node.value
                text, meant = node.value.text, "null" if node.word == "none" else "false"
                message = (
                    f"the option has no type, so {text} stays text, which Python counts as true. "
                    f"Write {meant}, or '{text}' in quotes if it is text."
                )
                logger.warning("%s", Problem(message, node.place, node.key))
            return


def _untyped_scalars(node: Node, kind: object) -> Iterator[Node]:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if not isinstance(node.value, Text) or not {str, bool} & set(arguments):
            for member in arguments:
                yield from _untyped_scalars(node, member)
    elif isinstance(node.value, Text):
        if origin in (Any, object):
            yield node
    elif isinstance(node.value, dict):
        if origin in (Any, object) or (isinstance(origin, type) and issubclass(origin, Mapping)):
            for child in node.value.values():
                yield from _untyped_scalars(child, arguments[-1] if arguments else Any)
    elif isinstance(node.value, list):
        for child in node.value:
            yield from _untyped_scalars(child, arguments[0] if arguments else Any)
