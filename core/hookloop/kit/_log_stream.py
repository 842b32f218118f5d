"""Printing to a standard output that may be a file, on a disk that may fill up."""

import io
import logging
from collections import deque
from typing import TextIO

logger = logging.getLogger("hookloop")

_MOST_WAITING = 10_000


class LogStream:
    """Owns the lines that wait for room in a stream such as `sys.stdout`, as `LogFile` does.

    The first failure is logged as a warning. The latest 10,000 lines are kept, and tried again at
    each `write`.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._waiting: deque[str] = deque(maxlen=_MOST_WAITING)
        self._unwritten = ""
        """The rest of the line that is being written."""
        self._has_failed = False

    def write(self, text: str) -> None:
        """Writes and flushes. It raises only for a closed stream or a broken pipe."""
        # Ranks share the stream, so a message stays in one piece while there is room.
        self._waiting.extend(text.splitlines(keepends=True) if self._has_failed else [text])
        try:
            # Python's buffer keeps the rest of a line that it could not write, but is small.
            if self._has_failed:
                self._stream.flush()
            while self._unwritten or self._waiting:
                self._unwritten = self._unwritten or self._waiting.popleft()
                self._unwritten = self._write_some(self._unwritten)
                self._stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                logger.warning(
                    "cannot write to %s: %s. Training goes on, and the lines follow once there is "
                    "room.",
                    getattr(self._stream, "name", "the output"),
                    error.strerror,
                )

    def _write_some(self, line: str) -> str:
        """Returns what is left. Under `python -u`, a stream drops that without a word."""
        file = getattr(self._stream, "buffer", None)
        if not isinstance(file, io.FileIO) or not file.seekable():
            self._stream.write(line)
            return ""
        start = file.tell()
        self._stream.write(line)
        encoded, written = line.encode(self._stream.encoding, "replace"), file.tell() - start
        return encoded[written:].decode(self._stream.encoding, "ignore") if written > 0 else ""
