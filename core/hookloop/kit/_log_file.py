"""Appending to a log on a disk that may fill up, in a folder that may be taken away."""

import io
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("hookloop")

_MOST_WAITING = 16 << 20


class LogFile:
    """Owns a log that only grows, and the records that wait for room in it. It never raises.

    A record is written whole or not at all. One that cannot be written, as on a full disk, waits
    in memory and is tried again at the next `append`, `flush` or `close`. Once 16 MB are waiting,
    later records are dropped. The file and its folders are made at the first write.

    Pass `run.holds_dir` as `may_write`, so that nothing goes into another job's folder. The first
    failure is logged as a warning, or handed to `on_failure`. With `lines`, a last line that a
    killed job left unfinished is removed before the first write. Pass False for a binary log.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        may_write: Callable[[], bool],
        *,
        lines: bool = True,
        on_failure: Callable[[OSError], object] | None = None,
    ) -> None:
        self._path = Path(path)
        self._may_write = may_write
        self._lines = lines
        self._on_failure = on_failure
        self._file: io.FileIO | None = None
        self._waiting: deque[tuple[bytes, int]] = deque()
        self._waiting_size = 0
        self._has_failed = self._dropped_last = False
        self._dropped = 0
        self._writing = threading.Lock()

    def append(self, record: bytes, *, overwrite: int = 0) -> None:
        """Adds `record`, in the place of the last `overwrite` bytes of the record before it."""
        if self._waiting_size >= _MOST_WAITING:
            self.flush()
        is_orphan = overwrite > 0 and self._dropped_last
        self._dropped_last = is_orphan or self._waiting_size >= _MOST_WAITING
        if self._dropped_last:
            self._dropped += 1
        else:
            self._waiting.append((record, overwrite))
            self._waiting_size += len(record)
            self.flush()

    def flush(self) -> bool:
        """Writes as many of the waiting records as there is room for, and says if that was all."""
        # Whoever holds the lock writes this record too. It may be this very thread, interrupted
        # by a signal handler or by its own warning, so waiting could be a deadlock.
        if not self._waiting or not self._may_write() or not self._writing.acquire(blocking=False):
            return not self._waiting
        try:
            file = self._open()
            while self._waiting:
                self._write(file, *self._waiting[0])
                self._waiting_size -= len(self._waiting.popleft()[0])
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                (self._on_failure or self._warn)(error)
        finally:
            self._writing.release()
        return not self._waiting

    def close(self) -> None:
        """Tries the waiting records a last time, and closes the file."""
        self.flush()
        self._close_file()
        if lost := self._dropped + len(self._waiting):
            logger.info("%d records are missing from %s", lost, self._path)
        self._on_failure = None  # It may lead back to this object, and keep the model in a cycle.
        self._waiting.clear()
        self._waiting_size = self._dropped = 0

    def _warn(self, error: OSError) -> None:
        logger.warning(
            "cannot write %s: %s. Training goes on. Make room before the launch ends, and what is "
            "missing is written then.",
            self._path,
            error.strerror,
        )

    def _open(self) -> io.FileIO:
        """The file is opened again if it has been replaced, as by a move to a larger disk."""
        if self._file is not None:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                    return self._file
            self._close_file()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = io.FileIO(self._path, "a+")
        if self._lines:
            _remove_torn_line(self._file)
        return self._file

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # NFS repeats the error of an earlier write here.
                file.close()

    def _write(self, file: io.FileIO, record: bytes, overwrite: int) -> None:
        if not overwrite:
            _write_whole(file, record)
        elif file.seek(0, os.SEEK_END) >= overwrite:
            with io.FileIO(self._path, "r+") as in_place:  # The other handle can only append.
                start = in_place.seek(-overwrite, os.SEEK_END)
                replaced = in_place.read(overwrite)
                in_place.seek(start)
                _write_whole(in_place, record, replaced)


def _write_whole(file: io.FileIO, record: bytes, replaced: bytes = b"") -> None:
    """A write that stops half way is undone, and the `replaced` bytes are put back."""
    written = 0
    try:
        while written < len(record):
            written += file.write(record[written:])
    except OSError:
        if written:
            file.truncate(file.seek(-written, os.SEEK_CUR) + len(replaced))
            file.write(replaced)
        raise


def _remove_torn_line(file: io.FileIO) -> None:
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - io.DEFAULT_BUFFER_SIZE))
        newline = file.read(end - start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        file.truncate(end)
