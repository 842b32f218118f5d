"""Cuts a JSON array into its items, with only a little of it in memory at a time.

`datasets` loads an array whole, and rewrites what looks like a date. Here an item keeps its text.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hookloop import ConfigError
from hookloop_hf._data.jsonl import MAX_ROW

_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def lines(stream: IO[bytes], path: Path) -> Iterator[bytes]:
    # Bytes that are not UTF-8 pass through, to be reported with their row.
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text:
        cursor = _Cursor(text, path)
        cursor.take("[")
        while not cursor.take("]"):
            # JSON has line ends only between its values, so spaces can stand for them.
            yield cursor.take_value().replace("\n", " ").encode(errors="surrogateescape") + b"\n"
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.error("Expecting ',' or ']'")
        if cursor.peek():
            raise cursor.error("More follows its end", fix="Write one array, or JSON Lines.")


class _Cursor:
    """Owns a window on a text that is read from start to end, and the position in it."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self._text = text
        self._path = path
        self._window = ""
        self._at = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Moves on to the next character that is no space, and returns it, or "" at the end."""
        while True:
            self._at += len(_SPACE.match(self._window, self._at)[0])  # type: ignore[index]
            if self._at < len(self._window) or not self._read_on():
                return self._window[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def take_value(self) -> str:
        self.peek()
        while True:
            start = self._at
            try:
                _, self._at = _DECODER.raw_decode(self._window, start)
                return self._window[start : self._at]
            except json.JSONDecodeError as error:
                # The value may just go on beyond the window.
                if len(self._window) - start > MAX_ROW or not self._read_on():
                    self._at = error.pos
                    raise self.error(error.msg.removesuffix(" at")) from None

    def error(self, what: str, fix: str = "Mend it there.") -> ConfigError:
        line = 1 + self._lines_before + self._window.count("\n", 0, self._at)
        near = json.dumps(self._window[max(0, self._at - 20) : self._at + 20])
        return ConfigError(
            f"{self._path}:{line}: this is no JSON array ({what}, near {near}). {fix}"
        )

    def _read_on(self) -> bool:
        # The window doubles, so that a long value is parsed only a few times over.
        more = self._text.read(max(_CHUNK, len(self._window) - self._at))
        if more:
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)
