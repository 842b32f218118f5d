"""How reports are written: in a terminal, and as JSON."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hookloop.kit import map_leaves

FORMAT = 1

logger = logging.getLogger("hookloop.debug")


def shortened(text: str, length: int = 100) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def step_name(step: int, update: str | None) -> str:
    return f"step {step}" if update is None else f"step {step}, update '{update}'"


def naming(update: str | None) -> dict[str, str]:
    """The entry that names the update in a record, if it has a name."""
    return {} if update is None else {"update": update}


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
