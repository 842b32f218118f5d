"""Standard output, with an optional frame that stays below whatever is printed.

The cursor rests at the frame's start, and is never hidden. So a redraw erases downwards only and
cannot eat what another process has printed, and a killed job leaves the terminal as it was.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TextIO

from hookloop.kit import LogStream
from hookloop_progress._text import display_line, encodable

_ERASE_BELOW = "\x1b[J"


class Screen:
    """Owns standard output for one launch: the current frame, and the redirected streams."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self.encoding: str = getattr(self._stream, "encoding", None) or "utf-8"
        self.is_terminal = _is_terminal(self._stream)
        self._lines = None if self.is_terminal or not self._stream else LogStream(self._stream)
        self._frame = ""
        self._mid_line = False
        self._pid = os.getpid()
        self._redirections = ExitStack()

    def size(self) -> tuple[int, int]:
        """Columns and rows. A terminal that nobody has sized reports zeros."""
        columns = rows = 0
        with suppress(OSError, ValueError):
            columns, rows = os.get_terminal_size(self._stream.fileno())
        return columns or 80, rows or 24

    def print(self, *lines: str) -> None:
        text = "".join(f"{display_line(line)}\n" for line in lines)
        self._write(f"\n{text}" if self._mid_line else text)

    def draw(self, lines: Sequence[str]) -> None:
        """Replaces the frame. `lines` must fit the terminal."""
        self._frame = "\n".join(lines) + "\r" + "\x1b[A" * (len(lines) - 1)
        self._write("")

    def redirect_output(self) -> None:
        """Until `close`, what Python writes to this terminal goes above the frame."""
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        # A handler keeps the stream that it was made with.
        holders: list[tuple[object, str]] = [
            (handler, "stream") for logger in loggers for handler in getattr(logger, "handlers", ())
        ]
        for holder, name in [(sys, "stdout"), (sys, "stderr"), *holders]:
            stream = vars(holder).get(name)
            if _is_terminal(stream) and _same_file(stream, self._stream):
                redirected = _RedirectedStream(stream, self._write)
                setattr(holder, name, redirected)
                self._redirections.callback(redirected.restore, holder, name)

    def close(self) -> None:
        self._redirections.close()
        if self._frame:
            self._frame = ""
            self._send(_ERASE_BELOW)

    def _write(self, text: str) -> None:
        if text:
            self._mid_line = not text.endswith("\n")
        if self._frame:
            # The frame is redrawn only after a whole line, and never by a forked worker, whose copy
            # of it is stale.
            redraw = not self._mid_line and os.getpid() == self._pid
            text = _ERASE_BELOW + text + (self._frame if redraw else "")
        self._send(text)

    def _send(self, text: str) -> None:
        """Never raises, because a failure to print must not end the run."""
        try:
            text = encodable(text, self.encoding)
            if self._lines is not None:
                self._lines.write(text)
            else:
                print(text, end="", file=self._stream, flush=True)
        except (OSError, ValueError) as error:
            hung_up = self.is_terminal and not _is_terminal(self._stream)
            if hung_up or isinstance(error, BrokenPipeError):
                self._discard_output()

    def _discard_output(self) -> None:
        """Sends the output to /dev/null once its reader is gone, so that no later print raises."""
        with suppress(OSError, ValueError), open(os.devnull, "w") as null:
            for stream in (sys.stderr, self._stream):
                if _same_file(stream, self._stream):
                    os.dup2(null.fileno(), stream.fileno())


class _RedirectedStream:
    """Stands in for a stream, and hands what is written to `write`."""

    def __init__(self, stream: Any, write: Callable[[str], None]) -> None:
        self._stream = stream
        self._write = write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._write(text)
        return len(text)

    def restore(self, holder: object, name: str) -> None:
        # Code that has kept a reference to this object writes straight to the stream from here on.
        self._write = self._stream.write
        if getattr(holder, name) is self:
            setattr(holder, name, self._stream)


def _is_terminal(stream: Any) -> bool:
    # Both checks are needed: a notebook's stream may claim to be a terminal, or have the file
    # descriptor of its server's terminal.
    with suppress(AttributeError, OSError, ValueError):
        return bool(stream.isatty()) and os.isatty(stream.fileno())
    return False


def _same_file(first: Any, second: TextIO) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return os.path.sameopenfile(first.fileno(), second.fileno())
    return False
