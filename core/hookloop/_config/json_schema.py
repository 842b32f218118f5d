"""The JSON Schema of a type: the values that `options.read` accepts, as an editor parses them.

hookloop reads a scalar as text and lets the field decide. An editor's parser decides first, so
`10_000`, `yes` and `${STEPS}` reach the schema as strings, and a `prompt: 12` as a number.
"""

import enum
import json
import math
import re
import types
import typing
from collections import abc
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import attrs

from hookloop._config.descriptions import attribute_docs
from hookloop._config.options import option_fields, option_kinds
from hookloop._config.scalars import FLAGS
from hookloop._config.writer import plain_options

Schema = dict[str, Any]

# Patterns must mean the same in JavaScript as in Python, so they have no flags.
VARIABLE = r"\$\{"
_DECIMAL = r"[+-]?\.?[0-9][0-9_.]*([eE][+-]?[0-9]+)?"
_BOUNDS = {">=": "minimum", ">": "exclusiveMinimum", "<=": "maximum", "<": "exclusiveMaximum"}


def any_case(*words: str) -> str:
    """A pattern for exactly one of `words`, in any letter case."""

    def either(match: re.Match[str]) -> str:
        letter = match[0]
        return f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else f"\\{letter}"

    spelt = (re.sub(r"[A-Za-z^$\\.*+?()[\]{}|]", either, word) for word in words)
    return f"^({'|'.join(spelt)})$"


def _scalar(kinds: list[str], pattern: str, expected: str) -> Schema:
    return {
        "type": [*kinds, "string"],
        "pattern": f"{pattern}|{VARIABLE}",
        "patternErrorMessage": f"Expected {expected}.",  # editors show it in place of the pattern
    }


_SCALARS: dict[object, Schema] = {
    int: _scalar(["integer"], f"^({_DECIMAL}|0[xXoO][0-9a-fA-F]+)$", "a whole number"),
    float: _scalar(["number"], rf"^({_DECIMAL}|[+-]?\.?[iI][nN][fF]\w*)$", "a number"),
    bool: _scalar(["boolean", "integer"], any_case(*FLAGS), "true or false")
    | {"minimum": 0, "maximum": 1},
    **{kind: {"type": ["string", "number", "boolean"]} for kind in (str, Path)},
    types.NoneType: {"type": ["null", "string"], "pattern": f"{any_case('none')}|{VARIABLE}"},
}


def choice(offered: abc.Sequence[object], pattern: str) -> Schema:
    """An editor completes to `offered`, and lets `pattern` or a variable pass too."""
    spelt = _scalar([], pattern, f"one of: {', '.join(map(str, offered))}")
    return {"anyOf": [spelt, {"enum": list(offered)}]} if offered else spelt


def type_schema(kind: Any, within: tuple[type, ...] = ()) -> Schema:
    """`within` is the classes that enclose this value: one that contains itself ends there."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if origin in (Any, object) or kind in within:
        return {}
    if origin in _SCALARS:
        return _SCALARS[origin]
    if origin in (typing.Union, types.UnionType):
        members = [type_schema(member, within) for member in args]
        return {"anyOf": [member for member in members if "not" not in member] or members}
    if origin is Literal or isinstance(kind, enum.EnumType):
        values = [getattr(each, "value", each) for each in args or kind]
        names = getattr(kind, "__members__", ())
        offered = [v if isinstance(v, str | int | float | None) else str(v) for v in values]
        return choice(offered, any_case(*map(str, values), *names))
    if attrs.has(origin):
        return {"type": ["object", "null"], **options_schema(origin, within)}
    if inner := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):
        return type_schema(inner, (*within, kind))  # a NewType or a type alias
    if isinstance(origin, type) and issubclass(origin, abc.Mapping):
        entry = type_schema(args[1] if args else Any, within)
        return {"type": ["object", "null"], "additionalProperties": entry}
    if isinstance(origin, type) and origin.__module__ in ("builtins", "collections.abc"):
        return _list_schema(origin, args, within) if hasattr(origin, "__iter__") else {"not": {}}
    return {"not": {}}  # only Python can pass one


def _list_schema(origin: type, args: tuple[Any, ...], within: tuple[type, ...]) -> Schema:
    items = [type_schema(arg, within) for arg in args if arg is not Ellipsis] or [{}]
    many: Schema = {"type": "array", "items": items[0]}
    if origin is tuple and args and args[-1] is not Ellipsis:
        many |= {"items": items, "minItems": len(items), "maxItems": len(items)}
    one = {"type": ["string", "number", "boolean"], "allOf": items}
    return {"anyOf": [many, one]} if len(items) == 1 else many


def options_schema(cls: type, within: tuple[type, ...] = ()) -> Schema:
    """No option is required: a file that this one extends, or an override, may give it."""
    docs, kinds, properties = attribute_docs(cls), option_kinds(cls), {}
    for name, field in option_fields(cls).items():
        schema = type_schema(kinds[name], (*within, cls)) | _default(field)
        if field.converter is None:
            schema |= _bounds(field.validator)
        properties[name] = described(schema, docs.get(field.name))
    return {"properties": properties, "additionalProperties": False}


def described(schema: Schema, text: str | None) -> Schema:
    return {"description": re.sub(r"(?<=\S)\n *(?=\S)", " ", text), **schema} if text else schema


def _default(field: "attrs.Attribute[Any]") -> Schema:
    value = field.default
    if value is None or value is attrs.NOTHING or hasattr(value, "factory"):
        return {}
    found = plain_options({"default": str(value) if isinstance(value, Path) else value})
    try:
        json.dumps(found, allow_nan=False)
    except ValueError:
        return {}
    return found


def _bounds(validator: object) -> Schema:
    """What attrs' `ge`, `gt`, `le` and `lt` say, also inside `optional` and a list."""
    if parts := getattr(validator, "_validators", None):
        return {key: bound for part in parts for key, bound in _bounds(part).items()}
    if inner := getattr(validator, "validator", None):
        return _bounds(inner)
    key = _BOUNDS.get(getattr(validator, "compare_op", ""))
    bound = getattr(validator, "bound", None)
    return {key: bound} if key and isinstance(bound, int | float) and math.isfinite(bound) else {}
