"""A JSON Lines file, of which only each line's place and checksum are kept in memory."""

import codecs
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hookloop import ConfigError
from hookloop_hf._data.forms import parse
from hookloop_hf._tokens.records import LineError, Record

T = TypeVar("T")

_SHOWN = 5
_MAX_LINE_MIB = 64
_MAX_LINE = _MAX_LINE_MIB << 20
_OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"\0"): (
        "is UTF-16 or UTF-32. Save it as UTF-8"
    ),
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"): "is compressed. Unpack it",
    (b"[", codecs.BOM_UTF8 + b"["): "starts a JSON array. Write one object on each line instead",
    (b"PAR1",): "is Parquet. Convert it to JSON Lines",
}


class JsonLinesFile:
    """Owns the index of one file: each sample's offset, line number and checksum."""

    def __init__(self, path: Path, check: Callable[[Record, str], object]) -> None:
        """Reads the file once, so that a bad line fails now and not hours into the run."""
        self.path = path
        self._offsets, self._numbers, self._sums = array("Q"), array("I"), array("I")
        problems: list[str] = []
        with path.open("rb") as file:
            for marks, problem in _OTHER_FORMATS.items():
                if file.peek().startswith(marks):
                    raise ConfigError(f"{path} {problem}.")
            offset = 0
            for number, raw in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), b""), 1):
                if len(raw) > _MAX_LINE:
                    raise ConfigError(
                        *problems,
                        f"{path}:{number}: the line is longer than {_MAX_LINE_MIB} MiB. Write one "
                        "sample on each line, and end it with LF or CRLF.",
                    )
                if line := _bare(raw):
                    try:
                        check(parse(line), f"{path}:{number}")
                    except LineError as error:
                        problems.append(f"{path}:{number}: {error}")
                        if len(problems) == _SHOWN:
                            raise ConfigError(*problems, "Later lines were not read.") from None
                    self._offsets.append(offset)
                    self._numbers.append(number)
                    self._sums.append(zlib.crc32(line))
                offset += len(raw)
        if problems or not self:
            raise ConfigError(*problems or [f"{path} has no samples. Write one on each line."])

    def __len__(self) -> int:
        return len(self._offsets)

    def checksum(self) -> int:
        return zlib.crc32(self._sums)

    def read(self, index: int, encode: Callable[[Record], T]) -> T:
        # The file is opened for each read, or forked workers would share one file position.
        with self.path.open("rb") as file:
            file.seek(self._offsets[index])
            line = _bare(file.readline(_MAX_LINE))
        try:
            if zlib.crc32(line) != self._sums[index]:
                raise LineError("the file has changed since the launch began. Launch again.")
            return encode(parse(line))
        except LineError as error:
            raise ConfigError(f"{self.path}:{self._numbers[index]}: {error}") from None


def _bare(line: bytes) -> bytes:
    # Files that were joined have a byte-order mark on later lines too.
    return line.removeprefix(codecs.BOM_UTF8).strip()
