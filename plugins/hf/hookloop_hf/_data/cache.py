"""Keeps a JSON Lines copy of each file that is in another container.

A shuffled epoch needs any row at any time, which compressed files, CSV, a JSON array and Parquet
cannot give. One format for them all also means one way to index, check and resume.
"""

import hashlib
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hookloop import ConfigError
from hookloop.kit import atomic_replace

_FORMAT = 1
"""It goes up whenever the same file would be copied differently."""


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Yields our folder in the cache of `datasets`, and explains a failure to write there."""
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "hookloop"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise ConfigError(
            f"{folder} cannot be written ({error.strerror}). Make room there, or name another "
            "folder in HF_DATASETS_CACHE."
        ) from error


def copy_of(path: Path, content: Iterable[bytes]) -> Path:
    """Returns the copy of `path`. It is written from `content` unless an earlier launch did so."""
    from filelock import FileLock

    # The bytes name the copy. A size and a time can stay the same while the samples change.
    digest = _digest(path)
    with cache_folder() as folder:
        copy = folder / f"{digest}-{_FORMAT}.jsonl"
        if copy.exists():
            return copy
        with FileLock(copy.with_suffix(".lock")):  # One rank writes, and the others wait for it.
            if not copy.exists():
                with atomic_replace(copy) as draft, draft.open("wb") as file:
                    file.writelines(content)
                    if _digest(path) != digest:
                        raise ConfigError(f"{path} is still being written. Launch again.")
        return copy


def keep(content: Iterable[bytes]) -> Path:
    """Returns a file with `content`, for rows that have no file of their own."""
    with cache_folder() as folder:
        draft = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("wb") as file:
                file.writelines(content)
            return draft.replace(folder / f"{_digest(draft)}.jsonl")
        finally:
            draft.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
