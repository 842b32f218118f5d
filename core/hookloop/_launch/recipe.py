"""Everything that the config asks for, validated, before anything is built."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from hookloop._config import options
from hookloop._config.layers import Override, Source, merge_layers, read_layers
from hookloop._config.problems import Problems
from hookloop._config.schema import Config, EvalOptions, RunOptions, TrainOptions
from hookloop._config.tree import Node, Text
from hookloop._config.writer import plain_options
from hookloop._launch.devices import parse_device
from hookloop._launch.folder import run_folder_of
from hookloop._launch.purpose import TRAIN, Purpose
from hookloop._optim.optimizers import OptimizerRecipe
from hookloop._optim.schedules import ScheduleRecipe
from hookloop._plugins.declared import Declarations
from hookloop._plugins.registry import Registry

logger = logging.getLogger("hookloop")

_SECTIONS = ("run", "task", "train", "eval", "optimizer", "schedule", "plugins")
_NOT_ONE_RUN = (
    "this section is for `hookloop sweep`, which comes with hookloop-sweep. That command runs the "
    "trials, or checks them with --dry-run. For a single run, use a config without the section."
)


@attrs.frozen
class Recipe:
    """Owns the validated config, and the plugins that it declares."""

    config: Config
    registry: Registry
    optimizer: OptimizerRecipe
    schedule: ScheduleRecipe
    tree: Node
    purpose: Purpose


def needs_shared_folder(recipe: Recipe) -> bool:
    """False if the plugin that stores checkpoints says that each node may have its own folder."""
    storing = recipe.registry.implementers("save_checkpoint")
    return not any(getattr(each.instance, "joins_folders", False) is True for each in storing)


def config_of(source: Source) -> Source:
    """A run folder stands for its config.yaml."""
    if not isinstance(source, Mapping) and os.path.isfile(Path(source, "config.yaml")):
        return Path(source, "config.yaml")
    return source


def load_recipe(
    source: Source,
    overrides: Sequence[Override] = (),
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    purpose: Purpose = TRAIN,
    layers: Sequence[Node] = (),
) -> Recipe:
    """`layers` are those of `source`, if they have been read already."""
    source, problems = config_of(source), Problems()
    with problems.gather():
        tree = merge_layers(layers or read_layers(source, problems), overrides, problems)
        for name in tree.entries():
            if name == "sweep":
                problems.add(tree.child(name).error(_NOT_ONE_RUN))
            elif name not in _SECTIONS:
                problems.add(options.unknown_option(tree, name, (*_SECTIONS, "extends")))
        with problems.gather():
            run = options.read(_with_run_dir(tree.child("run"), source), RunOptions)
        with problems.gather():
            train = options.read(tree.child("train"), TrainOptions)
        with problems.gather():
            if purpose.trains:
                _check_length(tree.child("train"))
        with problems.gather():
            evaluation = options.read(tree.child("eval"), EvalOptions)
        with problems.gather():
            optimizer = OptimizerRecipe.read(tree.child("optimizer"))
        with problems.gather():
            schedule = ScheduleRecipe.read(tree.child("schedule"))
        declared = Declarations(tree, task, plugins, problems)
        registry = Registry(declared.plugins, problems, purpose.task_hooks)
    problems.raise_any()
    if train.device.lower() != "auto":
        parse_device(train.device, tree.child("train").child("device"))

    resolved: dict[str, Any] = {"run": plain_options(run), **declared.resolved_task}
    resolved |= {"train": plain_options(train), "eval": plain_options(evaluation)}
    for section, hook, recipe in (
        ("optimizer", "build_optimizer", optimizer),
        ("schedule", "build_scheduler", schedule),
    ):
        given = not tree.child(section).is_null
        if recipe is schedule and registry.replaces(hook) and schedule.has_only_interval:
            resolved[section] = {"interval": schedule.interval}  # It holds for any scheduler.
            continue
        if given or not registry.replaces(hook):
            resolved[section] = recipe.resolved()
        if given and registry.replaces(hook):
            logger.warning("a plugin replaces %s, so core ignores the '%s' section.", hook, section)
    resolved["plugins"] = declared.resolved_plugins
    config = Config(run=run, train=train, eval=evaluation, resolved=resolved)
    return Recipe(config, registry, optimizer, schedule, tree, purpose)


def _with_run_dir(node: Node, source: Source) -> Node:
    folder = node.child("dir")
    if folder.is_null:
        name = "run" if isinstance(source, Mapping) else Path(source).stem
        folder = folder.holding(Text(f"runs/{name}"))
    elif home := _new_home(folder, source):
        folder = folder.holding(Text(str(home), quoted=True))
    folder = attrs.evolve(folder, place=attrs.evolve(folder.place, base=Path.cwd()))
    return node.holding(node.entries() | {"dir": folder})


def _new_home(recorded: Node, source: Source) -> Path | None:
    """Where the run is today, if `source` is the config.yaml of one that was copied or moved.

    A launch records an absolute path, so a relative one is the user's own, as is an override.
    """
    if isinstance(source, Mapping) or recorded.place.source != str(Path(source)):
        return None
    path = Path(recorded.value.text if isinstance(recorded.value, Text) else "")
    home = run_folder_of(Path(source))
    return home if path.is_absolute() and home != Path(os.path.realpath(path)) else None


def _check_length(train: Node) -> None:
    train.entries()
    if all(train.child(name).is_null for name in ("steps", "epochs", "tokens")):
        raise train.error("the run has no end. Set 'steps', 'epochs' or 'tokens'.")
