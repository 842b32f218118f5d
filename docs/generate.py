"""Rewrites the generated parts of the reference pages: `python docs/generate.py`."""

import ast
import enum
import importlib
import inspect
import itertools
import json
import re
import sys
import textwrap
import tomllib
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from unittest import mock

import attrs

import hookloop
import hookloop.kit
from hookloop import hookspecs
from hookloop._config import schema
from hookloop._config.descriptions import attribute_docs
from hookloop._config.options import option_fields, option_kinds
from hookloop._config.writer import plain_options
from hookloop._optim.schedules import BUILT_IN

DOCS = Path(__file__).resolve().parent

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORDS = {int: "integer", float: "number", str: "text", bool: "flag", Path: "path", Any: "any"}


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def table(header: tuple[str, ...], rows: abc.Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


# Options


def type_name(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(type_name(arg) for arg in args if arg is not types.NoneType)
    if origin is abc.Callable:
        return "a Python callable"
    if origin is Literal:
        return ", ".join(f"`{arg}`" for arg in args)
    if isinstance(kind, enum.EnumType):
        return ", ".join(f"`{name.lower()}`" for name in kind.__members__)
    if origin is tuple and Ellipsis not in args:
        return f"[{', '.join(map(type_name, args))}]"
    if isinstance(origin, type) and issubclass(origin, abc.Mapping):
        return f"mapping to {type_name(args[1])}"
    if origin is not None:
        return f"list of {type_name(args[0])}"
    return "section" if attrs.has(kind) else _WORDS.get(kind, kind.__name__)


def default_text(field: "attrs.Attribute[Any]") -> str:
    value: Any = field.default
    if value is attrs.NOTHING:
        return "" if field.name == "dir" else "required"  # run.dir follows from the file's name
    if hasattr(value, "factory"):
        value = None if value.takes_self else value.factory()
    if value is None or attrs.has(type(value)):
        return ""
    plain = str(value) if isinstance(value, Path) else plain_options({"value": value})["value"]
    return f"`{plain if isinstance(plain, str) and plain.isidentifier() else json.dumps(plain)}`"


def nested_classes(kind: Any, path: str) -> Iterator[tuple[type, str]]:
    origin = get_origin(kind)
    if isinstance(origin, type) and issubclass(origin, abc.Collection):
        path += ".NAME" if issubclass(origin, abc.Mapping) else "[]"
    if attrs.has(kind):
        yield kind, path
    for arg in get_args(kind) if origin is not Literal else ():
        yield from nested_classes(arg, path)


def option_rows(cls: type, prefix: str = "") -> Iterator[tuple[str, ...]]:
    docs, kinds = attribute_docs(cls), option_kinds(cls)
    for name, field in option_fields(cls).items():
        if field.name not in docs:
            raise ValueError(f"{cls.__name__}.{field.name} needs a docstring on the line below it.")
        yield f"`{prefix}{name}`", type_name(kinds[name]), default_text(field), docs[field.name]
        for inner, path in nested_classes(kinds[name], prefix + name):
            yield from option_rows(inner, f"{path}.")


def options_table(cls: type) -> str:
    rows = list(option_rows(cls))
    return table(("Option", "Type", "Default", "Description"), rows) if rows else "No options."


def sections() -> Iterator[str]:
    for name in ("run", "train", "eval"):
        yield f"## `{name}`"
        yield options_table(option_kinds(schema.Config)[name])


def schedules() -> Iterator[str]:
    rows = {name: list(option_rows(cls)) for name, cls in BUILT_IN.items()}
    yield table(
        ("`use`", "Rate", "Options"),
        (
            (f"`{name}`", str(cls.__doc__), ", ".join(row[0] for row in rows[name]))
            for name, cls in BUILT_IN.items()
        ),
    )
    distinct = dict.fromkeys(itertools.chain(*rows.values()))
    yield table(("Option", "Type", "Default", "Description"), distinct)


def summary(cls: type) -> str:
    return " ".join(str(cls.__doc__).partition("\n\n")[0].split())


def plugins() -> Iterator[str]:
    for file in sorted(DOCS.parent.glob("plugins/*/pyproject.toml")):
        project = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
        for name, target in project.get("entry-points", {}).get("hookloop", {}).items():
            module, _, attribute = target.partition(":")
            with mock.patch.object(sys, "path", [str(file.parent), *sys.path]):
                cls = getattr(importlib.import_module(module), attribute)
            role = " It only observes." if getattr(cls, "observer", False) is True else ""
            manual = f"[Manual](../plugins/{file.parent.name}/README.md)."
            yield f"### `{name}`"
            yield f"{summary(cls)}{role} {manual}"
            yield options_table(cls)


# Hooks and the Python API


def function_entry(function: Callable[..., object], prefix: str = "") -> Iterator[str]:
    node = definition(function)
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    arguments = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(node.args)).replace("'", '"')
    result = ast.unparse(node.returns)
    yield f"### `{prefix}{node.name}`"
    yield f"```python\n{node.name}({arguments}){'' if result == 'None' else f' -> {result}'}\n```"
    yield str(inspect.getdoc(function))


def attributes_table(cls: type, prefix: str = "") -> str:
    docs, rows = attribute_docs(cls), []
    for node in definition(cls).body:
        match node:
            case ast.AnnAssign(target=ast.Name(name), annotation=kind):
                rows.append((name, kind, docs.get(name, "")))
            case ast.FunctionDef(name=name, decorator_list=[ast.Name("property")], returns=kind):
                rows.append((name, kind, inspect.getdoc(getattr(cls, name))))
    return table(
        ("Attribute", "Type", "Description"),
        (
            (f"`{prefix}{name}`", f"`{ast.unparse(kind)}`", str(doc))
            for name, kind, doc in rows
            if name[0] != "_"
        ),
    )


def overview() -> Iterator[str]:
    yield str(inspect.getdoc(hookspecs)).partition("\n\n")[2]


def hooks() -> Iterator[str]:
    """In the order of hookspecs.py, whose top-level comments are the headings."""
    for heading, name in re.findall(r"^# (.+)|^def (\w+)", inspect.getsource(hookspecs), re.M):
        yield from [f"## {heading}"] if heading else function_entry(getattr(hookspecs, name))


def methods(cls: type, prefix: str) -> Iterator[str]:
    for name in vars(cls):
        if name[0] != "_" and inspect.isfunction(member := getattr(cls, name)):
            yield from function_entry(member, prefix)


def class_entry(cls: type, prefix: str = "") -> Iterator[str]:
    _, call, _ = function_entry(vars(cls)["__init__"])
    yield from (f"### `{prefix}{cls.__name__}`", call.replace("__init__", cls.__name__))
    yield str(inspect.getdoc(cls))
    yield from methods(cls, f"{cls.__name__}.")


def api() -> Iterator[str]:
    yield from ("## `run`", str(inspect.getdoc(hookloop.Run)))
    yield attributes_table(hookloop.Run, "run.")
    yield from methods(hookloop.Run, "run.")
    yield "## The Python API"
    for function in (hookloop.train, hookloop.evaluate, hookloop.predict, hookloop.sandbox):
        yield from function_entry(function, "hookloop.")
    yield from ("### `hookloop.Sandbox`", str(inspect.getdoc(hookloop.Sandbox)))
    yield attributes_table(hookloop.Sandbox, "box.")
    yield from methods(hookloop.Sandbox, "box.")
    yield from ("### `hookloop.Task`", str(inspect.getdoc(hookloop.Task)))
    yield attributes_table(hookloop.Task)
    fields = ", ".join(field.name for field in attrs.fields(hookloop.Mean))
    yield from ("### `hookloop.Mean`", f"```python\nMean({fields})\n```")
    yield str(inspect.getdoc(hookloop.Mean))
    yield from function_entry(hookloop.add_to_loss, "hookloop.")
    yield from function_entry(hookloop.freeze, "hookloop.")
    yield from ("### `hookloop.Constructor`", str(inspect.getdoc(hookloop.Constructor)))
    yield from function_entry(hookloop.Constructor.build, "constructor.")
    yield from ("### `hookloop.Function`", str(inspect.getdoc(hookloop.Function)))
    yield from class_entry(hookloop.ConfigTemplate, "hookloop.")
    yield from ("### `hookloop.RawValue`", str(inspect.getdoc(hookloop.RawValue)))
    yield from ("### `hookloop.ConfigError`", str(inspect.getdoc(hookloop.ConfigError)))


def kit() -> Iterator[str]:
    for name in hookloop.kit.__all__:
        member = getattr(hookloop.kit, name)
        yield from class_entry(member) if inspect.isclass(member) else function_entry(member)


PAGES = ("config.md", "hooks.md", "kit.md")
_PARTS = {part.__name__: part for part in (sections, schedules, plugins, overview, hooks, api, kit)}


def regenerated(page: str) -> str:
    """`page`, with what lies between each pair of markers written afresh."""
    return _BLOCK.sub(lambda m: "\n\n".join([m[1].strip(), *_PARTS[m[2]](), m[3]]), page)


if __name__ == "__main__":
    for path in (DOCS / name for name in PAGES):
        path.write_text(regenerated(path.read_text(encoding="utf-8")), encoding="utf-8")
