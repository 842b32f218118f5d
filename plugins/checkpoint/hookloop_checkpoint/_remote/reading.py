"""Reading a prefix without changing it, for the commands and for `init_from`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from hookloop import ConfigError
from hookloop_checkpoint._format import FINAL, SUMS, write_sums
from hookloop_checkpoint._policy import steps_named
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.logs import fetch_logs
from hookloop_checkpoint._remote.parts import Downloader, PrunedError
from hookloop_checkpoint._remote.prefix import MANIFESTS, PARTS, read_prefix
from hookloop_checkpoint._remote.records import RunManifest, StoredCheckpoint
from hookloop_checkpoint._remote.storage import is_url
from hookloop_checkpoint._store import CheckpointStore, first_intact

T = TypeVar("T")
Location = str | os.PathLike[str]

TIMEOUT = 60.0
_TRIES_BESIDE_A_JOB = 5


def is_prefix(location: Location) -> bool:
    """Whether it is a URL, or a folder that serves as a prefix."""
    return is_url(location) or all(Path(location, name).is_dir() for name in (MANIFESTS, PARTS))


def connect(location: Location) -> closing[Client]:
    return closing(Client(location, TIMEOUT))


def read_run(client: Client) -> RunManifest:
    if (manifest := read_prefix(client)).run is None:
        raise ConfigError(f"{client.url} holds no run. Name a run's plugins.checkpoint.remote.")
    return manifest


def despite_pruning(read: Callable[[], T]) -> T:
    """Calls `read` again if a running job has removed what it was reading."""
    for _ in range(_TRIES_BESIDE_A_JOB - 1):
        try:
            return read()
        except PrunedError:
            continue
    return read()


def candidates(manifest: RunManifest, which: int | str, url: str) -> Sequence[StoredCheckpoint]:
    """Those that answer to `which`. A step that has only been set aside can be named too."""
    aside = [each for each in reversed(manifest.set_aside) if each.manifest.step == which]
    by_step = {each.manifest.step: each for each in manifest.checkpoints}
    if aside and which not in by_step:
        return aside
    if not by_step:
        raise ConfigError(f"{url} has no checkpoint yet.")
    names = {step: f"step {step} at {url}" for step in by_step}
    return [by_step[step] for step in steps_named(which, names, manifest.manifests, url)]


@contextmanager
def local_copy(location: Location, which: int | str) -> Iterator[tuple[Path, int | str]]:
    """A folder to open in the place of `location`, and what to call the checkpoint there.

    For a prefix it is a temporary run folder, with the config and the chosen checkpoint.
    """
    if not is_prefix(location):
        yield Path(location), which
        return
    with tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        with connect(location) as client:
            step = despite_pruning(lambda: _download(client, which, Path(scratch)))
        yield Path(scratch), step


def _download(client: Client, which: int | str, run_dir: Path) -> int:
    manifest, downloader = read_run(client), Downloader(client)

    def fetch_into(folder: Path, stored: StoredCheckpoint) -> None:
        files = downloader.files_of(stored)
        for name, file in files.items():
            downloader.fetch(file, folder / name)
        write_sums(folder / SUMS, {name: file.sha256 for name, file in files.items()})

    def fetch(stored: StoredCheckpoint) -> Path:
        fetch_into(folder := CheckpointStore(run_dir).folder_of(stored.manifest.step), stored)
        return folder

    config = {name: file for name, file in manifest.logs.items() if name == "config.yaml"}
    fetch_logs(downloader, config, run_dir)
    chosen, folder = first_intact(candidates(manifest, which, client.url), fetch)
    if chosen.final and which != "best":  # The score was measured on the trained weights.
        fetch_into(folder / FINAL, chosen.final)
    return chosen.manifest.step


@contextmanager
def logs_of(location: Location) -> Iterator[Path]:
    """Yields a run folder with all but the checkpoints, as in `with logs_of(url) as folder:`.

    For a URL, or a folder that serves as a prefix, that is a temporary copy. Any other path is
    yielded as it is. Nothing is changed at `location`, so the run may still be going.
    """
    if not is_prefix(location):
        yield Path(location)
        return
    with connect(location) as client, tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        downloader = Downloader(client)
        despite_pruning(lambda: fetch_logs(downloader, read_run(client).logs, Path(scratch)))
        yield Path(scratch)
