"""One rank's share of a round of uploads: its files of each checkpoint, and its folder's logs."""

import logging
from pathlib import Path
from typing import Any

import attrs

from hookloop_checkpoint._format import FINAL, SUMS, CheckpointError, read_sums
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.inventory import Inventory, manifest_in, upload_name
from hookloop_checkpoint._remote.logs import LogMirror
from hookloop_checkpoint._remote.parts import upload_file
from hookloop_checkpoint._remote.prefix import launch_folder
from hookloop_checkpoint._remote.records import Files, RunManifest, StoredFile, files_from
from hookloop_checkpoint._store import CheckpointStore

logger = logging.getLogger("hookloop.checkpoint")


@attrs.frozen
class Upload:
    """A checkpoint, or its final weights, that a round is to upload."""

    name: str
    step: int
    is_final: bool


@attrs.frozen
class Report:
    """What one rank has uploaded in a round."""

    files: dict[str, Files]
    """By upload name."""
    gone: dict[str, str]
    """By upload name, why this rank cannot give its part."""
    logs: Files

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Report":
        files = {name: files_from(each) for name, each in record["files"].items()}
        return cls(files, record["gone"], files_from(record["logs"]))


class Share:
    """Owns the record of what this rank has sent, so that a failed round is not begun again."""

    def __init__(
        self,
        client: Client,
        store: CheckpointStore,
        inventory: Inventory,
        logs: LogMirror | None,
        *,
        rank: int,
        launch: int,
    ) -> None:
        """Only the first rank of those that share a folder has its `logs`."""
        self.logs = logs
        self.in_use: frozenset[int] = frozenset()
        """The steps of the round under way, which must not be pruned from the folder."""
        self._client, self._store, self._inventory = client, store, inventory
        self._rank, self._folder = rank, launch_folder(launch)
        self._sent: dict[str, str] = {}
        self._sent_since = 0

    def folder_of(self, upload: Upload) -> str:
        return f"{self._folder}/{upload.name}"

    def send(self, uploads: list[Upload], published: RunManifest) -> Report:
        self.in_use = frozenset(upload.step for upload in uploads)
        if published.number != self._sent_since:  # Whatever it does not name has been swept away.
            self._sent, self._sent_since = {}, published.number
        files, gone = {}, {}
        for upload in uploads:
            try:
                files[upload.name] = self._send_files(upload)
            except (CheckpointError, FileNotFoundError) as error:
                gone[upload.name] = str(error)
        self._store.require_folder()
        # The logs come last, so that they reach at least as far as the checkpoints.
        logs = self.logs and self.logs.send(published.logs, f"{self._folder}/logs", self._sent)
        return Report(files, gone, logs or {})

    def _send_files(self, upload: Upload) -> Files:
        folder = self._store.folder_of(upload.step) / (FINAL if upload.is_final else "")
        sums = read_sums(folder / SUMS)  # These come first, in case the step is saved again.
        manifest = manifest_in(folder)
        if manifest is None or upload_name(manifest, is_final=upload.is_final) != upload.name:
            raise CheckpointError(f"{folder} has been replaced or removed")
        files = {}
        for name in self._inventory.files_of(self._rank, upload.name, manifest):
            files[name] = self._send_file(folder / name, f"{self.folder_of(upload)}/{name}")
            if files[name].sha256 != sums.get(name):
                problem = f"{folder / name} does not match its checksum in {SUMS}"
                if manifest_in(folder) == manifest:
                    logger.warning("a damaged checkpoint is not uploaded: %s", problem)
                raise CheckpointError(problem)
        return files

    def _send_file(self, path: Path, key: str) -> StoredFile:
        return upload_file(self._client, path, lambda number, _: f"{key}.{number:05d}", self._sent)
