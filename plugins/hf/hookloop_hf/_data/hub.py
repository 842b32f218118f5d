"""Finds the files of a data set on the hub, or in a folder that is laid out like one."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop.kit import atomic_replace, suggest
from hookloop_hf._data.cache import cache_folder
from hookloop_hf._data.files import saved_splits, shards_of
from hookloop_hf._notices import Notices

_OWN_READERS = ("JsonConfig", "CsvConfig", "ParquetConfig", "ArrowConfig")


@attrs.frozen
class HubDataset:
    """Owns the name of a data set, and fetches the files of one split at a time."""

    _name: str
    _config: str | None
    _revision: str | None
    _notices: Notices

    def files(self, split: str) -> list[Path]:
        is_local = os.path.isdir(self._name)
        if is_local and (saved := saved_splits(Path(self._name))):
            return shards_of(saved[self._require(split, saved)])
        try:
            with _without_side_requests():
                return self._files_in(self._builder(), split) if is_local else self._fetch(split)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the data set {self._name} cannot be loaded. {type(error).__name__}: {error}\n"
                "Check the source's dataset, config and revision, the connection, and for a "
                "private or gated data set, HF_TOKEN."
            ) from error

    def _fetch(self, split: str) -> list[Path]:
        """Notes the files that the hub gave, so that a later launch can do without the hub."""
        from datasets.exceptions import DatasetNotFoundError

        asked = json.dumps([self._name, self._config, self._revision, split])
        with cache_folder() as folder:
            note = folder / f"{hashlib.sha256(asked.encode()).hexdigest()[:32]}.json"
        earlier = _files_noted_in(note)
        if earlier and re.fullmatch(r"[0-9a-f]{40}", self._revision or ""):  # It cannot change.
            return earlier
        try:
            builder = self._builder()
        except Exception as error:
            if not earlier or isinstance(error, DatasetNotFoundError):
                raise
            builder = None
        # Without the hub, `datasets` falls back on whichever revision it prepared last.
        if builder is None or builder.name == "cache":
            if earlier:
                self._notices.info(
                    f"{self._name}: the hub gave no answer, so '{split}' is as it was last fetched"
                )
                return earlier
            if self._revision not in (None, "main", builder.hash):
                raise ConnectionError(f"revision {self._revision} has not been fetched before.")
            return self._files_in(builder, split)
        files = self._files_in(builder, split)
        with suppress(OSError), atomic_replace(note) as draft:  # A shared cache may be read-only.
            draft.write_text(json.dumps([str(file) for file in files]))
        return files

    def _builder(self) -> Any:
        import datasets

        path = self._name
        if not os.path.isdir(path) and not path.startswith("hf://"):
            path = f"hf://datasets/{path}"  # A bare "json" or "text" would name a file reader.
        return datasets.load_dataset_builder(path, self._config, revision=self._revision)

    def _files_in(self, builder: Any, split: str) -> list[Path]:
        import datasets

        if _has_plain_files(builder.config):
            # Our readers keep each value as it is, and only this split is downloaded.
            urls = builder.config.data_files[self._require(split, builder.config.data_files)]
            return [Path(file) for file in datasets.DownloadManager().download(list(urls))]
        builder.download_and_prepare()
        prepared = builder.as_dataset(self._require(split, builder.info.splits))
        return [Path(shard["filename"]) for shard in prepared.cache_files]

    def _require(self, split: str, splits: Mapping[Any, object]) -> str:
        if split not in (names := [str(name) for name in splits]):
            raise ConfigError(f"{self._name} has no split '{split}'. {suggest(split, names)}")
        return split


def split_names(expression: str) -> list[str]:
    """The splits that an expression such as `train[:10%]+extra` draws on."""
    return [part.partition("[")[0].strip() for part in expression.split("+")]


def split_ranges(expression: str, sizes: Mapping[str, int]) -> list[tuple[str, range]]:
    """The rows that the expression takes from each split, by the rules of `datasets`."""
    import datasets

    try:
        parts = datasets.ReadInstruction.from_spec(expression).to_absolute(sizes)
    except ValueError as error:
        raise ConfigError(
            f"'{expression}' is no split ({error}). Write it like train, train[:1000] or "
            "train[90%:]."
        ) from None
    return [(part.splitname, range(part.from_, part.to)) for part in parts]


def _has_plain_files(config: Any) -> bool:
    """Whether we can read the files: the data set's card asks for no special way to do so."""
    import datasets

    if type(config).__name__ not in _OWN_READERS:
        return False
    general = {field.name for field in dataclasses.fields(datasets.BuilderConfig)}
    special = {field.name for field in dataclasses.fields(config)} - general - {"sep", "features"}
    default = type(config)()
    return all(getattr(config, name) == getattr(default, name) for name in special)


def _files_noted_in(note: Path) -> list[Path]:
    files = [Path(file) for file in json.loads(note.read_bytes())] if note.exists() else []
    return files if all(map(Path.is_file, files)) else []


@contextmanager
def _without_side_requests() -> Iterator[None]:
    """Keeps `datasets` from reporting the download, and from asking the viewer's server."""
    from datasets import config

    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT = before
