"""metrics.jsonl: one JSON object a logged step."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from hookloop.kit import LogFile

_BLOCK = 1 << 16


class MetricsLog:
    """Owns the file, to which it appends rows. On a full disk they wait for room."""

    def __init__(self, path: Path, may_write: Callable[[], bool]) -> None:
        self._file = LogFile(path, may_write)
        self._file.append(b"")  # The file is there from the start, for whoever follows it.
        self._last_step: int | None = None

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Metrics that come after their step's row join that row."""
        entries = {name: _json_number(value) for name, value in metrics.items()}
        if step == self._last_step:
            line, overwrite = ", " + json.dumps(entries).removeprefix("{"), len(b"}\n")
        else:
            line, overwrite = json.dumps({"step": step, **entries}), 0
        self._file.append(f"{line}\n".encode(), overwrite=overwrite)
        self._last_step = step

    def flush(self) -> bool:
        """Returns whether every row is written."""
        return self._file.flush()

    def close(self) -> None:
        self._file.close()


def _json_number(value: float) -> float | str:
    if not math.isfinite(value):
        return json.dumps(value)  # "NaN", "Infinity" or "-Infinity", which JSON has no number for
    return value


def last_row(path: Path) -> dict[str, float]:
    try:
        with path.open("rb") as file:
            _, line = next(_lines_backwards(file, file.seek(0, os.SEEK_END)), (0, b"{}"))
        return {name: float(value) for name, value in json.loads(line).items() if name != "step"}
    except (FileNotFoundError, ValueError):
        return {}


def cut_from(path: Path, step: int, keep_in: Path) -> None:
    """Moves the rows of `step` and later, and any torn line, to the file `keep_in`."""
    with path.open("r+b") as file:
        size = end = file.seek(0, os.SEEK_END)
        for start, line in _lines_backwards(file, size):
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] < step:
                    break
            except (ValueError, KeyError, TypeError):
                pass
            end = start
        if end < size:
            file.seek(end)
            with keep_in.open("wb") as kept:
                shutil.copyfileobj(file, kept)
            file.truncate(end)


def _lines_backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset. The cost of a resume must not grow with the log."""
    start, held = end, b""
    while held or start:
        newline = held.rfind(b"\n", 0, -1)
        if newline < 0 and start:
            size = min(_BLOCK, start)
            start = file.seek(start - size)
            held = file.read(size) + held
        else:
            yield start + newline + 1, held[newline + 1 :]
            held = held[: newline + 1]
