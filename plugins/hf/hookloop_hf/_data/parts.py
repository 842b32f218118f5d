"""Opens the files of one split of a source, and says which of their rows belong to it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from hookloop import ConfigError
from hookloop_hf._data import in_memory
from hookloop_hf._data.containers import open_rows
from hookloop_hf._data.files import find_files, shards_of
from hookloop_hf._data.hub import HubDataset, split_names, split_ranges
from hookloop_hf._data.jsonl import JsonLinesFile
from hookloop_hf._data.samples import Part
from hookloop_hf._data.sources import Source
from hookloop_hf._notices import Notices


def parts_of(source: Source, split: str, notices: Notices, name: str = "source") -> list[Part]:
    if expression := source.split_of(split):
        return _sliced(functools.partial(_open_split, source, name, notices), expression)
    parts: list[Part] = []
    for path in find_files(source.files_of(split), split):
        files = [open_rows(file) for file in (shards_of(path) if path.is_dir() else [path])]
        if not any(files):
            raise ConfigError(f"{path} has no samples. Write some there, or leave it out.")
        parts += [(file, range(len(file))) for file in files]
    return parts


def _open_split(source: Source, name: str, notices: Notices, split: str) -> list[JsonLinesFile]:
    if not isinstance(source.dataset, str | Path):
        return [in_memory.open_split(source.dataset, split, name)]
    dataset = HubDataset(os.fspath(source.dataset), source.config, source.revision, notices)
    return [*map(open_rows, dataset.files(split))]


def _sliced(open_split: Callable[[str], list[JsonLinesFile]], expression: str) -> list[Part]:
    splits = {name: open_split(name) for name in split_names(expression)}
    sizes = {name: sum(map(len, files)) for name, files in splits.items()}
    parts: list[Part] = []
    for name, rows in split_ranges(expression, sizes):
        before = 0
        for file in splits[name]:
            start, stop = max(0, rows.start - before), min(len(file), rows.stop - before)
            parts.append((file, range(start, stop)))
            before += len(file)
    return parts
