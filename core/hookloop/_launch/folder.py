"""The run folder: one job at a time, and nothing of an earlier run is lost."""

import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookloop._config.problems import ConfigError
from hookloop._metrics.log import MetricsLog, cut_from
from hookloop.kit import atomic_replace, lock_run_folder
from hookloop.kit._lock import LOCK_FILE

logger = logging.getLogger("hookloop")

FORMAT = 1

STATUS, _EARLIER, _METRICS = "run.json", "earlier", "metrics.jsonl"
_RECORDS = ("config.yaml", "environment.json")


class RunFolder:
    """Owns the lock on a run folder, its run.json and its metrics.jsonl."""

    def __init__(self, path: Path, *, resumable: bool) -> None:
        """Takes the folder. An earlier run that this launch cannot carry on moves to `earlier/`."""
        self.path = path
        self._log: MetricsLog | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = lock_run_folder(path)
        except OSError as error:
            message = f"run.dir: cannot write in {path}: {error.strerror}. Choose another folder."
            raise ConfigError(message) from None
        try:
            self._status, self.continues = self._claim(resumable=resumable)
        except BaseException:
            self._lock.close()
            raise

    def _claim(self, *, resumable: bool) -> tuple[dict[str, Any], bool]:
        found = [entry for entry in self.path.iterdir() if entry.name != LOCK_FILE]
        found = [entry for entry in found if entry.name != f".{STATUS}.new"]
        earlier = self._read_status()
        if earlier is None:
            if taken := {entry.name for entry in found} & {*_RECORDS, _METRICS}:
                raise self._refusal(f"has a {min(taken)} that hookloop did not write", "Move that")
        elif earlier["resumable"]:
            if not resumable:
                fix = "Declare the checkpoint plugin to carry it on"
                raise self._refusal("holds a run that is set up to resume", fix)
            return earlier, True
        elif earlier["shared"]:
            raise self._refusal("holds an earlier run among other files", "Clear it")
        elif moving := [entry for entry in found if entry.name not in (STATUS, _EARLIER)]:
            aside = self._new_aside()
            for entry in moving:
                entry.rename(aside / entry.name)
            logger.info("the earlier run in %s has moved to %s", self.path, aside)
        shared = earlier is None and bool(found)
        status = {"format": FORMAT, "resumable": resumable, "shared": shared, "finished_at": None}
        self._replace(STATUS, json.dumps(status))
        return status, False

    def _read_status(self) -> dict[str, Any] | None:
        try:
            status: dict[str, Any] = json.loads((self.path / STATUS).read_bytes())
            if status["format"] > FORMAT:
                raise self._refusal("was written by a newer hookloop", "Upgrade")
            return {key: status[key] for key in ("format", "resumable", "shared", "finished_at")}
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise self._refusal(f"has a {STATUS} that hookloop cannot read", "Move that") from None

    def _refusal(self, what: str, fix: str) -> ConfigError:
        return ConfigError(f"run.dir: {self.path} {what}. {fix}, or choose another folder.")

    def _new_aside(self) -> Path:
        folders = (self.path / _EARLIER / str(number) for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir(parents=True)
        return aside

    def _replace(self, name: str, text: str) -> None:
        with atomic_replace(self.path / name, sole_writer=True) as draft:
            draft.write_text(text.rstrip("\n") + "\n", encoding="utf-8")

    def begin(self, config: str, environment: Mapping[str, Any], step: int) -> None:
        """Records this launch. The last one's records, and its rows from `step` on, move aside."""
        if self.continues:
            aside = self._new_aside()
            for name in _RECORDS:
                if (self.path / name).exists():
                    (aside / name).write_bytes((self.path / name).read_bytes())
            self.finished_at = None
            if (self.path / _METRICS).exists():
                cut_from(self.path / _METRICS, step, aside / _METRICS)
        self._replace("config.yaml", config)
        self._replace("environment.json", json.dumps({"format": FORMAT, **environment}, indent=2))
        self._log = MetricsLog(self.path / _METRICS)

    def write_row(self, step: int, metrics: Mapping[str, float]) -> None:
        assert self._log is not None
        self._log.write(step, metrics)

    @property
    def finished_at(self) -> int | None:
        """The step at which the run ended, once the test split is scored too."""
        step: int | None = self._status["finished_at"]
        return step

    @finished_at.setter
    def finished_at(self, step: int | None) -> None:
        if step != self.finished_at:
            self._status["finished_at"] = step
            self._replace(STATUS, json.dumps(self._status))

    def close(self) -> None:
        with self._lock:
            if self._log is not None:
                self._log.close()
