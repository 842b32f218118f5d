"""Decides whether a launch carries its tracker run on, or branches from it.

A tracker cannot take a point back. After a kill that does no harm, since the steps that are made
again come out as they did. Where they may not, the launch needs a tracker run of its own.
"""

from __future__ import annotations

import json
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from hookloop._config.problems import ConfigError
from hookloop.kit import atomic_replace
from hookloop.kit._reader import parse_row
from hookloop.tracking._records import (
    DESCRIPTIONS,
    EVENTS,
    METRICS,
    Record,
    environment_of,
    key_of,
    next_launch,
    read_records,
)

if TYPE_CHECKING:
    from hookloop import Run

_DISK_NOTE = ".disk.json"


def note_disk(folder: Path, launch: int, saved_step: int) -> None:
    """Writes what holds only for this disk. The file is hidden, so it goes to no `remote`."""
    note = {"launch": launch, "folder": str(folder.resolve()), "saved_step": saved_step}
    with atomic_replace(folder / _DISK_NOTE, fsync=False, sole_writer=True) as draft:
        draft.write_text(json.dumps(note))


def _disk_note(folder: Path, launch: int) -> tuple[Path, int]:
    """Where `folder` was during `launch`, and the step of that launch's latest checkpoint."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads((folder / _DISK_NOTE).read_bytes())
        if note["launch"] == launch:
            return Path(note["folder"]), int(note["saved_step"])
    return folder, 0


def is_copy(folder: Path, last: Record) -> bool:
    """Whether the folder in which `last` was launched is another one, and still has its run."""
    former_place, _ = _disk_note(folder, last.launch)
    with suppress(OSError, ConfigError):
        keys = [record.key for record in read_records(former_place)]
        return last.key in keys and not former_place.samefile(folder)
    return False


def record_for(run: Run, folder: Path, earlier: list[Record], options: dict[str, Any]) -> Record:
    """The record of the launch that is about to train. `folder` is the tracker's."""
    lengths = {unit: getattr(run.config.train, unit) for unit in ("steps", "epochs", "tokens")}
    new = Record(
        key=secrets.token_hex(8),
        started=time.time(),
        launch=next_launch(earlier),
        environment=environment_of(run.dir),
        options=options,
        maths={name: key_of(value) for name, value in run.maths.items()},
        lengths={unit: length for unit, length in lengths.items() if length is not None},
        safe_step=run.step,
        latest_rollback=max(getattr(each, "latest_rollback", 0) for each in run.plugins.values()),
    )
    if not earlier:
        # A job that loses its disk before the first upload gets only this id back from `remote`.
        run_id = run.dir / "checkpoints" / ".run-id"
        if run.step == 0 and run_id.exists():
            return attrs.evolve(new, key=key_of(run_id.read_bytes(), new.maths, new.lengths))
        return new

    last = earlier[-1]
    former_place, saved_step = _disk_note(folder, last.launch)
    if is_copy(folder, last):
        origin = f"in a copy of {former_place.parent}, at step {run.step}"
        return attrs.evolve(new, parent=last.key, origin=origin)
    if run.step == 0 and last.maths is None and last.ending and last.ending.word == "failed":
        origin = "after a failed start"  # The config has likely been mended since.
    elif changed := _changes(last, new):
        origin = f"after a change of {', '.join(changed)} at step {run.step}"
    elif run.step < max(last.safe_step, saved_step) or new.latest_rollback > last.latest_rollback:
        origin = f"after a rollback to step {run.step}"
    else:
        kept = {name: getattr(last, name) for name in ("key", "started", "parent", "origin")}
        return attrs.evolve(new, **kept)
    key = key_of(last.key, last.launch, run.step, new.maths, new.lengths)
    return attrs.evolve(new, key=key, parent=last.key, origin=origin)


def _changes(old: Record, new: Record) -> list[str]:
    """What a resume takes for changed maths, but compared with the last launch.

    The checkpoint cannot tell: it stays as it was if a launch with new maths is killed early.
    """
    if old.maths is None or new.maths is None:
        return []
    changed = {name for name, _ in old.maths.items() ^ new.maths.items()}
    shorter = {unit for unit, n in new.lengths.items() if n < old.lengths.get(unit, n + 1)}
    return sorted(changed | {f"train.{unit}" for unit in shorter})


def keep_parent(run: Run, folder: Path, parent: Record) -> None:
    """Copies the files of `parent` as its last launch left them, since they may not be sent yet."""
    # This launch has just moved the last one's files aside, with the rows from `run.step` on.
    moved = run.dir.glob(f"earlier/*/{DESCRIPTIONS[0]}")
    aside = max(moved, key=lambda file: (file.stat().st_mtime_ns, file), default=None)
    if aside is None or (folder / parent.key).exists():
        return
    with atomic_replace(folder / parent.key, sole_writer=True) as kept:
        kept.mkdir()
        for file in (folder / EVENTS, *(aside.with_name(name) for name in DESCRIPTIONS)):
            with suppress(FileNotFoundError):
                shutil.copy(file, kept)
        with (kept / METRICS).open("wb") as rows, (run.dir / METRICS).open("rb") as shared:
            rows.writelines(x for x in shared if (row := parse_row(x)) and row["step"] < run.step)
            with suppress(FileNotFoundError), aside.with_name(METRICS).open("rb") as cut:
                shutil.copyfileobj(cut, rows)
