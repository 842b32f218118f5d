"""Learns from the run folder what no launch has recorded.

A launch may have run without the plugin, have failed before it trained, or have had no chance to
say how it ended.
"""

import json
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs

from hookloop._config.problems import ConfigError
from hookloop.kit import lock_run_folder, read_warnings
from hookloop.tracking._records import (
    Ending,
    Record,
    environment_of,
    next_launch,
    read_records,
    write_records,
)


def is_training(folder: Path) -> bool:
    """Whether a launch is writing in the tracker's `folder`."""
    try:
        lock_run_folder(folder).close()
    except ConfigError:
        return True
    return False


def updated_records(
    run_dir: Path,
    folder: Path,
    options: dict[str, Any] | None = None,
    failure: Ending | None = None,
) -> list[Record]:
    """Brings the records in `folder` up to date. No launch may be writing there.

    A launch that has ended without training gives its `options`, and its `failure` if it had one.
    """
    records, environment = read_records(folder), environment_of(run_dir)
    launched = _start_of_launch(run_dir)
    first = Record(key=secrets.token_hex(8), started=launched, launch=0, environment="")
    last = records[-1] if records else first
    if last.environment != environment:
        unfinished = Ending(word="unfinished", time=launched)
        last = attrs.evolve(
            last, launch=next_launch(records), environment=environment, ending=unfinished
        )
    if last.ending is None:
        ending = _finish(run_dir) or failure_of_ranks(run_dir, last.launch / 1000)
        last = attrs.evolve(last, ending=ending)
    elif last.ending.word == "unfinished":
        ending = _finish(run_dir) or failure or failure_of_ranks(run_dir, launched)
        last = attrs.evolve(last, ending=ending or _crash(run_dir, launched) or last.ending)
    last = attrs.evolve(last, options=options or last.options)
    if [last] != records[-1:]:
        records[-1:] = [last]
        folder.mkdir(exist_ok=True)
        write_records(folder, records)
    return records


def _start_of_launch(run_dir: Path) -> float:
    path = run_dir / "environment.json"
    with suppress(ValueError, KeyError, TypeError):
        return datetime.fromisoformat(json.loads(path.read_bytes())["started"]).timestamp()
    return path.stat().st_mtime


def _finish(run_dir: Path) -> Ending | None:
    status = run_dir / "run.json"
    try:
        has_finished = json.loads(status.read_bytes())["finished_at"] is not None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{status} is damaged. It must be as hookloop wrote it.") from None
    return Ending(word="finished", time=status.stat().st_mtime) if has_finished else None


def failure_of_ranks(run_dir: Path, since: float) -> Ending | None:
    """A rank that waits in a collective for one that has failed exits with no `on_run_end`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        failure = json.loads((run_dir / "ranks" / "failure.json").read_bytes())
        if failure["time"] >= since and failure["exit"] < 128:  # The others are signals.
            return Ending(word="failed", time=failure["time"], cause=failure["summary"])
    return None


def _crash(run_dir: Path, since: float) -> Ending | None:
    """The exception that ended the launch. A later launch that was refused has no traceback."""
    for warning in read_warnings(run_dir):
        summary, has_traceback, _ = warning["message"].partition('\n  File "')
        before, _, cause = summary.partition("the launch failed: ")
        if has_traceback and not before:
            with suppress(ValueError):
                if (time := datetime.fromisoformat(warning["time"]).timestamp()) >= since:
                    return Ending(word="failed", time=time, cause=cause.partition("\n")[0])
    return None
