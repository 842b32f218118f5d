"""Makes a sample of a row: by the source's function, then its columns, then the row's form."""

import json
import math
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from hookloop.kit import suggest
from hookloop_hf._data.arrow_rows import DOUBT
from hookloop_hf._data.forms import FORMS, SYSTEM_KEYS, NoFormError, Row, record_of, take_sample
from hookloop_hf._data.jsonl import as_list, row_of
from hookloop_hf._data.unused import MEANINGFUL_KEYS, unused_in
from hookloop_hf._tokens.records import LineError, Record, shown

_USUAL_NAMES = {
    "instruction": ("instruction", "question", "query", "problem", "prompt", "input", "inputs"),
    "input": ("input", "context"),
    "output": ("output", "response", "solution", "answer", "completion", "target", "targets"),
}
"""What well-known data sets call the columns of one exchange. This is only for advice."""
_NO_SYSTEM = (
    '"system" is not used: the chat template refuses a system message. Name another in '
    "task.chat_template, or put the text into the user's message by a function in `convert`."
)


@attrs.frozen
class Parsed:
    """One row as the encoder takes it, with what the launch wants to know about it."""

    record: Record
    sample: Row
    """The keys that make the record, spelt alike whatever the container and the columns were."""
    losses: list[str]
    """A sentence for each thing in the row that does not reach the record as it was."""
    columns: list[str]


@attrs.frozen
class RowParser:
    """Owns a source's function and its mapping of columns."""

    columns: Mapping[str, str | None] = attrs.field(factory=dict)
    convert: Callable[[Row], Any] | None = None
    takes_system: bool = True
    """Whether the chat template accepts a system message."""
    prefers_alpaca: bool = False
    """Whether an Alpaca row is a chat even if it is also written out in "text"."""

    def parse(self, line: bytes) -> Parsed | None:
        """Returns None for a row that the function leaves out."""
        row = row_of(line)
        doubts = [row.pop(DOUBT)] if DOUBT in row else []
        if self.convert is not None:
            if (converted := _call(self.convert, row)) is None:
                return None
            row = converted
        rest = self._renamed(row)
        if self.prefers_alpaca and "text" not in self.columns and _is_written_out(rest):
            del rest["text"]
        given = dict(rest)
        has_system = any(key in rest for key in SYSTEM_KEYS)
        named = [key for key, column in self.columns.items() if column is not None]
        try:
            sample = take_sample(rest, preferred=named)
        except NoFormError as error:
            raise LineError(self._missing_column(row) or f"{error} {_advice(row)}") from None
        except LineError as error:
            raise LineError(self._missing_column(row) or str(error)) from None
        form_is_chosen = any(key in form for key in named for form in FORMS)
        losses = doubts + unused_in(rest, sample, form_is_chosen=form_is_chosen)
        usable = sample
        if has_system and not self.takes_system:
            others = {k: v for k, v in given.items() if k not in SYSTEM_KEYS}
            usable = take_sample(others, preferred=named)
            losses += [_NO_SYSTEM] * (usable != sample)
        return Parsed(record_of(usable), sample, losses, list(row))

    def _renamed(self, row: Row) -> Row:
        renamed = {}
        for name, value in row.items():
            key = name.strip().lower()
            key = key if key in MEANINGFUL_KEYS and key not in row else name
            if key not in self.columns and name not in self.columns.values():
                renamed[key] = value
        renamed |= {key: row.get(name) for key, name in self.columns.items() if name is not None}
        # A table has null in the columns that a row does not use, and pandas has NaN.
        return {
            key: value
            for key, value in renamed.items()
            if not (value is None or (isinstance(value, float) and math.isnan(value)))
        }

    def _missing_column(self, row: Row) -> str | None:
        for key, name in self.columns.items():
            if name is not None and row.get(name) is None and any(key in form for form in FORMS):
                hint = "Fill it, or remove the row." if name in row else suggest(name, row)
                return f"the row has no '{name}', which `columns` names for \"{key}\". {hint}"
        return None


def _is_written_out(row: Row) -> bool:
    """Whether the row's "text" only repeats its Alpaca columns."""
    text, parts = row.get("text"), [row.get("instruction"), row.get("input", ""), row.get("output")]
    return isinstance(text, str) and all(isinstance(p, str) and p.strip() in text for p in parts)


def _advice(row: Row) -> str:
    """What a row of no known form has, and the `columns` that are likely to make a sample of it."""
    names = {name.strip().lower(): name for name, value in row.items() if value is not None}
    guess = {}
    for key, usual in _USUAL_NAMES.items():
        if found := next((names.pop(name) for name in usual if name in names), None):
            guess[key] = found
    if isinstance(row.get("chosen"), list) and not isinstance(row.get("prompt"), list):
        guess = {"messages": "chosen"}
    elif "chosen" in row:
        guess = {"completion": "chosen"}
    elif not guess.keys() >= {"instruction", "output"}:
        guess = {"instruction": "QUESTION", "output": "ANSWER"}
    has = ", ".join([shown(name) for name, value in row.items() if value is not None][:8])
    columns = ", ".join(f"{key}: {name.strip()}" for key, name in guess.items())
    return (
        f"but has {has or 'no values'}. Say which column is which in the source, as in "
        f"`columns: {{{columns}}}`, or name a function in `convert`."
    )


def _call(convert: Callable[[Row], Any], row: Row) -> Row | None:
    try:
        result = convert(row)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        theirs = [frame for frame in frames if not frame.filename.endswith("_plugins/function.py")]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise LineError(f"`convert` raised {type(error).__name__}{where}: {error}") from error
    if result is None:
        return None
    if not isinstance(result, Mapping):
        raise LineError(
            f"`convert` returned a {type(result).__name__}. Return one sample as a dict, or None "
            "to leave the row out."
        )
    # By way of JSON, tuples and arrays become lists, and the result is checked as any row is.
    try:
        return row_of(json.dumps(dict(result), default=as_list).encode())
    except (TypeError, ValueError) as error:
        raise LineError(f"`convert` returned what JSON cannot hold ({error}).") from None
