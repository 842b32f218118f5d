"""Reads a `datasets.Dataset` that is passed from Python."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_hf._data import arrow_rows
from hookloop_hf._data.cache import keep
from hookloop_hf._data.jsonl import JsonLinesFile, as_list

_BATCH = 256


class Dataset:
    """Stands for `datasets.Dataset` in an option's type, since that library is slow to import."""


def splits_of(dataset: object) -> Mapping[str, Any]:
    """The splits of a `DatasetDict`. A lone `Dataset` is "train"."""
    import datasets

    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    if not all(isinstance(split, datasets.Dataset) for split in splits.values()):
        raise ValueError(
            "'dataset' takes a name or a folder, with 'config' and 'split' beside it. From Python "
            f"it also takes a Dataset or a DatasetDict, but not this {type(dataset).__name__}."
        )
    return splits


def open_split(dataset: object, split: str, source: str) -> JsonLinesFile:
    splits = splits_of(dataset)
    if split not in splits:
        raise ConfigError(
            f"{source}: the data set has no split '{split}'. {suggest(split, splits)}"
        )
    name = Path(f"{source}.dataset[{split}]")
    return JsonLinesFile(name, keep(_lines(splits[split])), has_lines=False)


def _lines(dataset: Any) -> Iterator[bytes]:
    """The rows that Python would see: after any `shuffle`, `select` or `with_transform`."""
    if dataset.format["type"] == "custom":
        return (f"{json.dumps(row, default=as_list)}\n".encode() for row in dataset)
    tables = dataset.select_columns(dataset.format["columns"]).with_format("arrow").iter(_BATCH)
    return arrow_rows.lines_of(tables)
