"""A run's `checkpoints/` folder. A checkpoint is added or removed by rename, never in part."""

import itertools
import logging
import secrets
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from hookloop import ConfigError
from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import (
    FINAL,
    FOLDER_NAME,
    MANIFEST,
    SUMS,
    CheckpointError,
    Manifest,
    read_manifest,
    sync,
    write_file,
)
from hookloop_checkpoint._policy import by_score, steps_named, steps_to_keep

logger = logging.getLogger("hookloop.checkpoint")

T = TypeVar("T")
R = TypeVar("R")

_SCRATCH, _RUN_ID = ".scratch-", ".run-id"


def first_intact(
    choices: Sequence[T], check: Callable[[T], R], *, quiet: bool = False
) -> tuple[T, R]:
    """The first for which `check` raises no `CheckpointError`, and what that returned."""
    problems = []
    for choice in choices:
        try:
            result = check(choice)
        except CheckpointError as error:
            problems.append(str(error))
        else:
            for problem in () if quiet else problems:
                logger.warning("passing over a damaged checkpoint: %s", problem)
            return choice, result
    raise CheckpointError("\n  ".join(["no checkpoint to choose from is whole:", *problems]))


class CheckpointStore:
    """Owns the `checkpoints/` folder: it lists, publishes, prunes and sets aside checkpoints."""

    def __init__(self, run_dir: Path, holds_dir: Callable[[], bool] = lambda: True) -> None:
        """A job passes `run.holds_dir`, and the store then changes nothing in a lost folder."""
        self._holds_dir = holds_dir
        self.path = run_dir / "checkpoints"
        self.aside = self.path / "set-aside"

    def folders(self) -> dict[int, Path]:
        """Every checkpoint by its step, newest first, whole or not."""
        found: dict[int, Path] = {}
        # The entries are sorted, so `step-N.old` counts only if there is no `step-N`.
        for entry in self._entries():
            if match := FOLDER_NAME.fullmatch(entry.name):
                found.setdefault(int(match[1]), entry)
        return dict(sorted(found.items(), reverse=True))

    def _entries(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            # A link to a disk that is not mounted must not make the run start over.
            if self.path.is_symlink():
                raise
            return []

    def manifests(self) -> dict[int, Manifest]:
        """The manifests that can be read, by step, newest first."""
        found = {}
        for step, folder in self.folders().items():
            with suppress(CheckpointError, FileNotFoundError):  # A job may be pruning it.
                found[step] = read_manifest(folder)
        return found

    def by_score(self) -> list[int]:
        return by_score(self.manifests())

    def candidates(self, which: int | str) -> list[Path]:
        """The checkpoints that answer to "last", "best" or a step, in order of preference."""
        folders = self.folders()
        if not folders:
            raise ConfigError(f"{self.path.parent} has no checkpoint. Name a run folder that has.")
        return [folders[step] for step in steps_named(which, folders, self.manifests, self.path)]

    def owner(self) -> str | None:
        """The id of the run whose checkpoints are here, if any are."""
        with suppress(FileNotFoundError):
            if self.folders() and (run_id := (self.path / _RUN_ID).read_text(errors="replace")):
                return run_id
        return next((manifest.run for manifest in self.manifests().values()), None)

    # Only the process that holds the run folder's lock may call the methods below.

    def require_folder(self) -> None:
        if not self._holds_dir():
            raise FileNotFoundError(f"{self.path.parent} is no longer this job's folder")

    def scratch(self, name: str) -> Path:
        """A place for work under way, which the next launch clears."""
        return self.path / f"{_SCRATCH}{name}"

    def recover(self) -> None:
        """Finishes or undoes what a killed launch left half done."""
        self.require_folder()
        for entry in self._entries():
            if entry.name.startswith(_SCRATCH):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.suffix == ".old" and FOLDER_NAME.fullmatch(entry.name):
                self._finish_replacing(entry)

    def run_id(self) -> str:
        """A random id in each manifest, which tells this run's checkpoints from copied ones."""
        path = self.path / _RUN_ID
        if not path.exists() or not path.stat().st_size:
            self.require_folder()
            self.path.mkdir(exist_ok=True)
            write_file(path, [secrets.token_hex(8).encode()])
        return path.read_text(errors="replace")

    def adopt(self, run_id: str) -> None:
        """Makes this the folder of a run that began somewhere else."""
        self.require_folder()
        self.path.mkdir(exist_ok=True)
        with atomic_replace(self.path / _RUN_ID, sole_writer=True) as draft:
            draft.write_text(run_id)

    def folder_of(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def publish(self, written: Path, step: int) -> None:
        target = self.folder_of(step)
        old = target.with_suffix(".old")
        sync(written)
        self.require_folder()
        # No portable rename replaces a folder. The old one steps aside as `.old`, which readers
        # accept too.
        if target.exists():
            target.rename(old)
        written.rename(target)
        sync(self.path)
        sync(self.path.parent)
        if old.exists():
            self._finish_replacing(old)

    def publish_final(self, written: Path, step: int) -> None:
        """Puts final weights inside their checkpoint, so that they move and go with it."""
        folder = self.folder_of(step)
        if folder.is_symlink():
            raise OSError(f"{folder} is a link, so the final weights cannot go there. Copy it")
        sync(written)
        self.require_folder()
        written.rename(folder / FINAL)
        sync(folder)

    def discard_final(self, step: int) -> None:
        folder = self.folder_of(step)
        if (folder / FINAL).exists() and not folder.is_symlink():
            with suppress(FileNotFoundError):  # A save under way may be replacing the checkpoint.
                self._remove(folder / FINAL)

    def _finish_replacing(self, old: Path) -> None:
        if not old.with_suffix("").exists():
            old.rename(old.with_suffix(""))
        elif self._is_ours(old):
            self._remove(old)
        else:
            self.set_aside(old, "replaced")

    def prune(self, newest: int, best: int, spared: Collection[int] = ()) -> None:
        folders, manifests = self.folders(), self.manifests()
        ours = [step for step in manifests if self._is_ours(folders[step])]
        kept = steps_to_keep(manifests, newest, best, steps=list(folders), ours=ours)
        for step in ours:
            if step not in kept and step not in spared:
                self._remove(folders[step])

    def _is_ours(self, folder: Path) -> bool:
        """Whether this run wrote `folder` and all that is in it."""
        try:
            manifest = read_manifest(folder)
        except (CheckpointError, ConfigError):
            return False
        names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
        nothing_added = names <= {MANIFEST, SUMS, FINAL, *manifest.files()}
        return nothing_added and manifest.run == self.run_id() and not folder.is_symlink()

    def _remove(self, folder: Path) -> None:
        self.require_folder()
        doomed = folder.rename(self.scratch(secrets.token_hex(8)))
        sync(self.path)
        shutil.rmtree(doomed, ignore_errors=True)  # the next launch tries again

    def set_aside(self, folder: Path, reason: str) -> Path:
        self.require_folder()
        self.aside.mkdir(exist_ok=True)
        places = (self.aside / f"{folder.stem}-{reason}-{n}" for n in itertools.count(1))
        place = folder.rename(next(place for place in places if not place.exists()))
        sync(self.aside)
        sync(self.path)
        return place
