"""Writing a file so that a kill at any instant leaves either the old one or the new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_replace(
    path: str | os.PathLike[str], *, fsync: bool = True, sole_writer: bool = False
) -> Iterator[Path]:
    """Yields a hidden path beside `path` to write to, which is renamed to `path` after the block.

    If the block raises, the draft is removed and `path` stays as it was. The draft may be a folder,
    if nothing is at `path` by the end of the block. With `fsync`, its content reaches the disk
    before the rename, so that a power cut cannot leave an empty file either.

    Each call has a draft of its own, so several processes may write one path. If only one ever
    does, pass `sole_writer`: the draft is then `.NAME.new`, and one that a kill left is cleared.
    """
    path = Path(path)
    unique = "" if sole_writer else f".{os.urandom(8).hex()}"
    draft = path.with_name(f".{path.name}{unique}.new")
    if sole_writer:
        _remove(draft)
    try:
        yield draft
        if fsync:
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):  # the first error is the one to report
            _remove(draft)
        raise


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)
