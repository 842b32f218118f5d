"""Every fact in surface.txt held in release 0.1.0. If one fails, fix the code and not the list.

A line is a kind and its subject, such as `flag train --nproc`. A parameter's line has its position,
unless it is keyword-only, and its default, if that is a number or text.
"""

import contextlib
import functools
import inspect
import io
import json
import pkgutil
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from hookloop import hookspecs
from hookloop._cli.main import main

FACTS = (Path(__file__).parent / "surface.txt").read_text().splitlines()


@functools.cache
def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(arguments)
    return output.getvalue()


@functools.cache
def schema():
    return json.loads(printed("schema"))


def alternatives(node):
    """A node of the JSON Schema, and every node that describes the same value."""
    if not isinstance(node, dict):
        return
    yield node
    if "$ref" in node:
        yield from alternatives(functools.reduce(dict.get, node["$ref"].split("/")[1:], schema()))
    branches = [branch for key in ("allOf", "anyOf", "oneOf") for branch in node.get(key, [])]
    for branch in [*branches, node.get("then")]:
        yield from alternatives(branch)


def descriptions_of(option):
    nodes = [schema()]
    for key in option.split("."):
        properties = [each.get("properties", {}) for node in nodes for each in alternatives(node)]
        nodes = [each[key] for each in properties if key in each]
    return nodes


def has_export(subject):
    package, _, name = subject.rpartition(".")
    module = pkgutil.resolve_name(package)
    return name in module.__all__ and hasattr(module, name)


def has_member(subject):
    owner, _, name = subject.rpartition(".")
    cls = pkgutil.resolve_name(owner)
    return hasattr(cls, name) or any(name in inspect.get_annotations(base) for base in cls.__mro__)


def has_parameter(subject):
    pattern = r"([\w.]+)\((\w+)\)(?: at (\d+))?(?: = (.*))?"
    function, name, position, default = re.fullmatch(pattern, subject).groups()
    parameters = inspect.signature(pkgutil.resolve_name(function)).parameters
    if name not in parameters:
        return False
    parameter = parameters[name]
    by_position = parameter.kind is not parameter.KEYWORD_ONLY
    place = str(list(parameters).index(name)) if by_position else None
    return position in (None, place) and default in (None, repr(parameter.default))


def has_hook(subject):
    name, *arguments = re.findall(r"\w+", subject)
    spec = getattr(hookspecs, name)
    return hasattr(spec, "hookloop_spec") and {*arguments} <= {*inspect.signature(spec).parameters}


def has_command(name):
    return re.search(rf"^  {name} ", printed("--help"), re.MULTILINE)


def has_flag(subject):
    command, flag = subject.split()
    usage = printed(command, "--help").split("\n\n")[0]
    return flag in re.findall(r"[\w-]+", usage)


def has_default(subject):
    option, value = subject.split(" = ")
    return json.loads(value) in [node.get("default") for node in descriptions_of(option)]


CHECKS = {
    "command": has_command,
    "default": has_default,
    "export": has_export,
    "flag": has_flag,
    "hook": has_hook,
    "member": has_member,
    "option": descriptions_of,
    "parameter": has_parameter,
    "plugin": lambda name: entry_points(group="hookloop", name=name),
}


def holds(fact):
    kind, subject = fact.split(" ", 1)
    try:
        return bool(CHECKS[kind](subject))
    except (AttributeError, ImportError):
        return False


def test_the_released_surface_is_all_there():
    assert [fact for fact in FACTS if not holds(fact)] == []


@pytest.mark.parametrize(
    "fact",
    [
        "command chec",
        "default train.batch_size = 33",
        "export hookloop.hookspecs",
        "flag train --accept",
        "hook on_nothing",
        "hook on_step_end(nothing)",
        "member hookloop.Run.nothing",
        "option eval.steps",
        "parameter hookloop.Mean(weight) at 0",
        "parameter hookloop.Task(model) at 0",
        "parameter hookloop.train(accept_changes) = True",
        "plugin nothing",
    ],
)
def test_a_false_fact_is_noticed(fact):
    assert not holds(fact)
