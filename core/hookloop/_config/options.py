"""Turns a tree into attrs instances, by the types of their fields, finding every mistake."""

import enum
import inspect
import sys
import traceback
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs

from hookloop._config import scalars
from hookloop._config.problems import ConfigError, Problems, suggest
from hookloop._config.schema import SECTION_OF
from hookloop._config.tree import Node, Text, shorten
from hookloop._config.truthy import warn_of_truthy_text

T = TypeVar("T")

_SCALARS: dict[type, Callable[[Node], object]] = {
    str: scalars.read_text,
    int: scalars.read_int,
    float: scalars.read_float,
    bool: scalars.read_bool,
    Path: scalars.read_path,
}
_COLLECTIONS: dict[object, type] = {
    **{kind: kind for kind in (list, tuple, set, frozenset)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    abc.Set: frozenset,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_BAD_ANNOTATION = (NameError, AttributeError, TypeError, SyntaxError)


def read(node: Node, kind: type[T]) -> T:
    return _converter.structure(node, kind)


def add_reader(kind: type[T], reader: Callable[[Node, Any], T]) -> None:
    """Lets options have a type whose reading needs more than this package knows."""
    _converter.register_structure_hook(kind, reader)


def read_arguments(
    node: Node,
    function: Callable[..., object],
    *,
    skip: int,
    besides: Collection[str] = (),
    inherited: Collection[str] = (),
) -> dict[str, Any]:
    """Keyword arguments for `function`, checked against its signature less the first `skip`.

    The entries named in `besides` are the caller's to read. Those in `inherited` may be missing.
    """
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    kinds: dict[str, object] = {}
    required = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            kinds = dict.fromkeys(node.entries(), Any) | kinds
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            try:
                kinds[parameter.name] = _resolve(parameter.annotation, function)
            except _BAD_ANNOTATION:
                kinds[parameter.name] = Any
            if kinds[parameter.name] is Any and isinstance(parameter.default, bool | float):
                kinds[parameter.name] = type(parameter.default)
            if parameter.default is parameter.empty and parameter.name not in inherited:
                required.append(parameter.name)
    problems = Problems()
    values = _read_entries(
        node.without(*besides), kinds | dict.fromkeys(besides), required, problems
    )
    problems.raise_any()
    expect_text = {parameter.name for parameter in parameters if isinstance(parameter.default, str)}
    for name in values:
        if name not in expect_text:
            warn_of_truthy_text(node.child(name), kinds[name])
    return values


def option_fields(cls: type) -> dict[str, "attrs.Attribute[Any]"]:
    """The options of a class, by the name that the YAML uses."""
    fields = attrs.fields(cls) if attrs.has(cls) else ()
    return {field.alias: field for field in fields if field.init}


def option_kinds(cls: type) -> dict[str, Any]:
    """The type that each option of a class is read as."""
    kinds = {}
    for name, field in option_fields(cls).items():
        annotation, owner = field.type, cls
        if inspect.isfunction(convert := field.converter):
            taken = next(iter(inspect.signature(convert).parameters.values()))
            if taken.annotation is not taken.empty:
                annotation, owner = taken.annotation, convert
        kind: Any = _resolve(annotation, owner)
        # `every: int = None` is common, and its config.yaml must read back.
        kinds[name] = kind | None if field.default is None and kind is not Any else kind
    return kinds


def _resolve(annotation: object, owner: object) -> object:
    if annotation is None or annotation is inspect.Parameter.empty:
        return Any
    # One at a time: a field that is no option may name a type that only the checker imports.
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    scope: dict[str, object] = {}
    for cls in reversed(getattr(owner, "__mro__", [owner])):
        scope |= getattr(sys.modules.get(cls.__module__), "__dict__", {})
        scope |= {name: inner for name, inner in vars(cls).items() if isinstance(inner, type)}
    return typing.get_type_hints(holder, scope)["value"]


def _read_entries(
    node: Node, kinds: abc.Mapping[str, Any], required: Collection[str], problems: Problems
) -> dict[str, Any]:
    entries, values = node.entries(), {}
    for name, entry in entries.items():
        with problems.gather():
            if name not in kinds:
                raise unknown_option(node, name, kinds)
            values[name] = read(entry, kinds[name])
    for name in required:
        if name not in entries:
            problems.add(node.error(f"the option '{name}' is required. Add it."))
    return values


def unknown_option(parent: Node, name: str, known: Iterable[str]) -> ConfigError:
    known = list(known)
    if ":" in name:
        hint = "Put a space after the colon."
    elif "." in name and name.partition(".")[0] in known:
        hint = "In a file, nest the keys. Dots are for the command line."
    else:
        hint = suggest(name, known) if known else "It takes no options."
    if "." not in parent.key and SECTION_OF.get(name, parent.key) != parent.key:
        hint += f" Or did you mean '{SECTION_OF[name]}.{name}'?"
    at_entry = attrs.evolve(parent.child(name), key=parent.key)
    return at_entry.error(f"unknown option {shorten(name)!r}. {hint}")


def _read_instance(node: Node, cls: type) -> object:
    if isinstance(node.value, cls):
        return node.value
    fields = option_fields(cls)
    try:
        kinds = option_kinds(cls)
    except _BAD_ANNOTATION as error:
        hint = "Import it at the top of its module, outside TYPE_CHECKING."
        raise node.error(
            f"an option of {cls.__name__} has an unknown type: {error}. {hint}"
        ) from None
    required = [name for name, field in fields.items() if field.default is attrs.NOTHING]
    problems = Problems()
    values = _read_entries(node, kinds, required, problems)
    for name in values:
        if fields[name].converter is None and not isinstance(fields[name].default, str):
            warn_of_truthy_text(node.child(name), kinds[name])
    try:
        problems.raise_any()
        return cls(**values)
    except Exception as error:
        # The constructor stops at its first validator, and cannot know the line.
        _validate_each(node, fields, values, problems)
        if not problems:
            problems.add(node.error(describe_error(error)))
        problems.raise_any()
        raise


def _validate_each(
    node: Node, fields: dict[str, "attrs.Attribute[Any]"], values: dict[str, Any], out: Problems
) -> None:
    # An option that could not be read is left out, or its default would be blamed in its place.
    known = {name: field.default for name, field in fields.items() if name not in node.entries()}
    stand_in = types.SimpleNamespace(**{fields[k].name: v for k, v in (known | values).items()})
    for name, value in values.items():
        field = fields[name]
        convert: Any = field.converter  # attrs types it as a Converter, but any callable will do
        context = (stand_in, field) if isinstance(convert, attrs.Converter) else ()
        try:
            if convert is not None:
                value = convert(value, *context)
            if field.validator is not None:
                field.validator(stand_in, field, value)
        except (ValueError, ConfigError) as error:
            out.add(node.child(name).error(describe_error(error)))
        except Exception:
            continue  # it needs the real instance, so the constructor will report its error


def describe_error(error: Exception) -> str:
    """One line for an exception from a user's class."""
    if isinstance(error, ValueError | ConfigError) and error.args:
        return str(error if isinstance(error, ConfigError) else error.args[0])
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is core's, which caught it
    lines = [f" ({f.filename}:{f.lineno})" for f in frames if not f.filename.startswith("<")]
    return f"{type(error).__name__}: {error}{lines[0] if lines else ''}"


def _read_all(pairs: Iterable[tuple[Node, Any]]) -> list[Any]:
    problems, values = Problems(), []
    for node, kind in pairs:
        with problems.gather():
            values.append(read(node, kind))
    problems.raise_any()
    return values


def _read_collection(node: Node, kind: Any) -> object:
    container, args = _COLLECTIONS[get_origin(kind) or kind], get_args(kind)
    if isinstance(node.value, dict) or node.is_null:
        raise node.error(f"expected a list, not {node.describe()}. Write it like [a, b].")
    items = node.value if isinstance(node.value, list) else [node]
    if container is tuple and args and args[-1] is not Ellipsis:
        if len(items) != len(args):
            hint = " A decimal comma splits a number in two." if len(items) > len(args) else ""
            raise node.error(f"expected a list of {len(args)} values, not {len(items)}.{hint}")
        return tuple(_read_all(zip(items, args, strict=True)))
    return container(_read_all((item, args[0] if args else Any) for item in items))


def _read_mapping(node: Node, kind: Any) -> object:
    key_kind, value_kind = get_args(kind) or (str, Any)
    flat = _read_all(
        pair
        for name, entry in node.entries().items()
        for pair in ((entry.holding(Text(name, quoted=True)), key_kind), (entry, value_kind))
    )
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _read_union(node: Node, kind: Any) -> object:
    members = [member for member in get_args(kind) if member is not types.NoneType]
    nullable = len(members) < len(get_args(kind))
    if nullable and node.is_null:
        return None
    if str in members and Path in members and scalars.names_a_path(node):
        return scalars.read_path(node)
    if str in members and isinstance(node.value, Text) and node.value.quoted:
        return node.value.text

    def precedence(member: Any) -> tuple[bool, bool, int]:
        """Types of the right shape come first, and text last, because it accepts any scalar."""
        origin = get_origin(member) or member
        shape = dict if origin in _MAPPINGS or attrs.has(origin) else Text
        shape_fits = isinstance(node.value, list if origin in _COLLECTIONS else shape)
        return not shape_fits, member in (str, Path), {int: 0, float: 1}.get(member, 2)

    errors = []
    says_none = nullable and node.word == "none"  # as in Python, unless it is a choice or text
    for member in sorted(members, key=precedence):
        if says_none and member is Path:
            continue
        try:
            return read(node, member)
        except ConfigError as error:
            errors.append(error)
    if says_none:
        return None
    words = [
        repr(w) for member in members if get_origin(member) is Literal for w in get_args(member)
    ]
    if words and len(members) > 1:
        raise node.error(f"{errors[0].args[0].message} It may also be {' or '.join(words)}.")
    raise errors[0]


def _read_literal(node: Node, kind: Any) -> object:
    return scalars.read_choice(node, {str(choice): choice for choice in get_args(kind)})


def _read_scalar(node: Node, kind: type) -> object:
    if issubclass(kind, enum.Enum):
        return scalars.read_choice(node, {**{str(m.value): m for m in kind}, **kind.__members__})
    return _SCALARS[kind](node) if kind in _SCALARS else _read_other(node, kind)


def _read_other(node: Node, kind: Any) -> object:
    if inner := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):
        return read(node, inner)  # a NewType or a type alias
    if not isinstance(node.value, Text | list | dict):
        return node.value  # an object passed from Python
    name = getattr(kind, "__name__", kind)
    raise node.error(
        f"an option of type {name} cannot be set in YAML. Options are numbers, text, flags, "
        "paths, choices, attrs classes, and lists and mappings of those."
    )


def _make_converter() -> cattrs.BaseConverter:
    """cattrs picks the reader for a type. Its own readers all guess, so each is replaced."""
    converter = cattrs.BaseConverter()
    by_origin: list[tuple[Callable[[Any], bool], Callable[[Node, Any], object]]] = [
        (lambda _: True, _read_other),
        (lambda origin: origin in (Any, object), lambda node, _: scalars.read_untyped(node)),
        (lambda origin: origin in _COLLECTIONS, _read_collection),
        (lambda origin: origin in _MAPPINGS, _read_mapping),
        (lambda origin: origin in (typing.Union, types.UnionType), _read_union),
        (lambda origin: origin is Literal, _read_literal),
        (attrs.has, _read_instance),
    ]

    def register(fits: Callable[[Any], bool], reader: Callable[[Node, Any], object]) -> None:
        converter.register_structure_hook_func(lambda kind: fits(get_origin(kind) or kind), reader)

    for fits, reader in by_origin:
        register(fits, reader)
    for cls in (str, bytes, int, float, bool, Path, enum.Enum):
        converter.register_structure_hook(cls, _read_scalar)
    return converter


_converter = _make_converter()
