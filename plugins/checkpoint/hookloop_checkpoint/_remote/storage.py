"""The interface of a place that keeps objects, the one that is a folder, and opening one by URL."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from hookloop import ConfigError
from hookloop_checkpoint._format import sync, write_file

ENTRY_POINTS = "hookloop.storage"
CLOUD_SCHEMES = ("s3", "gs", "az")

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")


class Storage(Protocol):
    """A place that keeps objects by key, under one URL.

    A package adds one with an entry point in the group `hookloop.storage`, named for the URL's
    scheme. It is called with the URL and with the seconds after which a request should give up.

    A key is a relative path with `/`. Several threads call the methods at once, and each must see
    what any client has written before. A method raises `PermissionError` or `hookloop.ConfigError`
    where waiting cannot help. After any other `OSError` it is called again.
    """

    def get(self, key: str) -> bytes:
        """The whole object. Only an object that is not there raises `FileNotFoundError`."""

    def put(self, key: str, data: bytes) -> None:
        """Writes or replaces an object, whole or not at all."""

    def create(self, key: str, data: bytes) -> None:
        """As `put`, but raises `FileExistsError` if the key is taken. Of two at once, one wins."""

    def keys(self, folder: str) -> Iterable[str]:
        """The whole keys that start with `folder` and a slash, at any depth and in any order."""

    def delete(self, keys: Sequence[str]) -> None:
        """Removes those of the objects that exist."""

    def close(self) -> None:
        """Frees any connections."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def folder_of(location: str | os.PathLike[str]) -> Path | None:
    """The folder that `location` names, or None if it is some other place."""
    text = os.fspath(location)
    if text.lower().startswith("file://"):
        return Path(unquote(text[len("file://") :])).absolute()
    return None if is_url(text) else Path(text).expanduser().absolute()


def check_location(location: str | os.PathLike[str]) -> None:
    """Raises `ValueError`. The message does not repeat the URL, which may have a secret in it."""
    if folder_of(location) is not None:
        return
    url = urlsplit(os.fspath(location), allow_fragments=False)
    if "@" in url.netloc or url.query:
        raise ValueError(
            "the URL has a user, a password or a query, which would be written into the run. "
            "Give credentials in the provider's environment variables."
        )
    if url.scheme in CLOUD_SCHEMES and not re.fullmatch(r"[\w.-]+", url.netloc):
        raise ValueError(
            f"the URL names no bucket. Write it like {url.scheme}://bucket/prefix. A server's "
            "address goes in the provider's variable, such as AWS_ENDPOINT_URL."
        )
    if url.scheme in CLOUD_SCHEMES and re.search(r"//|/\.\.?(/|$)", url.path):
        raise ValueError("the URL's prefix has '//', '.' or '..' in it. Write it without.")
    added = entry_points(group=ENTRY_POINTS).names
    if url.scheme not in {*added, *CLOUD_SCHEMES}:
        known = ", ".join(f"{scheme}://" for scheme in (*CLOUD_SCHEMES, *sorted(added)))
        raise ValueError(
            f"no installed package stores at {url.scheme}://. Use {known} or a folder."
        )


def open_storage(location: str | os.PathLike[str], timeout: float) -> Storage:
    try:
        check_location(location)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if (folder := folder_of(location)) is not None:
        return FolderStorage(folder)
    url = os.fspath(location)
    for entry in entry_points(group=ENTRY_POINTS, name=urlsplit(url).scheme):
        storage: Storage = entry.load()(url, timeout)
        return storage
    from hookloop_checkpoint._remote.cloud import CloudStorage

    return CloudStorage(url, timeout)


class FolderStorage:
    """Owns a folder that serves as a prefix, with a file for each object."""

    def __init__(self, root: Path) -> None:
        # The folder above stands for the bucket. A disk that is not mounted is no empty prefix.
        if not root.parent.is_dir() or (os.path.lexists(root) and not root.is_dir()):
            missing = root if root.parent.is_dir() else root.parent
            raise ConfigError(f"{missing} is no folder. Mount it or make it, or correct the path.")
        self._root = root

    def get(self, key: str) -> bytes:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            self._require_mounted()
            raise

    def put(self, key: str, data: bytes) -> None:
        with self._draft(key, data) as draft:
            draft.replace(self._root / key)

    def create(self, key: str, data: bytes) -> None:
        with self._draft(key, data) as draft:
            os.link(draft, self._root / key)  # Unlike a rename, this replaces nothing.

    @contextmanager
    def _draft(self, key: str, data: bytes) -> Iterator[Path]:
        """A draft that a kill leaves is listed beside its key, and so is cleared with the rest."""
        self._require_mounted()
        draft = self._root / f"{key}.{secrets.token_hex(8)}.draft"
        new_folders = [folder for folder in draft.parents if not folder.exists()]
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_file(draft, [data])
            yield draft
        finally:
            draft.unlink(missing_ok=True)
        for folder in (draft.parent, *(each.parent for each in new_folders)):
            sync(folder)

    def _require_mounted(self) -> None:
        if not self._root.parent.is_dir():
            raise OSError(f"{self._root.parent} has gone")

    def keys(self, folder: str) -> list[str]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        self._require_mounted()
        return [
            Path(parent, name).relative_to(self._root).as_posix()
            for parent, _, names in os.walk(self._root / folder, onerror=refuse)
            for name in names
        ]

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)
            with suppress(OSError):  # This stops at the first folder that still holds something.
                for folder in Path(key).parents[:-2]:
                    (self._root / folder).rmdir()

    def close(self) -> None:
        """A folder has no connection."""
