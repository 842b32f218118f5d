"""Reads Parquet and Arrow a batch at a time, and undoes what their typed columns did to JSON."""

import datetime
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_PARQUET, _ARROW_FILE, _ARROW_STREAM = MARKS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH = 256

DOUBT = "\0doubt"
"""The key under which a row says that its table may have changed it."""
_TYPED_ARGUMENTS = (
    "a tool's arguments are stored in typed columns, which may have turned 1 into 1.0 or respelt "
    'a date. Store "arguments" as JSON text, or the samples as JSON Lines.'
)


def lines(path: Path) -> Iterator[bytes]:
    return lines_of(_batches(path))


def lines_of(batches: Iterable[Any]) -> Iterator[bytes]:
    """Yields each row of some Arrow tables or record batches as a line of JSON."""
    import pyarrow

    for batch in batches:
        row_type = pyarrow.struct(batch.schema)
        for start in range(0, len(batch), _BATCH):
            for row in batch.slice(start, _BATCH).to_pylist():
                doubts: list[str] = []
                # A row keeps its null columns, for a function that looks them up.
                plain = dict.fromkeys(row) | _plain(row, row_type, (), doubts)
                if doubts:
                    plain[DOUBT] = doubts[0]
                yield f"{json.dumps(plain, ensure_ascii=False, default=_spelt)}\n".encode()


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as file:
        mark = file.read(len(_ARROW_FILE))
        file.seek(0)
        if mark.startswith(_PARQUET):
            # With a buffer, it reads a page at a time and not a whole group of rows.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from table.iter_batches(_BATCH, use_threads=False)
        elif mark == _ARROW_FILE:
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def _plain(value: Any, kind: Any, keys: tuple[str, ...], doubts: list[str]) -> Any:
    """Returns `value`, which has the Arrow type `kind` and lies under `keys`, as JSON had it."""
    import pyarrow

    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.StructType):
        # A struct has every key that any row had, and null for those that this one lacked.
        return {
            field.name: _plain(value[field.name], field.type, (*keys, field.name), doubts)
            for field in kind
            if value[field.name] is not None
        }
    if isinstance(kind, pyarrow.MapType):
        return {str(k): _plain(item, kind.item_type, keys, doubts) for k, item in value}
    if (
        isinstance(value, list)
        and kind.num_fields
        and not pyarrow.types.is_integer(kind.value_type)
    ):
        return [_plain(item, kind.value_type, keys, doubts) for item in value]
    is_whole_float = isinstance(value, float) and value.is_integer()
    if "arguments" in keys and (is_whole_float or isinstance(value, datetime.datetime)):
        doubts.append(_TYPED_ARGUMENTS)
    return value


def _spelt(value: object) -> object:
    """Returns JSON for a value of a type that JSON lacks."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Some writers store text as bytes.
            return value.decode()
        return {"bytes": len(value)}
    if isinstance(value, datetime.datetime):
        # Arrow's JSON reader makes a timestamp at midnight of a date.
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)
