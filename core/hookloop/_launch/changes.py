"""Compares a launch's config with its checkpoint's and the other ranks'."""

import functools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import attrs

from hookloop._config.options import option_fields
from hookloop._config.problems import ConfigError
from hookloop._config.tree import Node
from hookloop._config.writer import plain_options
from hookloop._distributed.topology import Topology
from hookloop._launch.recipe import Recipe, needs_shared_folder
from hookloop._optim.optimizers import SPEED_OPTIONS

logger = logging.getLogger("hookloop")

_LENGTHS = ("train.steps", "train.epochs", "train.tokens")


def maths_of(recipe: Recipe, *, with_defaults: bool) -> dict[str, Any]:
    """The settings that shape the weights."""
    config, resolved = recipe.config, recipe.config.to_dict()
    sections: dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {
        "run": _maths_options(type(config.run), resolved["run"]),
        "train": _maths_options(type(config.train), resolved["train"]),
    }
    for name, part in (("optimizer", recipe.optimizer), ("schedule", recipe.schedule)):
        given = {k: v for k, v in resolved.get(name, {}).items() if k not in SPEED_OPTIONS}
        sections[name] = given, part.defaults()
    for plugin in recipe.registry.plugins:
        if plugin.declared is not None and not plugin.observes:
            given = resolved["task"] if plugin.name == "task" else resolved["plugins"][plugin.name]
            options, defaults = _maths_options(type(plugin.instance), given)
            sections[plugin.declared.key] = (
                {"use": given.get("use", plugin.name), **options},
                defaults,
            )
    found = {
        name: {k: v for k, v in given.items() if with_defaults or defaults.get(k, ...) != v}
        for name, (given, defaults) in sections.items()
    }
    return {key: value for key, value in _comparable(found).items() if key not in _LENGTHS}


def _maths_options(cls: type, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `given` options that affect the weights, and their defaults."""
    fields = {n: f for n, f in option_fields(cls).items() if f.metadata.get("maths", True)}
    defaults: dict[str, Any] = {name: field.default for name, field in fields.items()}
    for name, default in defaults.items():
        if isinstance(default, attrs.Factory) and not default.takes_self:  # type: ignore[arg-type]
            defaults[name] = default.factory()
    return {name: given[name] for name in fields if name in given}, plain_options(defaults)


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens to dotted keys. A class's file is named without its folder, which may move."""
    return {k: PurePath(v).name if k.endswith(".use") else v for k, v in _flatten(config)}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and (value or prefix == "plugins."):
            yield from _flatten(value or {"use": key}, f"{prefix}{key}.")
        elif value != {}:
            yield f"{prefix}{key}", value


def require_one_config(recipe: Recipe, topology: Topology) -> None:
    mine = _comparable(recipe.config.to_dict())
    mine |= {"train.device": None, "plugins": [plugin.name for plugin in recipe.registry.plugins]}
    if not needs_shared_folder(recipe):
        mine["run.dir"] = None
    first, *others = topology.gather(mine)
    for rank, other in enumerate(others, start=1):
        lines = [
            f"  {key}: {json.dumps(first.get(key))} and {json.dumps(other.get(key))}"
            for key in {**first, **other}
            if first.get(key) != other.get(key)
        ]
        if lines:
            heading = f"rank 0 and rank {rank} have different configs. Give every rank the same:"
            raise ConfigError("\n".join([heading, *lines]))


def review_changes(
    saved: Mapping[str, Any], recipe: Recipe, maths: Mapping[str, Any], *, accept: bool
) -> None:
    """Shows what differs from the `saved` state, and refuses changed maths unless accepted.

    `maths`, like the saved one, leaves out defaults: an option that only one side has, as after an
    upgrade, counts only if it is set.
    """
    old = {**_comparable(saved["config"]), **saved["maths"]}
    new = {**_comparable(recipe.config.to_dict()), **maths}
    counted = {*maths, *saved["maths"], *(maths_of(recipe, with_defaults=True).keys() & old)}
    for plugin in recipe.registry.plugins:  # `maths` has a nested section whole, defaults and all
        if plugin.declared is not None:
            counted -= _gained(old, new) & {*_at_default(plugin.instance, plugin.declared.key)}
    refused = {key for key in counted if old.get(key, ...) != new.get(key, ...)}
    for key in _LENGTHS:
        if new[key] is not None and (old.get(key) is None or new[key] < old[key]):
            refused.add(key)
    changed = {key for key in {**old, **new} if old.get(key) != new.get(key)}
    shown = refused | (changed - _added_by_upgrade(old, new, recipe.tree))
    keys = [key for key in {**old, **new} if key in shown]
    if not keys:
        return
    lines = [f"the config differs from that of the checkpoint at step {saved['step']}:"]
    for key in keys:
        before, after = (json.dumps(side[key]) if key in side else "(none)" for side in (old, new))
        lines.append(f"  {key}: {before} -> {after}{'   (maths)' if key in refused else ''}")
    if refused and not accept:
        lines.append(
            "The lines marked (maths) change the result. Undo them, choose another run.dir, or "
            "carry on with the new values by --accept-changes (accept_changes=True in Python)."
        )
        raise ConfigError("\n".join(lines))
    logger.info("%s", "\n".join(lines))


def _at_default(value: object, key: str) -> Iterator[str]:
    """The keys of the options under `value` that have their defaults, however deeply nested."""
    if isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _at_default(entry, f"{key}.{name}")
    elif attrs.has(type(value)):
        fields = option_fields(type(value))
        given, defaults = _maths_options(type(value), plain_options(value))
        for name in given:
            if given[name] == defaults.get(name, ...):
                yield f"{key}.{name}"
            yield from _at_default(getattr(value, fields[name].name), f"{key}.{name}")


def _gained(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """The options that the checkpoint lacks, in the sections that it has."""
    sections = {key.rpartition(".")[0] for key in old}
    return {key for key in new.keys() - old.keys() if key.rpartition(".")[0] in sections}


def _added_by_upgrade(old: Mapping[str, Any], new: Mapping[str, Any], tree: Node) -> set[str]:
    """The options that a section has gained since the checkpoint, unless the config sets them."""
    gained = _gained(old, new)
    return {key for key in gained if functools.reduce(Node.child, key.split("."), tree).is_null}
