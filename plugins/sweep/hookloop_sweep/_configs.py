"""Each trial's config, and the files that a trial starts from."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError, ConfigTemplate
from hookloop_sweep._names import digest
from hookloop_sweep._record import Point, Record, Trial, write
from hookloop_sweep._space import Override, Space, value_at

LENGTHS = ("train.steps", "train.epochs", "train.tokens")
_VALIDATION = ("eval.every", "eval.max_samples")
_MOST_MISTAKES = 10


@attrs.frozen
class Variant:
    """Owns the validated config of one point, still with the sweep's own folder and `remote`."""

    config: dict[str, Any]
    maths: dict[str, Any]
    """All that shapes the score: the run's maths, its length, and what is validated and when."""

    @property
    def digest(self) -> str:
        return digest(self.config | {"run": self.config["run"] | {"dir": None}})

    @property
    def remotes(self) -> dict[str, str]:
        """The prefix of each checkpoint plugin that has one, by the plugin's name."""
        found = self._checkpoint_plugins().items()
        return {name: options["remote"] for name, options in found if options.get("remote")}

    def _checkpoint_plugins(self) -> dict[str, Any]:
        return {
            name: options
            for name, options in self.config["plugins"].items()
            if options.get("use", name).lower().endswith("checkpoint")
        }

    def placed(self, run_dir: Path | None) -> dict[str, Any]:
        """The config for a trial in `run_dir`, or with None for a new run that is no trial."""
        plugins, run = dict(self.config["plugins"]), dict(self.config["run"])
        for name, prefix in self.remotes.items():
            own = f"{prefix.rstrip('/')}/{run_dir.name}" if run_dir else None
            plugins[name] = plugins[name] | {"remote": own}
        if run_dir is None:
            del run["dir"]
        else:
            run["dir"] = str(run_dir)
            # Optional, so that the run can be opened where this package is not installed.
            plugins["sweep-trial"] = {"optional": True}
        return self.config | {"run": run, "plugins": plugins}


class Configs:
    """Owns the config as it was when the command started, and the overrides of every trial."""

    def __init__(self, template: ConfigTemplate, fixed: Mapping[str, str]) -> None:
        self._template = template
        self._fixed = [f"{key}={text}" for key, text in fixed.items()]
        self._warned: set[str] = set()

    def resolve(self, overrides: Sequence[Override]) -> Variant:
        with self._each_warning_once():
            config, maths = self._template.resolve([*self._fixed, *overrides])
        scope = {key: value_at(config, key) for key in (*LENGTHS, *_VALIDATION)}
        return Variant(config, maths | scope)

    @contextmanager
    def _each_warning_once(self) -> Iterator[None]:
        def is_new(record: logging.LogRecord) -> bool:
            is_new = record.getMessage() not in self._warned
            self._warned.add(record.getMessage())
            return is_new

        logging.getLogger("hookloop").addFilter(is_new)
        try:
            yield
        finally:
            logging.getLogger("hookloop").removeFilter(is_new)

    def validate(self, space: Space, points: Iterable[Point]) -> list[Variant]:
        """Reports each distinct mistake once, with the first point that has it."""
        variants: list[Variant] = []
        mistakes: dict[str, Point] = {}
        for point in points:
            try:
                variants.append(self.resolve(space.overrides(point)))
            except ConfigError as error:
                mistakes.setdefault(str(error), point)
                if len(mistakes) == _MOST_MISTAKES:
                    break
        if mistakes:
            raise ConfigError(
                *(
                    f"{mistake}\n  in the trial with {' '.join(map('='.join, point.items()))}"
                    for mistake, point in mistakes.items()
                )
            )
        return variants


def prepare(record: Record, trial: Trial, variant: Variant) -> Path:
    """Writes the trial's trial.json, and the config to train it with, whose path is returned."""
    run_dir, path = record.run_dir(trial), record.log(trial).with_suffix(".yaml")
    for folder in (run_dir, path.parent):
        folder.mkdir(exist_ok=True)
    for prefix in map(Path, variant.remotes.values()):
        if prefix.is_absolute() and prefix.parent.is_dir():
            prefix.mkdir(exist_ok=True)  # A launch makes only the last folder of its prefix.
    options = {key: _chosen(variant.config, key, text) for key, text in trial.options.items()}
    about = {"sweep": record.folder.name, "sweep_id": record.id, "trial": trial.name}
    write(run_dir / "trial.json", json.dumps({**about, "options": options}, indent=2) + "\n")
    write(path, ConfigTemplate.to_yaml(variant.placed(run_dir)))
    return path


def _chosen(config: Mapping[str, Any], key: str, text: str) -> object:
    """The value with its option's type. A whole section, or one that is off, stays as typed."""
    value = value_at(config, key)
    return text if value is ... or isinstance(value, Mapping) else value
