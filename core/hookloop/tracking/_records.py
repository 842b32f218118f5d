"""`runs.json`: the tracker runs that one run folder has had, oldest first."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import attrs
import cattrs

from hookloop._config.problems import ConfigError
from hookloop.kit import atomic_replace
from hookloop.tracking._connection import Outcome

FORMAT = 1
RECORDS, EVENTS, METRICS = "runs.json", "events.jsonl", "metrics.jsonl"
DESCRIPTIONS = ("config.yaml", "environment.json")


def key_of(*parts: object) -> str:
    """The same `parts` give the same key, so a launch that has lost its disk finds its run."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


@attrs.frozen(kw_only=True)
class Ending:
    """How a launch ended."""

    word: str
    """`run.ending`; "killed" if it could not say; "unfinished" if it was not asked."""
    time: float
    cause: str | None = None

    @property
    def outcome(self) -> Outcome:
        if self.word in ("finished", "stopped"):
            return "finished"
        return "failed" if self.word == "failed" else "interrupted"

    def __str__(self) -> str:
        return f"{self.word}: {self.cause}" if self.cause else self.word


@attrs.frozen(kw_only=True)
class Record:
    """One tracker run, and the latest launch that added to it."""

    key: str
    started: float
    parent: str | None = None
    origin: str | None = None

    launch: int
    """The time in milliseconds, but above that of every launch before it."""
    environment: str
    """A digest of that launch's environment.json. A launch without the plugin shows by it."""
    options: dict[str, Any] = attrs.field(factory=dict)
    maths: dict[str, str] | None = None
    """A digest of each entry of `run.maths`. None if no launch has trained with the plugin."""
    lengths: dict[str, float] = attrs.field(factory=dict)
    safe_step: int = 0
    """The step of the latest checkpoint that would survive the loss of the disk."""
    latest_rollback: int = 0
    """What the plugin that stores checkpoints said of that, if it knows."""
    ending: Ending | None = None


def next_launch(earlier: list[Record]) -> int:
    return max([time.time_ns() // 1_000_000, *(record.launch + 1 for record in earlier)])


def environment_of(run_dir: Path) -> str:
    return key_of((run_dir / "environment.json").read_bytes())


def is_latest_launch(run_dir: Path, folder: Path, record: Record) -> bool:
    """Whether the run folder's files are still those of the record's launch."""
    launches = [each.launch for each in read_records(folder)]
    try:
        return launches[-1:] == [record.launch] and environment_of(run_dir) == record.environment
    except FileNotFoundError:
        return False


def read_records(folder: Path) -> list[Record]:
    path = folder / RECORDS
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise ConfigError(f"{path} was written by a newer hookloop. Upgrade to open it.")
        return cattrs.structure(found["runs"], list[Record])
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError, cattrs.BaseValidationError):
        message = f"{path} is damaged. Remove it, and the run is sent anew as another tracker run."
        raise ConfigError(message) from None


def write_records(folder: Path, records: list[Record]) -> None:
    content = {"format": FORMAT, "runs": cattrs.unstructure(records)}
    with atomic_replace(folder / RECORDS) as draft:
        draft.write_text(json.dumps(content, indent=2, default=str) + "\n")


def was_sent(folder: Path, record: Record) -> bool:
    """Whether all of the record's launch has arrived, its ending too."""
    mark = _sent_mark(folder, record, record.ending.word if record.ending else "*")
    return any(mark.parent.glob(mark.name))


def mark_sent(folder: Path, record: Record, ending: Ending) -> None:
    mark = _sent_mark(folder, record, ending.word)
    mark.parent.mkdir(exist_ok=True)
    for earlier in mark.parent.glob(f"{record.key}-*"):
        earlier.unlink()
    mark.touch()


def _sent_mark(folder: Path, record: Record, ending: str) -> Path:
    return folder / "sent" / f"{record.key}-{record.launch}-{ending}"
