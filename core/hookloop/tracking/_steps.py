"""Follows a run's metrics and its tracker's events, and joins them step by step."""

import heapq
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hookloop.kit._reader import parse_row
from hookloop.tracking._connection import Step
from hookloop.tracking._names import Names


class _Line(NamedTuple):
    step: int
    log: "_Log"
    end: int
    entries: dict[str, Any]


class _Log:
    """Owns the place in a growing file up to which its lines are done with."""

    def __init__(self, path: Path, parse: Callable[[bytes], dict[str, Any] | None]) -> None:
        self.path = path
        self.done = 0
        self.unreadable: set[int] = set()
        """The offsets of the whole lines that could not be read."""
        self._parse = parse

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def lines(self, size: int) -> Iterator[_Line]:
        """Those that begin within the first `size` bytes."""
        if self.done >= size:
            return
        with self.path.open("rb") as file:
            end = file.seek(self.done)
            while end < size and (line := file.readline()):
                end += len(line)
                if (entries := self._parse(line)) is not None:
                    yield _Line(entries.pop("step"), self, end, entries)
                elif line.endswith(b"\n") and not line.isspace():
                    self.unreadable.add(end)


def _parse_event(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        event = json.loads(line)
        media = {key: str(event[key]) for key in ("name", "kind", "file") if "file" in event}
        return {"step": int(event["step"]), "time": float(event["time"]), **media}
    return None


class StepReader:
    """Owns the place that the sending of one tracker run has reached."""

    def __init__(
        self,
        *,
        metrics: Path,
        events: Path,
        media: Path,
        started: float,
        new_names: Callable[[], Names],
    ) -> None:
        self._rows, self._events = _Log(metrics, parse_row), _Log(events, _parse_event)
        self._media = media
        self._metric_names, self._media_names = new_names(), new_names()
        self._time = started

    @property
    def unreadable_rows(self) -> int:
        return len(self._rows.unreadable)

    def read(self, *, is_growing: bool) -> Iterator[Step]:
        """The steps from the last one that was read. That may have grown, so it comes again."""
        # A row is written before its event. So with the sizes taken in this order, both files are
        # whole up to the last event's step.
        events = self._events.lines(self._events.size())
        rows = self._rows.lines(self._rows.size())
        last_event = -1
        if is_growing:
            events = iter(listed := list(events))
            last_event = listed[-1].step if listed else last_event
        lines = heapq.merge(events, rows, key=lambda line: line.step)
        before: list[_Line] = []
        for step, group in itertools.groupby(lines, key=lambda line: line.step):
            if is_growing and step > last_event:
                return
            for line in before:
                line.log.done = line.end
            before = list(group)
            yield self._join(step, before)

    def _join(self, number: int, lines: list[_Line]) -> Step:
        if lines[0].log is self._events:  # A row from before the plugin was declared has no time.
            self._time = lines[0].entries["time"]
        step = Step(number, self._time)
        for _, log, _, entries in lines:
            if log is self._rows:
                step.metrics |= {self._metric_names[name]: x for name, x in entries.items()}
            elif "file" in entries and (file := self._media / Path(entries["file"]).name).is_file():
                step.media.setdefault((self._media_names[entries["name"]], entries["kind"]), file)
        return step
