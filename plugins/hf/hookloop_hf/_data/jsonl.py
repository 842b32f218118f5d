"""A JSON Lines file, of which only each line's place and checksum are kept in memory."""

import codecs
import json
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookloop import ConfigError
from hookloop_hf._tokens.records import LineError, shown

MAX_ROW_MIB = 64
MAX_ROW = MAX_ROW_MIB << 20

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class JsonLinesFile:
    """Owns the index of one file: each row's offset, line number and checksum.

    The rows of another container are read from a `copy` in JSON Lines, and named by `path`. The
    copy's line numbers are the original's, or if it has no lines, the numbers of its rows.
    """

    def __init__(self, path: Path, copy: Path | None = None, *, has_lines: bool = True) -> None:
        self.path = path
        self.is_copy = copy is not None
        self._stored = copy or path
        self._prefix = f"{path}:" if has_lines else f"{path}, row "
        self._offsets, self._numbers, self._sums = array("Q"), array("I"), array("I")
        with self._stored.open("rb") as file:
            offset = 0
            for number, raw in enumerate(iter(lambda: file.readline(MAX_ROW + 1), b""), 1):
                if len(raw) > MAX_ROW:
                    fix = "Write one sample on each line, and end it with LF or CRLF."
                    raise ConfigError(
                        f"{self._prefix}{number}: the line is longer than {MAX_ROW_MIB} MiB. "
                        + (fix if has_lines else "Split the sample.")
                    )
                if line := _bare(raw):
                    self._offsets.append(offset)
                    self._numbers.append(number)
                    self._sums.append(zlib.crc32(line))
                offset += len(raw)
        self._size = offset

    def __len__(self) -> int:
        return len(self._offsets)

    def checksum(self) -> int:
        return zlib.crc32(self._sums)

    def sizes(self) -> NDArray[np.int64]:
        """About how many bytes each row has."""
        return np.diff(np.array(self._offsets), append=self._size).astype(np.int64)

    def place(self, index: int) -> str:
        return f"{self._prefix}{self._numbers[index]}"

    def lines(self, indices: Iterable[int]) -> Iterator[bytes]:
        # The file is opened for each call, or forked workers would share one file position.
        try:
            file = self._stored.open("rb")
        except OSError as error:
            raise ConfigError(
                f"{self._stored} can no longer be read ({error.strerror}). Launch again."
            ) from None
        with file:
            for index in indices:
                file.seek(self._offsets[index])
                line = _bare(file.readline(MAX_ROW))
                if zlib.crc32(line) != self._sums[index]:
                    raise ConfigError(
                        f"{self.place(index)}: the file has changed since the launch began. "
                        "Launch again."
                    )
                yield line


def _bare(line: bytes) -> bytes:
    # Files that were joined have a byte-order mark on later lines too.
    return line.removeprefix(codecs.BOM_UTF8).strip()


def row_of(line: bytes) -> dict[str, Any]:
    try:
        found = json.loads(line.decode(), object_pairs_hook=_without_repeats)
        if _SURROGATE.search(line):  # half of a pair is valid JSON, but no tokenizer takes it
            json.dumps(found, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise LineError(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise LineError(f"{half} is half of a character, as of a cut emoji. Remove it.") from None
    except json.JSONDecodeError as error:
        what = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        ends = ", and end it with LF or CRLF" if b"\r" in line else ""
        fix = f"Write one whole object on each line{ends}."
        raise LineError(f"this is no JSON ({what}). {fix}") from None
    except (ValueError, RecursionError) as error:
        raise LineError(f"this JSON cannot be read ({error}).") from None
    if not isinstance(found, dict):
        raise LineError(f"expected an object, not {shown(found)}. Write one for each sample.")
    return found


def as_list(value: Any) -> Any:
    """For `json.dumps`: an array or a tensor becomes a list."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__}")
    return value.tolist()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value:
            raise LineError(f"{shown(key)} is given twice. Keep one.")
    return found
