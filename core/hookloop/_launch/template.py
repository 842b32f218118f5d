"""One config with many variations, for commands that start several runs."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeVar

from hookloop._config import options
from hookloop._config.layers import merge_layers, read_layers
from hookloop._config.problems import Problems
from hookloop._config.raw import RawValue, node_of
from hookloop._config.writer import to_yaml
from hookloop._launch.changes import maths_of
from hookloop._launch.recipe import config_of, load_recipe

T = TypeVar("T")


class ConfigTemplate:
    """A config's files, read once, for a command that makes many runs of them.

    `config` is the path of a YAML file or of a run folder. Later edits to the files change nothing
    here. `sections` names top-level sections that are the command's own, and no part of a run.
    """

    def __init__(self, config: str | PathLike[str], *, sections: Iterable[str] = ()) -> None:
        self._source, self._sections = config_of(config), tuple(sections)
        problems = Problems()
        with problems.gather():
            self._layers = read_layers(self._source, problems)
        problems.raise_any()

    def section(self, name: str, cls: type[T], overrides: Sequence[str] = ()) -> T:
        """Reads one of the command's own sections into an attrs class, as a plugin's options are.

        Each of the `overrides` starts with the section's name.
        """
        others = [set(layer.entries()) - {name} for layer in self._layers]
        layers = [layer.without(*names) for layer, names in zip(self._layers, others, strict=True)]
        problems = Problems()
        with problems.gather():
            section = options.read(merge_layers(layers, overrides, problems).child(name), cls)
        problems.raise_any()
        return section

    def resolve(
        self, overrides: Sequence[str | tuple[str, RawValue]] = ()
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Validates one run's config as `hookloop check` does, and returns it with its maths.

        An override is `KEY=VALUE`, or a dotted key with a `RawValue`. The config has plain values,
        with the defaults filled in. The maths is those of them that a resume may not change, by
        dotted key, less any that have their default. The run's length is not among them.
        """
        given = [
            each if isinstance(each, str) else (each[0], node_of(each[1])) for each in overrides
        ]
        layers = [layer.without(*self._sections) for layer in self._layers]
        recipe = load_recipe(self._source, given, layers=layers)
        return recipe.config.to_dict(), maths_of(recipe, with_defaults=False)

    @staticmethod
    def to_yaml(config: Mapping[str, Any]) -> str:
        """The text of a file that reads as `config`, which is like those that `resolve` returns."""
        return to_yaml(config)
