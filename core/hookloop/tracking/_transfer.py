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
from typing import IO, TYPE_CHECKING, Any

from hookloop._config.writer import to_yaml
from hookloop.kit import lock_run_folder, read_config
from hookloop.tracking._connection import Step, TrackedRun
from hookloop.tracking._names import Names
from hookloop.tracking._records import (
    EVENTS,
    METRICS,
    Ending,
    Record,
    is_latest_launch,
    key_of,
    mark_sent,
    was_sent,
)
from hookloop.tracking._secrets import Secrets
from hookloop.tracking._steps import StepReader

if TYPE_CHECKING:
    from hookloop.tracking._plugin import Tracker

_STEPS_AT_ONCE = 500


class Transfer:
    """Owns one connection to one tracker run, and what has yet to go through it.

    It is of no use after an error. A new one finds out what the tracker lacks.
    """

    def __init__(
        self,
        tracker: Tracker,
        run_dir: Path,
        record: Record,
        *,
        is_latest: bool,
        is_live: bool = False,
        has_ended: bool = True,
        warn: Callable[[str], object],
    ) -> None:
        self._record = record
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
        self._last_step: Step | None = None
        self._checkpoints: set[tuple[str, str]] = set()
        config = read_config(self._source)
        self._secrets = Secrets(config)
        self._connection = tracker.connect(self._describe(config, is_live, has_ended))

    @property
    def url(self) -> str:
        return self._connection.url

    def _new_names(self) -> Names:
        return Names(self._tracker.fit_name, self._renamed)

    def _describe(self, config: dict[str, Any], is_live: bool, has_ended: bool) -> TrackedRun:
        record, config = self._record, self._secrets.hidden(config)
        launched_with = json.loads((self._source / "environment.json").read_bytes())
        environment = self._secrets.hidden(launched_with)
        sweep, sweep_key, trial = self._trial()
        name = "/".join(filter(None, [self._tracker.name, trial])) or self._run_dir.resolve().name
        return TrackedRun(
            key=record.key,
            name=name,
            dir=self._run_dir,
            started=record.started,
            launch=record.launch,
            is_live=is_live,
            has_ended=has_ended,
            parameters=self._new_names().flattened(config),
            environment=self._new_names().flattened(environment),
            files={
                "config.yaml": to_yaml(config),
                "environment.json": f"{json.dumps(environment, indent=2)}\n",
            },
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

    def catch_up(self) -> None:
        """Sends what a launch that is still training has written so far."""
        self._send_steps(is_growing=True)
        self._connection.flush()
        if self._tracker.checkpoints == "all":
            self._send_checkpoints()

    def close(self) -> None:
        """Leaves a launch that is still training."""
        self._connection.close()

    def finish(self, ending: Ending | None) -> None:
        """The ending goes before any files, since there may be no time for those."""
        ending = ending or self._killed()
        self._send_steps(is_growing=False)
        self._connection.end(ending.outcome, self._secrets.hidden(str(ending)), ending.time)
        self._connection.flush()
        if self._tracker.checkpoints == "all" or ending.outcome == "finished":
            self._send_checkpoints()
        self._connection.close()
        if count := self._reader.unreadable_rows:
            self._warn(f"{count} of the lines of {self._source / METRICS} could not be read.")
        if self._still_describes_folder():
            try:
                mark_sent(self._folder, self._record, ending)
            except OSError as error:
                self._warn(f"cannot write in {self._folder}: {error.strerror}.")
        else:
            self._warn(f"{self._run_dir} has gone or has another launch, so steps may be missing.")

    def _killed(self) -> Ending:
        """The ending of a launch that left none, at the time of its last sign of life."""
        rows = self._source / METRICS
        return Ending(word="killed", time=rows.stat().st_mtime if rows.exists() else time.time())

    def _send_steps(self, *, is_growing: bool) -> None:
        steps = self._reader.read(is_growing=is_growing)
        news = (step for step in steps if (step.metrics or step.media) and step != self._last_step)
        while batch := list(itertools.islice(news, _STEPS_AT_ONCE)):
            if not self._still_describes_folder():
                return
            self._connection.add_steps(batch)
            self._last_step = batch[-1]

    def _still_describes_folder(self) -> bool:
        """A later launch describes itself before it writes a row, which may be another run's."""
        return not self._is_latest or is_latest_launch(self._run_dir, self._folder, self._record)

    def _send_checkpoints(self) -> None:
        if self._tracker.checkpoints == "none" or not self._is_latest:
            return
        found = self._run_dir.glob("checkpoints/step-*")
        folders = sorted(each for each in found if each.name.removeprefix("step-").isdecimal())
        for folder in folders[-1:] if self._tracker.checkpoints == "last" else folders:
            try:
                self._send_checkpoint(folder)
            except OSError:
                if folder.exists():  # Otherwise the run has pruned it.
                    raise

    def _send_checkpoint(self, folder: Path) -> None:
        version = _version(folder)
        if (folder.name, version) not in self._checkpoints and self._still_describes_folder():
            with _held(folder, self._folder) as held:
                if _version(held) == version:  # Otherwise it is being removed or replaced.
                    self._connection.add_checkpoint(held, version)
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
