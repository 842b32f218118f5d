"""`hookloop schema`: the JSON Schema of a config file, with the installed plugins' options."""

import argparse
import inspect
import json
import logging
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import attrs

from hookloop._config.json_schema import (
    Schema,
    any_case,
    choice,
    described,
    options_schema,
    type_schema,
)
from hookloop._config.problems import ConfigError, Place
from hookloop._config.schema import DEFAULT_USE, EvalOptions, RunOptions, TrainOptions
from hookloop._config.tree import Node, Text
from hookloop._plugins.locate import PLUGIN_GROUP, installed, locate
from hookloop._plugins.markers import does_work

logger = logging.getLogger("hookloop")

_FLAG = type_schema(bool)
_HAS_USE = {"required": ["use"], "properties": {"use": {"type": "string"}}}
_MAY_BE_ABSENT = {"required": ["optional"], "properties": {"optional": {"not": {"const": False}}}}
# Any other file may inherit a `use`, from its base or as one of several bases.
_IS_WHOLE = {
    "required": ["task"],
    "properties": {"task": _HAS_USE},
    "not": {"required": ["extends"]},
}


def schema(argv: list[str]) -> None:
    """Print the config's JSON Schema, with the installed plugins' options."""
    argparse.ArgumentParser(
        "hookloop schema",
        description=schema.__doc__,
        epilog="For completion in an editor, save it as hookloop.schema.json beside a config whose "
        "first line is: # yaml-language-server: $schema=hookloop.schema.json",
    ).parse_args(argv)
    with redirect_stdout(sys.stderr):  # a plugin may print as it is imported
        document = config_schema()
    print(json.dumps(document, indent=2))


def config_schema() -> Schema:
    plugins, tasks = _installed()
    trained = _optimizer_groups()
    optimizers = {name: _optimizer(name, group) for name, group in trained.items()}
    groups = {
        "plugin": plugins,
        "optimizer": optimizers,
        "group": trained,
        "schedule": _schedules(),
    }
    task = _section("plugin", plugins, offered=tasks)
    task["properties"]["optional"] = False
    run = type_schema(RunOptions)
    run["properties"]["dir"]["type"] = ["string", "number", "null"]
    others = [name for name in plugins if name not in tasks]
    sections = {
        "extends": ("Files to read first. The later one wins.", type_schema(list[Path] | None)),
        "run": ("The run's folder and seed.", run),
        "task": ("The data, the model and the loss.", task),
        "train": ("How long to train, and how.", type_schema(TrainOptions)),
        "eval": ("When to validate, and how.", type_schema(EvalOptions)),
        **{
            name: (f"Default: {use}.", _section(name, groups[name], offered=groups[name]))
            for name, use in DEFAULT_USE.items()
        },
        "plugins": ("The plugins to switch on, in their order.", _plugins(plugins, others)),
        "sweep": ("For `hookloop sweep`, which checks it by --dry-run.", type_schema(dict | None)),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the one that all editors know
        "title": "hookloop config",
        "type": ["object", "null"],
        "properties": {name: described(body, text) for name, (text, body) in sections.items()},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
        "if": _IS_WHOLE,
        "then": {"properties": _with_nothing_inherited(plugins)},
        "else": {"properties": _hints(groups)},
        "definitions": {
            "declaration": _declaration(plugins, others),
            "own_optimizer": _section("group", trained, offered=trained),
            **{f"{group}.{n}": body for group in groups for n, body in groups[group].items()},
        },
    }


# How `use` picks the options


def _ref(*parts: str) -> Schema:
    return {"$ref": f"#/definitions/{'.'.join(parts)}"}


def _spellings(*names: str) -> str:
    return any_case(*names).replace("_", "[_-]")


def _use(names: Iterable[str], offered: Iterable[str]) -> Schema:
    return {"anyOf": [choice(list(offered), f"{_spellings(*names)}|:"), {"type": "null"}]}


def _options_by_use(group: str, names: Iterable[str]) -> list[Schema]:
    def uses(name: str) -> Schema:
        use = {"type": "string", "pattern": _spellings(name)}
        return {"type": "object", "required": ["use"], "properties": {"use": use}}

    return [{"if": uses(name), "then": _ref(group, name)} for name in names]


def _section(group: str, names: Iterable[str], *, offered: Iterable[str]) -> Schema:
    """`task`, `optimizer` or `schedule`: a `use` and its options, or the name alone."""
    use = _use(names, offered)
    return {
        "type": ["object", "string", "null"],
        "if": {"type": "object"},
        "else": use,
        "properties": {"use": described(use, "A name, package.module:Class or file.py:Class.")},
        "allOf": _options_by_use(group, names),
    }


def _declaration(names: Iterable[str], offered: list[str]) -> Schema:
    """One entry of `plugins`, whatever its key."""
    return _FLAG | {
        "type": ["object", "null", *_FLAG["type"]],
        "properties": {
            "use": {"description": "A name, package.module:Class or file.py:Class."},
            "optional": described(_FLAG, "If it fails, warn and go on. It may then only observe."),
        },
        "if": _MAY_BE_ABSENT,
        "else": {"properties": {"use": _use(names, offered)}},
        "allOf": _options_by_use("plugin", names),
    }


