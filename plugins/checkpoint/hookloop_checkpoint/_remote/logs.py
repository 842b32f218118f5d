"""The files of a run folder that are no checkpoints: metrics, TensorBoard, telemetry and so on."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import CheckpointError
from hookloop_checkpoint._remote.client import Client, in_parallel
from hookloop_checkpoint._remote.parts import Downloader, checksum_of, upload_file
from hookloop_checkpoint._remote.records import Files, RunManifest, StoredFile

if TYPE_CHECKING:  # It imports torch, which listing checkpoints does without.
    from hookloop import Run

logger = logging.getLogger("hookloop.checkpoint")

STATUS = "run.json"

_CORES_OWN = re.compile(
    r"config\.yaml|environment\.json|metrics\.jsonl|warnings(-rank-[0-9]+)?\.jsonl|earlier|ranks"
)

_Stamp = tuple[int, int, int]


def read_status(run_dir: Path) -> dict[str, Any]:
    status: dict[str, Any] = json.loads((run_dir / STATUS).read_bytes())
    return status


def _scan(run_dir: Path) -> Iterator[tuple[str, _Stamp]]:
    """Each plain file's name, and what changes when it does. Hidden ones are locks and drafts."""
    for parent, folders, names in os.walk(run_dir):
        left_out = ("checkpoints", STATUS) if Path(parent) == run_dir else ()
        folders[:] = [name for name in folders if name[0] != "." and name not in left_out]
        for path in (Path(parent, name) for name in names if name[0] != "."):
            with suppress(FileNotFoundError):
                if path.name not in left_out and path.is_file() and not path.is_symlink():
                    stat = path.stat()
                    stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
                    yield path.relative_to(run_dir).as_posix(), stamp


def _ownership(run: Run) -> Callable[[str], bool]:
    """Tells by its name whether a file in the run folder is surely the run's.

    A folder that had files before the run did may have data sets or secrets among them.
    """
    is_shared = read_status(run.dir)["shared"]
    plugins = {name: each for name, each in run.plugins.items() if name != "task"}
    folders = {*plugins, *(type(each).__name__.lower() for each in plugins.values())}

    def is_runs_own(name: str) -> bool:
        top = name.partition("/")[0]
        return not is_shared or top in folders or bool(_CORES_OWN.fullmatch(top))

    return is_runs_own


class LogMirror:
    """Owns the record of which of one folder's logs have changed, and uploads those.

    A part is named for its checksum, so of a file that grows only the last part is sent again.
    """

    def __init__(self, client: Client, run: Run) -> None:
        self._client = client
        self._dir = run.dir
        self._is_first_node = run.rank == 0
        self._at_start = dict(_scan(run.dir))
        self._is_runs_own = _ownership(run)
        self._uploaded: dict[str, tuple[_Stamp, StoredFile]] = {}

    def send(self, published: Files, folder: str, sent: dict[str, str]) -> Files:
        """Uploads into `folder` the parts that are neither `published` nor among the `sent`."""
        keys = {checksum: key for file in published.values() for key, checksum in file.parts}
        sent.update((key, checksum) for checksum, key in keys.items())

        def key_of(_number: int, checksum: str) -> str:
            return keys.get(checksum, f"{folder}/{checksum}")

        def send_file(found: tuple[str, _Stamp]) -> None:
            name, stamp = found
            self._uploaded.pop(name, None)
            with suppress(FileNotFoundError, PermissionError):  # Only the local file raises these.
                stored = upload_file(self._client, self._dir / name, key_of, sent)
                self._uploaded[name] = stamp, stored

        found = {n: stamp for n, stamp in _scan(self._dir) if self._is_ours(n, stamp, published)}
        stale = [(n, s) for n, s in found.items() if self._uploaded.get(n) != (s, published.get(n))]
        in_parallel(send_file, stale)
        return {name: self._uploaded[name][1] for name in found if name in self._uploaded}

    def _is_ours(self, name: str, stamp: _Stamp, published: Files) -> bool:
        has_changed = self._at_start.get(name) != stamp
        if self._is_first_node:
            return has_changed or self._is_runs_own(name) or name in published
        return has_changed and not name.startswith("ranks/")  # The first node has all of that.


def fetch_logs(downloader: Downloader, logs: Files, folder: Path) -> None:
    """Fetches those that `folder` lacks, and the warnings that another node has added to."""

    def is_wanted(name: str) -> bool:
        if name.startswith("warnings-rank-") and (folder / name).is_file():
            return (folder / name).stat().st_size < logs[name].size
        return not os.path.lexists(folder / name)

    def fetch(name: str) -> None:
        try:
            downloader.fetch(logs[name], folder / name)
        except CheckpointError as error:
            kept = name.endswith(".jsonl") and _salvage(downloader, logs[name], folder / name)
            logger.warning("%s %s is lost: %s", "part of" if kept else "the file", name, error)

    in_parallel(fetch, list(filter(is_wanted, logs)))


def _salvage(downloader: Downloader, stored: StoredFile, path: Path) -> bool:
    """Keeps the parts that are whole, since a reader of lines skips one that is torn."""
    with atomic_replace(path, sole_writer=True) as draft, draft.open("wb") as file:
        for number in range(len(stored.parts)):
            with suppress(CheckpointError):
                file.write(downloader.part(stored, number))
        return file.tell() > 0


def replace_logs(downloader: Downloader, manifest: RunManifest, run: Run) -> None:
    """Makes the folder's logs those of `manifest`. What it had instead goes to `earlier/`."""
    run_dir, is_runs_own = run.dir, _ownership(run)
    logs, aside = manifest.logs, run_dir / "earlier" / f"superseded-{manifest.number}"
    homes = {name.partition("/")[0] for name in logs} - {"earlier"}
    for name, _ in list(_scan(run_dir)):
        if name in logs:
            is_stale = checksum_of(run_dir / name) != logs[name].sha256
        else:  # The events of a branch that was given up would show among the run's.
            is_stale = name.partition("/")[0] in homes and is_runs_own(name)
        # Any other file at the top may be one that is open, such as the job's redirected output.
        if is_stale and ("/" in name or _CORES_OWN.fullmatch(name)):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (run_dir / name).replace(aside / name)
            with suppress(OSError):
                os.removedirs((run_dir / name).parent)  # It stops at a folder that has files.
    fetch_logs(downloader, logs, run_dir)
    status = read_status(run_dir) | {"finished_at": manifest.finished_at}
    with atomic_replace(run_dir / STATUS, sole_writer=True) as draft:
        draft.write_text(json.dumps(status) + "\n")
