"""Sends one tracker run from the run folder, in as many rounds as that takes."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from hookloop.kit import lock_run_folder, read_config
from hookloop.tracking._connection import Connection, Step, TrackedRun
from hookloop.tracking._names import Names
from hookloop.tracking._records import (
    DESCRIPTIONS,
    EVENTS,
    METRICS,
    Ending,
    Record,
    key_of,
    mark_sent,
    read_records,
    was_sent,
)
from hookloop.tracking._steps import StepReader

if TYPE_CHECKING:
    from hookloop.tracking._plugin import Tracker

_STEPS_AT_ONCE = 500


class Transfer:
    """Owns the connection for one tracker run, and what has yet to go through it.

    After an error, the next call carries on where that one failed.
    """

    def __init__(
        self,
        tracker: Tracker,
        run_dir: Path,
        record: Record,
        *,
        is_latest: bool,
        warn: Callable[[str], object],
    ) -> None:
        self.record = record
        self.connection: Connection | None = None
        self._tracker = tracker
        self._run_dir = run_dir
        self._folder = folder = run_dir / tracker.folder_name
        self._is_latest = is_latest
        self._source = run_dir if is_latest else folder / record.key
        self._warn = warn
        self._renamed: dict[str, str] = {}
        self._reader = StepReader(
            metrics=self._source / METRICS,
            events=(folder if is_latest else self._source) / EVENTS,
            media=folder / "media",
            started=record.started,
            new_names=self._new_names,
        )
        self._unsent: dict[int, Step] = {}
        self._last_step: Step | None = None
        self._checkpoints: set[tuple[str, str]] = set()

    def _new_names(self) -> Names:
        return Names(self._tracker.fit_name, self._renamed)

    def connect(self, *, is_live: bool, has_ended: bool) -> Connection:
        if self.connection is None:
            self.connection = self._tracker.connect(self._describe(is_live, has_ended))
        return self.connection

    def _describe(self, is_live: bool, has_ended: bool) -> TrackedRun:
        record, files = self.record, [self._source / name for name in DESCRIPTIONS]
        sweep, sweep_key, trial = self._trial()
        name = self._tracker.name or self._run_dir.resolve().name
        return TrackedRun(
            key=record.key,
            name=f"{self._tracker.name}/{trial}" if trial and self._tracker.name else trial or name,
            dir=self._run_dir,
            started=record.started,
            launch=record.launch,
            is_live=is_live,
            has_ended=has_ended,
            parameters=self._new_names().flattened(read_config(self._source)),
            environment=self._new_names().flattened(json.loads(files[1].read_bytes())),
            files=files,
            renamed=self._renamed,
            parent=record.parent,
            origin=record.origin,
            sweep=sweep,
            sweep_key=sweep_key,
        )

    def _trial(self) -> tuple[str, str, str] | tuple[None, None, None]:
        """The sweep's name and key, and the trial's name, if the run is one."""
        path = self._run_dir / "trial.json"
        try:
            trial = json.loads(path.read_bytes())
            return str(trial["sweep"]), key_of("sweep", trial["sweep_id"]), str(trial["trial"])
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            self._warn(f"{path} is not as a sweep writes it, so the run is put in no group.")
        return None, None, None

    def catch_up(self, connection: Connection) -> None:
        """Sends what a launch that is still training has written so far."""
        self._send_steps(connection, is_growing=True)
        connection.flush()
        if self._tracker.checkpoints == "all":
            self._send_checkpoints(connection)

    def finish(self, connection: Connection, ending: Ending) -> None:
        """The ending goes before any files, since there may be no time for those."""
        self._send_steps(connection, is_growing=False)
        connection.end(ending.outcome, str(ending), ending.time)
        connection.flush()
        if self._tracker.checkpoints == "all" or ending.outcome == "finished":
            self._send_checkpoints(connection)
        connection.close()
        if count := self._reader.unreadable_rows:
            self._warn(f"{count} of the lines of {self._source / METRICS} could not be read.")
        if self._still_describes_folder():
            try:
                mark_sent(self._folder, self.record, ending)
            except OSError as error:
                self._warn(f"cannot write in {self._folder}: {error.strerror}.")
        else:
            self._warn(f"{self._run_dir} has gone or has another launch, so steps may be missing.")

    def killed(self) -> Ending:
        """The ending of a launch that left none, at the time of its last sign of life."""
        rows = self._source / METRICS
        return Ending(word="killed", time=rows.stat().st_mtime if rows.exists() else time.time())

    def _send_steps(self, connection: Connection, *, is_growing: bool) -> None:
        steps = self._reader.read(is_growing=is_growing)
        news = (step for step in steps if (step.metrics or step.media) and step != self._last_step)
        while True:
            for step in itertools.islice(news, _STEPS_AT_ONCE - len(self._unsent)):
                self._unsent[step.step] = step
            if not self._unsent or not self._still_describes_folder():
                return
            connection.add_steps(batch := list(self._unsent.values()))
            self._unsent, self._last_step = {}, batch[-1]

    def _still_describes_folder(self) -> bool:
        """A later launch replaces the record before it writes a row, which may be another run's."""
        launches = [record.launch for record in read_records(self._folder)]
        return not self._is_latest or launches[-1:] == [self.record.launch]

    def _send_checkpoints(self, connection: Connection) -> None:
        if self._tracker.checkpoints == "none" or not self._is_latest:
            return
        found = self._run_dir.glob("checkpoints/step-*")
        folders = sorted(each for each in found if each.name.removeprefix("step-").isdecimal())
        for folder in folders[-1:] if self._tracker.checkpoints == "last" else folders:
            try:
                self._send_checkpoint(connection, folder)
            except OSError:
                if folder.exists():  # Otherwise the run has pruned it.
                    raise

    def _send_checkpoint(self, connection: Connection, folder: Path) -> None:
        version = _version(folder)
        if (folder.name, version) not in self._checkpoints and self._still_describes_folder():
            with _held(folder, self._folder) as held:
                if _version(held) == version:  # Otherwise it is being removed or replaced.
                    connection.add_checkpoint(held, version)
                    self._checkpoints.add((folder.name, version))


def _version(checkpoint: Path) -> str:
    """It changes if the step is saved again, or gains final weights."""
    return key_of(*(file.read_bytes() for file in sorted(checkpoint.rglob("SHA256SUMS"))))


@contextmanager
def _held(checkpoint: Path, folder: Path) -> Iterator[Path]:
    """A copy made of hard links, which lasts through an upload however the run prunes."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # The checkpoints may be on another disk.
            os.symlink(os.path.realpath(source, strict=True), target)

    for left_by_a_kill in folder.glob(".upload-*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=folder) as scratch:
        yield shutil.copytree(checkpoint, Path(scratch, checkpoint.name), copy_function=link)


def lock_for_sending(folder: Path) -> IO[str]:
    """Two senders at once could both find that a step is missing. Raises `ConfigError` if taken."""
    for each in (folder, folder / ".sending"):  # A run folder that has gone must stay gone.
        each.mkdir(exist_ok=True)
    return lock_run_folder(folder / ".sending")


def unsent_parents(folder: Path, records: list[Record], *, again: bool = False) -> list[Record]:
    kept = [record for record in records[:-1] if (folder / record.key).is_dir()]
    return [record for record in kept if again or not was_sent(folder, record)]
