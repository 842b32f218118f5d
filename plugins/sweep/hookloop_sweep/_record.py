"""sweep.json: the trials of a sweep, and what has become of each."""

import json
import math
import os
import platform
from pathlib import Path
from typing import Any, Literal

import attrs

from hookloop import ConfigError
from hookloop.kit import atomic_replace, read_metrics

FORMAT = 1
RECORD_FILE = "sweep.json"
SEED = "run.seed"

Point = dict[str, str]
"""Values by dotted key, each spelt as in an override."""
State = Literal["waiting", "running", "paused", "finished", "pruned", "skipped", "failed"]


@attrs.define(kw_only=True, eq=False)
class Trial:
    """Owns what the sweep knows of one run. Its metrics stay in the run's own folder."""

    name: str
    options: Point
    state: State = "waiting"
    cause: str = ""
    """Why it has failed."""
    seconds: float = 0.0
    maths: dict[str, Any] = attrs.field(factory=dict)
    """What shaped its result when it last started."""
    digest: str = ""
    """Of its whole config. It finds the trial again when other options are varied."""
    listed: bool = True
    """Whether it is part of the latest command's sweep."""
    curve: dict[int, float] = attrs.field(init=False, factory=dict)
    """The sweep's metric by step."""

    @property
    def setting(self) -> Point:
        return {key: text for key, text in self.options.items() if key != SEED}


def identity(point: Point) -> frozenset[tuple[str, str]]:
    return frozenset(point.items())


@attrs.define(kw_only=True, eq=False)
class Record:
    """Owns a sweep's folder: its list of trials, and how they are scored."""

    folder: Path
    id: str
    search: str = "grid"
    metric: str = ""
    mode: str = "min"
    score: str = "best"
    pruning_rules: str = ""
    host: str = ""
    pid: int = 0
    """With `host`, the process of the latest command."""
    trials: list[Trial] = attrs.field(factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / RECORD_FILE
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") > FORMAT:
                raise ConfigError(f"{path} was written by a newer hookloop-sweep. Upgrade.")
            trials = [Trial(**trial) for trial in stored.pop("trials")]
            return cls(folder=folder, trials=trials, **stored)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{path} cannot be read ({type(error).__name__}: {error}). It must be as "
                "`hookloop sweep` wrote it."
            ) from None

    def save(self) -> None:
        self.host, self.pid = platform.node(), os.getpid()
        stored = attrs.asdict(self, filter=lambda field, _: field.init and field.name != "folder")
        write(self.folder / RECORD_FILE, json.dumps({"format": FORMAT, **stored}, indent=1) + "\n")

    def is_abandoned(self) -> bool:
        """Whether the latest command is known to have ended. One on another host is not."""
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return self.host == platform.node()
        except PermissionError:
            pass
        return False

    @property
    def listed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.listed]

    def run_dir(self, trial: Trial) -> Path:
        return self.folder / trial.name

    def log(self, trial: Trial) -> Path:
        """It is outside the run's folder, whose files a launch may move or fetch from elsewhere."""
        return self.folder / "logs" / f"{trial.name}.log"

    def status(self, trial: Trial) -> dict[str, Any]:
        """The run's own run.json, or nothing before its first launch."""
        try:
            status: dict[str, Any] = json.loads((self.run_dir(trial) / "run.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return status

    def read_curve(self, trial: Trial, metric: str) -> dict[int, float]:
        """The validation before the first step is left out, since it is no result of training."""
        rows = read_metrics(self.run_dir(trial))
        return {int(row["step"]): row[metric] for row in rows if row["step"] and metric in row}

    def scored_step(self, trial: Trial) -> int | None:
        """The step whose value is the trial's score. A NaN is the best only if all values are."""
        finite = [step for step, value in trial.curve.items() if math.isfinite(value)]
        if self.score == "last" or not finite:
            return max(trial.curve, default=None)
        return min(finite, key=lambda step: self.badness(trial.curve[step]))

    def score_of(self, trial: Trial) -> float | None:
        step = self.scored_step(trial)
        return None if step is None else trial.curve[step]

    def badness(self, score: float | None) -> float:
        """A key that sorts the best score first, and last those that are missing or not finite."""
        if score is None or not math.isfinite(score):
            return math.inf
        return -score if self.mode == "max" else score


def write(path: Path, text: str) -> None:
    with atomic_replace(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
