"""What a launch writes for a tracker. It is all that the training loop waits for."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from hookloop._config.problems import ConfigError
from hookloop._metrics.log import cut_from
from hookloop.kit import LogFile, atomic_replace, lock_run_folder
from hookloop.tracking._lineage import is_copy, keep_parent, note_disk, record_for
from hookloop.tracking._records import EVENTS, Ending, read_records, write_records

if TYPE_CHECKING:
    from hookloop import Run

logger = logging.getLogger("hookloop.tracking")


class Journal:
    """Owns a tracker's folder during a launch: its records, its events and its media.

    An event says when a row of metrics.jsonl was written, or where a step's media is.
    """

    def __init__(self, run: Run, folder: Path, options: dict[str, Any]) -> None:
        self._folder = folder
        self._may_write = run.holds_dir
        self._has_failed = False
        folder.mkdir(exist_ok=True)
        self._earlier = read_records(folder)
        self.record = record_for(run, folder, self._earlier, options)
        if self._earlier and self._earlier[-1].key == self.record.key:
            self._earlier.pop()
        elif self._earlier:
            if is_copy(folder, self._earlier[-1]):
                self._earlier.clear()  # The original sends those, and may have gone on with them.
            else:
                keep_parent(run, folder, self._earlier[-1])
            logger.info("%s: a new tracker run starts %s", folder.name, self.record.origin)
        write_records(folder, [*self._earlier, self.record])
        note_disk(folder, self.record.launch, run.step)
        if (folder / EVENTS).exists():
            cut_from(folder / EVENTS, run.step + 1, keep_in=Path(os.devnull))

        self._resources = ExitStack()
        # By this lock a command tells a running job from a killed one. It holds it for an instant.
        with suppress(ConfigError):
            self._resources.enter_context(lock_run_folder(folder))
        self._events = LogFile(folder / EVENTS, run.holds_dir)
        self._resources.callback(self._events.close)
        self.add_event(run.step)  # Every row up to here may be sent.

    def add_event(self, step: int, **details: str) -> None:
        event = {"step": step, "time": round(time.time(), 3), **details}
        self._events.append(f"{json.dumps(event)}\n".encode())

    def add_media(self, step: int, name: str, kind: str, content: bytes, suffix: str) -> None:
        path = self._folder / "media" / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
        if self._may_write():
            with self._bearing_failure():
                path.parent.mkdir(exist_ok=True)
                with atomic_replace(path, fsync=False, sole_writer=True) as draft:
                    draft.write_bytes(content)
                self.add_event(step, name=name, kind=kind, file=path.name)

    def note_saved(self, step: int) -> None:
        if self._may_write():
            with self._bearing_failure():
                note_disk(self._folder, self.record.launch, step)

    def note_uploaded(self, step: int) -> None:
        self._update(safe_step=max(step, self.record.safe_step))

    def end(self, ending: Ending) -> None:
        with self._resources:
            self._update(ending=ending)

    def _update(self, **changes: Any) -> None:
        self.record = attrs.evolve(self.record, **changes)
        if self._may_write():
            with self._bearing_failure():
                write_records(self._folder, [*self._earlier, self.record])

    @contextmanager
    def _bearing_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                logger.warning(
                    "cannot write in %s: %s. Training goes on, but until there is room its media "
                    "does not reach the tracker.",
                    *(self._folder, error.strerror),
                )