def _plugins(plugins: Mapping[str, Schema], offered: list[str]) -> Schema:
    entries = {
        name: described(
            {"allOf": [_ref("declaration")], "if": _HAS_USE, "else": _ref("plugin", name)},
            options.get("title"),
        )
        for name, options in plugins.items()
    }
    return {
        "type": ["object", "null"],
        "properties": {name: entries[name] for name in offered},
        "patternProperties": {any_case(name): entry for name, entry in entries.items()},
        "additionalProperties": _ref("declaration"),
    }


def _with_nothing_inherited(plugins: Iterable[str]) -> Schema:
    """Where `use` is left out, the default is meant, or the installed plugin of the key's name."""
    not_installed = {
        "if": _MAY_BE_ABSENT | {"type": "object"},
        "else": {"required": ["use"], "not": {"enum": [None, True]}},
        "errorMessage": "No installed plugin has this name. Mend it, or add `use`.",
    }
    return {
        **{name: {"if": _HAS_USE, "else": _ref(name, use)} for name, use in DEFAULT_USE.items()},
        "plugins": {
            "patternProperties": {any_case(*plugins): {}},
            "additionalProperties": not_installed,
        },
    }


def _hints(groups: Mapping[str, Mapping[str, Schema]]) -> Schema:
    """An inherited `use` may name any class, so options are offered and none is refused."""
    hints = {}
    for section, use in DEFAULT_USE.items():
        options = groups[section][use]["properties"]
        offered = {name: described({}, body.get("description")) for name, body in options.items()}
        hints[section] = {"if": _HAS_USE, "else": {"properties": offered}}
    return hints


# The options of each thing that `use` can name


def _options(cls: type, **besides: Any) -> Schema:
    found = options_schema(cls)
    found["properties"] |= besides
    return found


def _installed() -> tuple[dict[str, Schema], list[str]]:
    """The options of each installed plugin, and the names of those that are tasks."""
    plugins: dict[str, Schema] = {}
    tasks = []
    entries = installed(PLUGIN_GROUP)
    for name, entry in {entry.name: entry for entry in entries}.items():
        summary = entry.dist.metadata["Summary"] if entry.dist else None
        plugins[name] = {"title": summary} if summary else {}
        try:
            use = Node(Text(name, quoted=True), Place(f"'{name}'"))
            cls = locate(use, scan=lambda _: entries).target
            plugins[name] |= _options(cls, use={}, optional={})
        except Exception as error:  # one package's fault must not cost the others their schema
            reason = error if isinstance(error, ConfigError) else f"'{name}': {error!r}"
            logger.warning("the schema lets any option pass for %s", reason)
            continue
        if does_work(cls, "compute_loss"):
            tasks.append(name)
    return plugins, tasks


def _schedules() -> dict[str, Schema]:
    from hookloop._optim.clock import Interval
    from hookloop._optim.schedules import BUILT_IN

    interval = described(type_schema(Interval | None), "What the schedule counts. Default: step.")
    return {name: _options(cls, use={}, interval=interval) for name, cls in BUILT_IN.items()}


def _optimizer_groups() -> dict[str, Schema]:
    """For each of torch's optimizers, the options of a group that it trains."""
    from torch import optim

    return {
        name.lower(): _optimizer_group(cls)
        for name, cls in vars(optim).items()
        if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
    }


def _optimizer_group(cls: type) -> Schema:
    fields = {
        each.name: attrs.field(default=each.default, type=each.annotation)
        for each in list(inspect.signature(cls).parameters.values())[1:]
    }
    group = options_schema(attrs.make_class(cls.__name__, fields))
    own = group["properties"]
    # torch documents an argument as "name (type): text", with any further lines indented.
    for _, name, text in re.findall(r"\n( +)(\w+) \(.*?\): (.*(?:\n\1 .*)*)", cls.__doc__ or ""):
        if name in own:
            own[name] = described(own[name], text)
    match = described(type_schema(list[str]), "Shell-style patterns on the parameters' names.")
    ndim = described(type_schema(int | None), "Only the parameters with this many dimensions.")
    use = described({}, "An optimizer of the group's own, which inherits no option.")
    return group | {"properties": own | {"match": match, "ndim": ndim, "use": use}}


def _optimizer(name: str, group: Schema) -> Schema:
    own = {k: body for k, body in group["properties"].items() if k not in ("match", "ndim")}
    groups = {
        "description": "Options for some of the parameters, under names of your choice.",
        "type": ["object", "null"],
        "additionalProperties": {
            "if": _HAS_USE | {"type": "object"},
            "then": _ref("own_optimizer"),
            "else": _ref("group", name),
        },
    }
    decay = described(type_schema(bool | None), "If false, biases and norms get no weight decay.")
    ours = {"use": {}, "groups": groups, "decay_biases_and_norms": decay}
    return group | {"properties": own | ours}
