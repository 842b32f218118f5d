"""The run folder: one job at a time, and nothing of an earlier run is lost."""

import itertools
import json
import logging
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from hookloop._config.problems import ConfigError
from hookloop._distributed.launchers import find_sibling
from hookloop._loop.claim import CLAIM_FILE, Claim
from hookloop._metrics.log import MetricsLog, cut_from
from hookloop.kit import atomic_replace, lock_run_folder
from hookloop.kit._lock import LOCK_FILE

logger = logging.getLogger("hookloop")

FORMAT = 1

STATUS, _EARLIER, _METRICS = "run.json", "earlier", "metrics.jsonl"
_RECORDS = ("config.yaml", "environment.json")


def run_folder_of(config: Path) -> Path | None:
    """The run folder in which a launch wrote the file `config`, wherever that folder is today."""
    folder = config.resolve().parent
    if folder.parent.name == _EARLIER:
        folder = folder.parent.parent
    records = STATUS, "environment.json"
    is_record = config.resolve().name == "config.yaml"
    return folder if is_record and all((folder / name).is_file() for name in records) else None


class RunFolder:
    """Owns the lock and the claim on a run folder, its run.json and its metrics.jsonl."""

    def __init__(self, path: Path, *, resumable: bool) -> None:
        """Takes the folder. An earlier run that this launch cannot carry on moves to `earlier/`."""
        self.path = path
        self.claim = Claim(path, secrets.token_hex(16).encode())
        self._log: MetricsLog | None = None
        try:
            with ExitStack() as unless_taken:
                path.mkdir(parents=True, exist_ok=True)
                self._lock = unless_taken.enter_context(_lock(path))
                self._status, self.continues = self._take(resumable=resumable)
                # A copy that was made with hard links shares the old file with its original.
                (path / CLAIM_FILE).unlink(missing_ok=True)
                (path / CLAIM_FILE).write_bytes(self.claim.token)
                unless_taken.pop_all()
        except OSError as error:
            message = f"run.dir: cannot write in {path}: {error.strerror}. Choose another folder."
            raise ConfigError(message) from None

    def _take(self, *, resumable: bool) -> tuple[dict[str, Any], bool]:
        passed_over = LOCK_FILE, CLAIM_FILE, f".{STATUS}.new"
        found = [entry for entry in self.path.iterdir() if entry.name not in passed_over]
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

    def read_again(self) -> None:
        """A plugin may have filled the folder with a run that was kept somewhere else."""
        self._status = self._read_status() or self._status
        self.continues |= any((self.path / name).exists() for name in (*_RECORDS, _METRICS))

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
        self.claim.require()
        if self.continues:
            aside = self._new_aside()
            for name in _RECORDS:
                if (self.path / name).exists():
                    (aside / name).write_bytes((self.path / name).read_bytes())
            self._set_finished_at(None)
            if (self.path / _METRICS).exists():
                cut_from(self.path / _METRICS, step, aside / _METRICS)
        self._replace("config.yaml", config)
        self._replace("environment.json", json.dumps({"format": FORMAT, **environment}, indent=2))
        self._log = MetricsLog(self.path / _METRICS, self.claim.holds)

    def write_row(self, step: int, metrics: Mapping[str, float]) -> None:
        assert self._log is not None
        self._log.write(step, metrics)
        if not self._log.flush():  # The row waits for room, or the log has found the folder lost.
            self.claim.require()

    def flush(self) -> None:
        """Writes the rows that have been waiting for room."""
        if self._log is not None:
            self._log.flush()

    @property
    def finished_at(self) -> int | None:
        """The step at which the run ended, once the test split is scored too."""
        step: int | None = self._status["finished_at"]
        return step

    def mark_finished(self, step: int) -> None:
        self.claim.require()
        self.flush()
        try:
            self._set_finished_at(step)
        except OSError as error:  # A full disk must not cost the caller the trained model.
            logger.warning(
                "cannot write %s: %s. The run is finished, but the next launch will not know that.",
                self.path / STATUS,
                error.strerror,
            )

    def _set_finished_at(self, step: int | None) -> None:
        if step != self.finished_at:
            self._status["finished_at"] = step
            self._replace(STATUS, json.dumps(self._status))

    def close(self) -> None:
        with self._lock:
            if self._log is not None:
                self._log.close()


def _lock(path: Path) -> IO[str]:
    try:
        return lock_run_folder(path)
    except ConfigError as error:
        if (sibling := find_sibling()) is None or sibling.size == 1:
            raise
        raise ConfigError(
            f"{error} That job may be another of {sibling.launcher}'s {sibling.size} processes. "
            "For those to train together, start one for each device, and leave out --nproc and "
            "torchrun's --standalone, which keep to one node."
        ) from None
