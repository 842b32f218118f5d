"""Reads CSV and TSV with every cell as the text that it is.

`datasets` reads them through pandas, which makes a null of "NA" and a 7 of "007".
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from hookloop import ConfigError
from hookloop_hf._data.jsonl import MAX_ROW
from hookloop_hf._tokens.records import shown

_QUOTING = (
    "Put a cell in double quotes if it has a separator, a line end or a quote, and write each "
    "quote inside it twice."
)


def lines(stream: IO[bytes], path: Path) -> Iterator[bytes]:
    """Yields each row as JSON, after enough blank lines to keep the number of its first line."""
    limit = csv.field_size_limit(MAX_ROW)
    try:
        with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="") as text:
            rows = _rows(text, path)
            number, header = next(rows, (0, []))
            names = _names(header, f"{path}:{number}")
            written = 0
            for number, cells in rows:
                yield b"\n" * (number - 1 - written) + _line(names, cells, f"{path}:{number}")
                written = number
    finally:
        csv.field_size_limit(limit)


def _rows(text: IO[str], path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the number of its first line."""
    skipped = 0
    while re.fullmatch(r"\s+|sep=.\s+", first := text.readline(MAX_ROW)):  # as Excel reads it
        skipped += 1
    header = re.sub(r'"[^"]*"', "name", first)
    # The header decides. In the rows, prose has more commas than there are separators.
    separator = max(",\t;|", key=header.count)
    if separator not in header and ".tsv" in path.name.lower():
        separator = "\t"
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    reader = csv.reader(
        chain([first], text), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    number = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}:{number}: this is no CSV ({error}). {_QUOTING}") from None


def _names(header: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ConfigError(f"{place}: two columns are named {shown(name)}. Rename one.")
    while names and not names[-1]:
        names.pop()
    return names


def _line(names: list[str], cells: list[str], place: str) -> bytes:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise ConfigError(
            f"{place}: the row has {len(cells)} cells, but the first row, which must name the "
            f"columns, has {len(names)}. Remove any title above the names. {_QUOTING}"
        )
    row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    try:
        return f"{json.dumps(row, ensure_ascii=False)}\n".encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{place}: this is not UTF-8. Save the file as UTF-8.") from None
