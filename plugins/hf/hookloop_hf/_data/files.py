"""Finds the files that a source names, by pattern or as a folder that `save_to_disk` wrote."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from hookloop import ConfigError

_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test",),
}
"""What a saved `DatasetDict` may call each of our splits."""


def find_files(patterns: Iterable[Path] | Path | str, split: str) -> list[Path]:
    """Returns files and the folders of saved data sets. Of a `DatasetDict`, it takes `split`."""
    found = []
    for path in map(Path, [patterns] if isinstance(patterns, Path | str) else patterns):
        matches = [path] if path.exists() else sorted(path.parent.glob(path.name))
        if not matches and set("*?") & set(str(path.parent)):
            raise ValueError(f"{path}: only a file's name may have wildcards. List each folder.")
        if not matches:
            raise ValueError(f"no file matches {path}. Put the data there, or mend the path.")
        for match in matches:
            if match.is_dir():
                found.append(_saved_split(match, split))
            elif match.is_file() and os.access(match, os.R_OK):
                found.append(match)
            else:
                raise ValueError(f"{match} is no regular file, or may not be read.")
    return found


def saved_splits(folder: Path) -> dict[str, Path]:
    """The folder of each split that `save_to_disk` wrote, if it did. A lone one is "train"."""
    if (folder / "state.json").is_file():
        return {"train": folder}
    if (index := folder / "dataset_dict.json").is_file():
        try:
            return {name: folder / name for name in json.loads(index.read_bytes())["splits"]}
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{index} is damaged. Save the data set again.") from None
    return {}


def shards_of(folder: Path) -> list[Path]:
    """The Arrow files of a saved data set. Its folder may have others, which `map` left there."""
    import datasets

    try:
        saved = datasets.Dataset.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:
        raise ConfigError(
            f"{folder} cannot be loaded ({type(error).__name__}: {error}). Save the data set again."
        ) from error
    return [Path(shard["filename"]) for shard in saved.cache_files]


def _saved_split(folder: Path, split: str) -> Path:
    splits = saved_splits(folder)
    if not splits:
        suffixes = sorted(file.suffix for file in folder.iterdir() if file.suffix) or [".jsonl"]
        raise ValueError(
            f"{folder} is a folder, but none that save_to_disk wrote. Name its files, as in "
            f"{folder}/*{max(suffixes, key=suffixes.count)}."
        )
    if folder in splits.values():
        return folder
    for name in _SPLIT_NAMES[split]:
        if name in splits:
            return splits[name]
    raise ValueError(
        f"{folder} has no split '{_SPLIT_NAMES[split][0]}', but {', '.join(splits)}. Name the "
        f"folder of one, as in {splits[max(splits)]}."
    )
