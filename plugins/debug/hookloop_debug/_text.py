"""How reports are written: in a terminal, and as JSON."""

import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookloop.kit import map_leaves

FORMAT = 1

logger = logging.getLogger("hookloop.debug")


def shortened(text: str, length: int = 100) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def join_first(names: Sequence[object], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def error_summary(error: BaseException) -> str:
    return shortened(f"{type(error).__name__}: {str(error).strip()}".splitlines()[0], 300)


def as_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    return (
        json.dumps(map_leaves(_nonfinite_as_text, {"format": FORMAT, **record}), indent=indent)
        + "\n"
    )


def _nonfinite_as_text(value: object) -> object:
    """JSON has no NaN or Infinity, so they are strings, as in metrics.jsonl."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def append(path: Path, record: Mapping[str, Any]) -> None:
    """Adds a line to a report. A full disk costs the line, and not the run."""
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):  # the last line was cut short
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
                file.seek(0, os.SEEK_END)
            file.write(as_json(record).encode())
    except OSError as error:
        logger.warning("cannot write %s: %s", path, error.strerror)
