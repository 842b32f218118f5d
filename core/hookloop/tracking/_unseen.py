"""Learns from the run folder what no launch has recorded.

A launch may have run without the plugin, or have been killed just after the run finished.
"""

import json
import secrets
from pathlib import Path

import attrs

from hookloop._config.problems import ConfigError
from hookloop.kit import lock_run_folder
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


def updated_records(run_dir: Path, folder: Path) -> list[Record]:
    """Brings the records in `folder` up to date. No launch may be writing there."""
    records, environment = read_records(folder), environment_of(run_dir)
    launched = (run_dir / "environment.json").stat().st_mtime
    first = Record(key=secrets.token_hex(8), started=launched, launch=0, environment="")
    last = records[-1] if records else first
    if last.environment != environment:
        ending = Ending(word="unfinished", time=launched)
        last = attrs.evolve(
            last, launch=next_launch(records), environment=environment, ending=ending
        )
    status = run_dir / "run.json"
    if (last.ending is None or last.ending.word == "unfinished") and _has_finished(status):
        last = attrs.evolve(last, ending=Ending(word="finished", time=status.stat().st_mtime))
    if [last] != records[-1:]:
        records[-1:] = [last]
        folder.mkdir(exist_ok=True)
        write_records(folder, records)
    return records


def _has_finished(status: Path) -> bool:
    try:
        return json.loads(status.read_bytes())["finished_at"] is not None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{status} is damaged. It must be as hookloop wrote it.") from None
