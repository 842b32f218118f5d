"""The folder `telemetry/`: for each launch and rank, a log of spans and a summary.

A log only grows and a summary is replaced whole, so a kill at any instant leaves both readable.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop.kit import LogFile, atomic_replace

FORMAT = 1

Record = dict[str, Any]


def launch_folder(run_dir: Path, number: int) -> Path:
    return run_dir / "telemetry" / f"launch-{number}"


def launch_numbers(run_dir: Path) -> list[int]:
    names = (path.name.removeprefix("launch-") for path in run_dir.glob("telemetry/launch-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def replace(path: Path, text: str) -> None:
    # The loop waits for this, and a summary that a power cut has emptied is only left out.
    with atomic_replace(path, fsync=False) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def parse(text: bytes, source: Path) -> Record | None:
    """The record in `text`, or None if it is torn, as a kill or a power cut may leave it."""
    try:
        record: Record = json.loads(text)
        is_newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise ConfigError(
            f"{source} was written by a newer hookloop-telemetry. Upgrade to read it."
        )
    return record


def append(log: LogFile, records: Iterable[Record]) -> None:
    if lines := "".join(json.dumps({"format": FORMAT, **record}) + "\n" for record in records):
        log.append(lines.encode())
    else:
        log.flush()


def read(log: Path) -> list[Record]:
    lines = log.read_bytes().splitlines() if log.exists() else []
    return [record for line in lines if (record := parse(line, log))]


def saves_log(folder: Path) -> Path:
    """The log of how much step time each checkpoint holds.

    It is kept outside the checkpoints, where timings would make two equal states differ.
    """
    return folder / "saves.jsonl"


@attrs.frozen
class RankFiles:
    """The span log and the summary that one rank keeps for one launch."""

    folder: Path
    rank: int

    @property
    def log(self) -> Path:
        return self.folder / f"rank-{self.rank}.jsonl"

    @property
    def _summary(self) -> Path:
        return self.folder / f"rank-{self.rank}.json"

    def write_summary(self, summary: Record) -> None:
        replace(self._summary, json.dumps({"format": FORMAT, **summary}) + "\n")

    def summary(self) -> Record | None:
        return parse(self._summary.read_bytes(), self._summary) if self._summary.exists() else None

    def closed_spans(self) -> list[Record]:
        """A rank that was only slow to end, and was taken for killed, has the last word."""
        return list({span["id"]: span for span in read(self.log)}.values())

    def open_spans(self, outcome: str) -> list[Record]:
        """The spans that the rank never closed, each ending at the last time that it recorded."""
        summary = self.summary()
        if summary is None or not summary["open"]:
            return []
        closed = self.closed_spans()
        ids = {span["id"] for span in closed}
        end = max([summary["end_ns"], *(span["end_ns"] for span in closed)])
        spans = (span for span in reversed(summary["open"]) if span["id"] not in ids)
        return [span | {"end_ns": end, "outcome": outcome} for span in spans]


def ranks_of(folder: Path) -> Iterator[RankFiles]:
    names = (path.stem.removeprefix("rank-") for path in folder.glob("rank-*.json"))
    return (RankFiles(folder, rank) for rank in sorted(int(n) for n in names if n.isdecimal()))
