"""The event files of a run, in which each tag has each step once, over any number of launches.

TensorBoard's fast reader ignores the marker that withdraws steps, so a launch cuts them out of
the files. It writes the marker too, for a Python reader that had loaded them by then.
"""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from pathlib import Path

from hookloop.kit import LogFile
from hookloop_tensorboard._protos import Event, SessionLog, Summary
from hookloop_tensorboard._tfrecord import framed, read

FILE_SIZE = 32 << 20
"""The size at which a new file begins, which bounds how much a resume has to read."""


class EventLog:
    """Owns the open event file, and the tags that the current step has been given so far."""

    def __init__(self, folder: Path, may_write: Callable[[], bool]) -> None:
        self._folder = folder
        self._may_write = may_write
        self._file: LogFile | None = None
        self._size = 0
        self._step = 0
        self._tags: set[str] = set()

    def begin(self, step: int, kept: Collection[str], about: Iterable[Summary.Value]) -> None:
        """Withdraws all that came after the checkpoint, which had the tags `kept` at its `step`.

        `about` describes the launch, and replaces the last one's: readers would keep the first
        hyperparameters that they met.
        """
        if not self._may_write():
            return
        self._folder.mkdir(exist_ok=True)
        replaced = self._files("launch")
        cuts, at_step = self._find(step)

        now = time.time()
        with closing(self._create(self._new_path("launch"))) as file:
            marker = SessionLog(status=SessionLog.START)
            file.append(framed(Event(wall_time=now, step=step, session_log=marker)))
            file.append(framed(Event(wall_time=now, step=step, summary=Summary(value=about))))

        # The marker withdraws whole steps, so the checkpoint's own step is written again. That copy
        # reaches the disk before the original is cut. If a kill in between leaves both, `write`
        # drops the duplicates in the next launch.
        first = self._new_path("steps")
        self._file, self._step = self._create(first), step
        for event in at_step:
            self.write(step, (v for v in event.summary.value if v.tag in kept), event.wall_time)
        if cuts:
            with first.open("rb") as written:
                os.fsync(written.fileno())
        for path, offset in cuts:
            self._cut(path, offset)
        for path in replaced:
            path.unlink()

    def write(self, step: int, values: Iterable[Summary.Value], when: float | None = None) -> None:
        """Writes one event, of the values whose tags this step lacks, at once if there is room."""
        if self._file is None:  # The run folder was lost before training began.
            return
        if step != self._step:
            self._step, self._tags = step, set()
        event = Event(wall_time=when or time.time(), step=step)
        for value in values:
            if value.tag not in self._tags:
                self._tags.add(value.tag)
                event.summary.value.append(value)
        if event.summary.value:
            if self._size > FILE_SIZE and self._file.flush():
                self._file.close()
                self._file, self._size = self._create(self._new_path("steps")), 0
            record = framed(event)
            self._file.append(record)
            self._size += len(record)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def tags_at(self, step: int) -> list[str]:
        return sorted(self._tags) if step == self._step else []

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _files(self, kind: str) -> list[Path]:
        return sorted(self._folder.glob(f"events.out.tfevents.[0-9]*.hookloop.{kind}"))

    def _new_path(self, kind: str) -> Path:
        # Readers take the files in the order of their names, and another node's clock may lag.
        stamps = (int(path.name.split(".")[3]) + 1 for path in self._files("*"))
        stamp = max([time.time_ns(), *stamps])
        return self._folder / f"events.out.tfevents.{stamp}.hookloop.{kind}"

    def _create(self, path: Path) -> LogFile:
        file = LogFile(path, self._may_write, lines=False)
        file.append(framed(Event(wall_time=time.time(), file_version="brain.Event:2")))
        return file

    def _find(self, step: int) -> tuple[list[tuple[Path, int]], list[Event]]:
        """Where `step` begins in each file that reaches it, newest first, and its events."""
        cuts: list[tuple[Path, int]] = []
        at_step: list[Event] = []
        for path in reversed(self._files("steps")):
            offset, has_earlier, found = 0, False, []
            with path.open("rb") as file:
                for event, end in read(file):
                    if event.step > step:
                        break
                    if event.step == step and event.HasField("summary"):
                        found.append(event)
                    elif not found:
                        offset, has_earlier = end, event.HasField("summary")
            at_step[:0] = found
            if offset < path.stat().st_size:
                cuts.append((path, offset))
            if has_earlier:
                break
        return cuts, at_step

    def _cut(self, path: Path, offset: int) -> None:
        # With "tfevents" in its name, the copy would show as a second run.
        aside = self._folder / "discarded" / f"{time.time_ns()}.records"
        aside.parent.mkdir(exist_ok=True)
        with path.open("r+b") as file, aside.open("xb") as copy:
            file.seek(offset)
            shutil.copyfileobj(file, copy)
            file.truncate(offset)  # even if it is now empty: a reader may have the file open
