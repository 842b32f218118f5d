"""Tells by its first bytes what kind of file holds the rows, and opens it as JSON Lines."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hookloop import ConfigError
from hookloop_hf._data import arrow_rows, csv_rows, json_array
from hookloop_hf._data.cache import copy_of
from hookloop_hf._data.jsonl import JsonLinesFile

_HEAD = 1 << 16
_WIDE_TEXT = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"[\0", b"\0")
_CSV_HEADER = re.compile(rb"""[\w "./-]*([,;\t][\w "./-]*)+[\r\n]""")


def open_rows(path: Path) -> JsonLinesFile:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(arrow_rows.MARKS):
        return JsonLinesFile(path, copy_of(path, _table(path)), has_lines=False)

    unpack = next((opener for mark, opener in _PACKED.items() if re.match(mark, head)), None)
    if unpack:
        with _reading(path), unpack(path) as stream:
            head = stream.read(_HEAD)
    read = _reader_of(path, head)
    if read is _as_it_is and not unpack:
        return JsonLinesFile(path)

    def content() -> Iterator[bytes]:
        with _reading(path), unpack(path) if unpack else path.open("rb") as stream:
            yield from read(stream, path)

    return JsonLinesFile(path, copy_of(path, content()), has_lines=read is not json_array.lines)


def _reader_of(path: Path, head: bytes) -> Callable[[IO[bytes], Path], Iterator[bytes]]:
    if head.startswith(_WIDE_TEXT):
        raise ConfigError(f"{path} is UTF-16 or UTF-32. Save it as UTF-8.")
    if head.startswith(arrow_rows.MARKS) or head[257:262] == b"ustar":
        raise ConfigError(f"{path} is an archive, or a table inside one. Unpack it.")
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} only points to its content. Fetch that with `git lfs pull`.")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if text.startswith(b"{"):
        return _as_it_is
    if text.startswith(b"["):
        return json_array.lines
    if suffixes & {".csv", ".tsv"} or (_CSV_HEADER.match(text) and ".jsonl" not in suffixes):
        return csv_rows.lines
    if text and suffixes & {".txt", ".md"}:
        raise ConfigError(
            f'{path} is plain text. Write it as JSON Lines, with {{"text": "..."}} for each '
            "document, and set `pack: true` if they are long."
        )
    return _as_it_is


def _as_it_is(stream: IO[bytes], _path: Path) -> Iterator[bytes]:
    return iter(lambda: stream.read(_HEAD), b"")


def _table(path: Path) -> Iterator[bytes]:
    with _reading(path):
        yield from arrow_rows.lines(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise ConfigError(
            f"{path} cannot be read ({type(error).__name__}: {error}). If it is cut short or "
            "damaged, fetch or write it again."
        ) from error


def _open_by_arrow(codec: str) -> Callable[[Path], Any]:
    def open_stream(path: Path) -> Any:
        import pyarrow

        return pyarrow.input_stream(str(path), compression=codec)

    return open_stream


@contextmanager
def _open_zip(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or "__MACOSX/" in n)]
        if "xl/workbook.xml" in names:
            raise ConfigError(f"{path} is an Excel workbook. Save the sheet as CSV in UTF-8.")
        if len(names) != 1:
            raise ConfigError(f"{path} holds {len(names)} files. Unpack it, and name them.")
        with archive.open(names[0]) as stream:
            yield stream


_PACKED: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_by_arrow("zstd"),
    rb"\x04\x22\x4d\x18": _open_by_arrow("lz4"),
    rb"PK\x03\x04": _open_zip,
}
