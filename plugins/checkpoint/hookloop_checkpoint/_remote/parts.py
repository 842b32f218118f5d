"""Files to and from objects of a few megabytes, each with a checksum of its own.

These are no multipart uploads. What a killed job leaves of those is hidden from a listing and is
paid for until a lifecycle rule ends it, and a range of their bytes cannot be verified.
"""

import hashlib
import io
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import CheckpointError
from hookloop_checkpoint._remote.client import Client, StorageError, in_parallel
from hookloop_checkpoint._remote.prefix import read_prefix
from hookloop_checkpoint._remote.records import (
    Files,
    StoredCheckpoint,
    StoredFile,
    files_from,
    sha256,
    unseal,
)

PART_SIZE = 8 << 20


class PrunedError(StorageError):
    """The job that holds the prefix has removed an object since the manifest was read."""


def upload_file(
    client: Client, path: Path, key_of: Callable[[int, str], str], stored: dict[str, str]
) -> StoredFile:
    """Uploads a file as far as it reaches now, reading it once.

    `key_of` gets each part's number and checksum. `stored` has the checksums of the objects that
    are there already, by key. Those are not sent again, and the others are added to it.
    """
    whole, one_reader = hashlib.sha256(), threading.Lock()
    with path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size
        parts: list[list[str]] = [[] for _ in range(0, end, PART_SIZE)]
        numbers = itertools.count()

        def send_next(_job: object) -> None:
            with one_reader:  # The whole file's checksum needs the parts in order.
                number, data = next(numbers), file.read(min(PART_SIZE, end - file.tell()))
                whole.update(data)
            checksum = sha256(data)
            key = key_of(number, checksum)
            if stored.get(key) != checksum:
                client.put(key, data)
                stored[key] = checksum
            parts[number] = [key, checksum]

        in_parallel(send_next, parts)
        return StoredFile(file.tell(), PART_SIZE, whole.hexdigest(), parts)


def checksum_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError):
        return None


@attrs.frozen
class Downloader:
    """Owns the reading of objects that a manifest has named, each checked as it arrives."""

    client: Client

    def files_of(self, checkpoint: StoredCheckpoint) -> Files:
        key = checkpoint.listing
        return files_from(unseal(self._get(key), f"{self.client.url}/{key}"))

    def part(self, stored: StoredFile, number: int) -> bytes:
        key, checksum = stored.parts[number]
        for _ in range(2):  # The damage may have happened on the way.
            if sha256(data := self._get(key)) == checksum:
                return data
        raise CheckpointError(f"{self.client.url}/{key} does not match its checksum")

    def _get(self, key: str) -> bytes:
        try:
            return self.client.get(key)
        except FileNotFoundError:
            if {key, key.rpartition("/")[0]} & set(read_prefix(self.client).places()):
                raise CheckpointError(f"{self.client.url}/{key} is missing") from None
            raise PrunedError(f"a running job has removed {self.client.url}/{key}") from None

    def verify(self, checkpoint: StoredCheckpoint) -> Files:
        files = self.files_of(checkpoint)
        parts = [(file, number) for file in files.values() for number in range(len(file.parts))]
        in_parallel(lambda job: len(self.part(*job)), parts)
        return files

    def fetch(self, stored: StoredFile, path: Path) -> None:
        """The file appears only when it is whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_replace(path, sole_writer=True) as draft:
            draft.touch()

            def fetch_part(number: int) -> None:
                with draft.open("r+b") as file:
                    file.seek(number * stored.part_size)
                    file.write(self.part(stored, number))

            in_parallel(fetch_part, range(len(stored.parts)))

    def open(self, stored: StoredFile) -> io.BufferedReader:
        return io.BufferedReader(_RemoteFile(self, stored))


class _RemoteFile(io.RawIOBase):
    """Owns the position in a file that is read where it is stored, and the part in hand."""

    def __init__(self, downloader: Downloader, stored: StoredFile) -> None:
        self._downloader = downloader
        self._stored = stored
        self._position = 0
        self._held = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stored.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._stored.size:
            return 0
        number, start = divmod(self._position, self._stored.part_size)
        if self._held[0] != number:
            self._held = number, self._downloader.part(self._stored, number)
        piece = memoryview(self._held[1])[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
