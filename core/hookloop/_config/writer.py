"""Writes options back as YAML that reads as the same options."""

import enum
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import attrs
import yaml

from hookloop._config.options import option_fields, option_kinds, read
from hookloop._config.tree import Node

_NO_WRAPPING = 1 << 30
"""A line width at which a long path stays on one line, where it can be found and copied."""


class _UnwritableError(Exception):
    """Says that a value is one that only Python can express."""


def plain_options(options: object, given: Node | None = None) -> dict[str, Any]:
    """An attrs instance or a mapping as JSON values, less what only Python can express.

    What is `given` is read afresh: a converter or `__attrs_post_init__` may have changed it in the
    instance, and would change it again in the next launch.
    """
    nodes = given.value if given is not None and isinstance(given.value, dict) else {}
    if isinstance(options, Mapping):
        values = dict(options)
    else:
        values, kinds = {}, option_kinds(type(options)) if nodes else {}
        for name, field in option_fields(type(options)).items():
            if name in nodes:
                values[name] = read(nodes[name], kinds[name])
            elif field.converter is None:
                values[name] = getattr(options, field.name)
    found = {}
    for name, value in values.items():
        with suppress(_UnwritableError):
            found[name] = _plain(value, nodes.get(name))
    return found


def _plain(value: object, given: Node | None = None) -> object:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)  # YAML cannot write a subclass, such as NumPy's float64
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, Mapping):
        keys = [str(_plain(key)) for key in value]
        return dict(zip(keys, _plain_items(value.values(), given), strict=True))
    if isinstance(value, list | tuple):
        return _plain_items(value, given)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if attrs.has(type(value)):
        return plain_options(value, given)
    raise _UnwritableError


def _plain_items(items: Collection[object], given: Node | None) -> list[object]:
    nodes: Iterable[Node | None] = [given]  # a single value stands for a list of one
    if given is not None and isinstance(given.value, dict | list):
        nodes = given.value.values() if isinstance(given.value, dict) else given.value
    return [_plain(*pair) for pair in zip(items, chain(nodes, repeat(None)), strict=False)]


class _Dumper(yaml.SafeDumper):
    """Owns the style of config.yaml: no aliases, and quotes on text that looks like a value."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e-4` bare, which an untyped field then reads as a number.
        is_word = re.fullmatch(r"(?!(null|true|false|inf|infinity)$)[a-z/][\w/:. -]*", text, re.I)
        style = None if is_word and text != "None" else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(resolved: Mapping[str, Any]) -> str:
    return yaml.dump(
        _escape(resolved), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NO_WRAPPING
    )


def _escape(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value
