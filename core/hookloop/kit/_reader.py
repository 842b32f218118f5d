"""Reading a run folder's config, metrics and warnings, also while its job is running."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from hookloop._config.problems import ConfigError
from hookloop.kit._nested import map_leaves

logger = logging.getLogger("hookloop")


def read_config(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """The config of the run's last launch as plain values, with its defaults filled in.

    No task or plugin is imported. A missing or damaged config.yaml raises `ConfigError`.
    """
    path = Path(run_dir, "config.yaml")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        message = f"{run_dir} is no run folder: it has no config.yaml. Name a run.dir."
        raise ConfigError(message) from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no config. It must be as hookloop wrote it.")
    unescaped: dict[str, Any] = map_leaves(_unescape, config)
    return unescaped


def _unescape(value: object) -> object:
    """The file spells a plain `${` as `$${`, so that a later launch sees no variable in it."""
    return value.replace("$${", "${") if isinstance(value, str) else value


def read_metrics(
    run_dir: str | os.PathLike[str], *, on_unreadable: Callable[[int], object] | None = None
) -> Iterator[dict[str, float]]:
    """Each line of metrics.jsonl, as its integer `"step"` and its metrics.

    Every metric is a float, NaN and the infinities included, and an entry that is not a number is
    left out. A run that has logged nothing yields nothing. A line that cannot be read is skipped,
    and `on_unreadable` is called with its number, counted from 1. The default is a warning, except
    for an unfinished last line, which any running or killed job may have.
    """
    path = Path(run_dir, "metrics.jsonl")
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            if (row := parse_row(line)) is not None:
                yield row
            elif on_unreadable is not None:
                on_unreadable(number)
            elif line.endswith(b"\n"):
                logger.warning("%s:%d cannot be read, and is left out.", path, number)


def parse_row(line: bytes) -> dict[str, float] | None:
    try:
        entries = json.loads(line)
        row: dict[str, float] = {"step": int(entries["step"])}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    for name, value in entries.items():
        with suppress(ValueError, TypeError, OverflowError):
            row.setdefault(name, float(value))  # which also reads the texts "NaN" and "Infinity"
    return row


def warnings_file(run_dir: Path, rank: int) -> Path:
    """Each rank has its own, because NFS cannot append to one file from several nodes."""
    return run_dir / (f"warnings-rank-{rank}.jsonl" if rank else "warnings.jsonl")


def read_warnings(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The warnings and errors of all the run's launches and ranks, in the order of their times.

    Each has its `"time"`, `"step"`, `"rank"`, `"level"`, `"source"` and `"message"`. The step is
    None where it is not known, as before the launch had its folder. Torn lines are skipped.
    """
    folder, found = Path(run_dir), []
    for path in [*folder.glob("warnings.jsonl"), *sorted(folder.glob("warnings-rank-*.jsonl"))]:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                entry = json.loads(line)
                step = None if entry["step"] is None else int(entry["step"])
                texts = {key: str(entry[key]) for key in ("time", "level", "source", "message")}
                found.append({**texts, "step": step, "rank": int(entry["rank"])})
    return sorted(found, key=lambda entry: entry["time"])
