"""Opens the files of one split of a source, and says which of their rows belong to it."""

import os

from hookloop import ConfigError
from hookloop_hf._data.containers import open_rows
from hookloop_hf._data.files import find_files, shards_of
from hookloop_hf._data.hub import HubDataset, split_names, split_ranges
from hookloop_hf._data.samples import Part
from hookloop_hf._data.sources import Source
from hookloop_hf._notices import Notices


def parts_of(source: Source, split: str, notices: Notices) -> list[Part]:
    if source.dataset and (expression := source.split_of(split)):
        dataset = HubDataset(os.fspath(source.dataset), source.config, source.revision, notices)
        return _sliced(dataset, expression)
    parts: list[Part] = []
    for path in find_files(source.files_of(split), split):
        files = [open_rows(file) for file in (shards_of(path) if path.is_dir() else [path])]
        if not any(files):
            raise ConfigError(f"{path} has no samples. Write some there, or leave it out.")
        parts += [(file, range(len(file))) for file in files]
    return parts


def _sliced(dataset: HubDataset, expression: str) -> list[Part]:
    splits = {name: [*map(open_rows, dataset.files(name))] for name in split_names(expression)}
    sizes = {name: sum(map(len, files)) for name, files in splits.items()}
    parts: list[Part] = []
    for name, rows in split_ranges(expression, sizes):
        before = 0
        for file in splits[name]:
            start, stop = max(0, rows.start - before), min(len(file), rows.stop - before)
            parts.append((file, range(start, stop)))
            before += len(file)
    return parts
