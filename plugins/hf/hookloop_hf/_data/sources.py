"""The named sources of samples, and their mix."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from hookloop import Function
from hookloop.kit import suggest
from hookloop_hf._data.files import find_files
from hookloop_hf._data.in_memory import Dataset, splits_of
from hookloop_hf._data.packing import PackedText
from hookloop_hf._data.samples import SourceDataset, locate
from hookloop_hf._data.unused import MEANINGFUL_KEYS
from hookloop_hf._tokens.encoder import TokenizedSample

HELD_OUT = ("val", "test")
Samples: TypeAlias = SourceDataset | PackedText


def _check_files(_source: object, field: "attrs.Attribute[Any]", patterns: list[Path]) -> None:
    find_files(patterns, field.name.rpartition("_")[0] or "train")


def _check_dataset(_source: object, _field: object, dataset: Any) -> None:
    if not isinstance(dataset, str | Path | None):
        splits_of(dataset)
    if isinstance(dataset, Path) and not dataset.is_dir():
        raise ValueError(f"{dataset} is no folder. Mend the path, or name a file in 'files'.")


def _check_weight(_source: object, _field: object, weight: float | None) -> None:
    if weight is not None and not 0 < weight < math.inf:
        raise ValueError("a weight must be above 0, and finite. For none, remove the 'files'.")


def _check_share(_source: object, _field: object, share: float) -> None:
    if not 0 <= share < 1:
        raise ValueError("a share must be from 0 to below 1. For 5%, write 0.05.")


def _check_columns(_source: object, _field: object, columns: Mapping[str, str | None]) -> None:
    for key, column in columns.items():
        if column is not None and key not in MEANINGFUL_KEYS:
            hint = suggest(key, sorted(MEANINGFUL_KEYS))
            if column in MEANINGFUL_KEYS:
                hint = f"Your column's name comes second: {{{column}: {key}}}."
            raise ValueError(f"'{key}' is no key of a sample. {hint}")


@attrs.frozen(kw_only=True)
class Source:
    """Samples whose loss and tokens are reported under one name."""

    files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The samples to train on: JSON Lines, a JSON array, CSV or TSV, each perhaps compressed,
    Parquet, Arrow, or a folder that `save_to_disk` wrote. A file's name may have wildcards, as in
    `chat/*.jsonl`."""
    val_files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The samples to validate on."""
    test_files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The samples to test on, when training ends."""
    dataset: str | Path | Dataset | dict[str, Any] | None = attrs.field(
        default=None, validator=_check_dataset
    )
    """In place of `files`: a data set's name on the hub, or its folder. From Python, it may be a
    `Dataset` or a `DatasetDict`."""
    config: str | None = None
    """Which of the data set's configurations to take, which the hub calls subsets."""
    revision: str | None = None
    """The data set's branch, tag or commit on the hub."""
    split: str | None = "train"
    """The data set's split to train on, or a slice such as `train[:10%]`. With null, the data set
    is only evaluated on."""
    val_split: str | None = None
    """The data set's split to validate on."""
    test_split: str | None = None
    """The data set's split to test on."""
    val_share: float = attrs.field(default=0.0, validator=_check_share)
    """About this share of the training samples is held out to validate on."""
    test_share: float = attrs.field(default=0.0, validator=_check_share)
    """About this share of the training samples is held out to test on."""
    columns: dict[str, str | None] = attrs.field(factory=dict, validator=_check_columns)
    """The column that holds each key of a sample, as in `{instruction: question, output: answer}`.
    A key that is given null is left out."""
    convert: Function | Callable[[dict[str, Any]], Any] | None = None
    """A function, as in `prepare.py:to_chat`, that takes a row and returns a sample, or None to
    leave the row out."""
    skip_bad_rows: bool = False
    """Leave out the rows that would be errors, and warn of their number."""
    pack: bool = False
    """Put plain texts end to end, and cut them into rows of `max_length` tokens, which are then
    the samples. No text sees another, and none is truncated."""
    weight: float | None = attrs.field(default=None, validator=_check_weight)
    """Its share of the training samples, against the other sources' weights. Give all sources
    one, or none: each sample then comes once an epoch."""

    def __attrs_post_init__(self) -> None:
        if self.dataset is None:
            for name in ("config", "revision", "split", "val_split", "test_split"):
                if getattr(self, name) not in (None, attrs.fields_dict(Source)[name].default):
                    raise ValueError(f"'{name}' belongs to a 'dataset'. Name one, or remove it.")
        elif self.revision and not isinstance(self.dataset, str):
            raise ValueError("only a data set on the hub has revisions. Remove 'revision'.")
        elif self.config and not isinstance(self.dataset, str | Path):
            raise ValueError("a data set that is loaded has no configurations. Remove 'config'.")
        if self.files and self.split_of("train"):
            raise ValueError("'files' and 'dataset' both give samples. Make two sources of them.")
        for split in HELD_OUT:
            ways = [f"{split}_{way}" for way in ("files", "split", "share")]
            if len(given := [way for way in ways if getattr(self, way)]) > 1:
                raise ValueError(f"'{given[0]}' and '{given[1]}' are both set. Keep one.")
        if self.val_share + self.test_share >= 1:
            raise ValueError("'val_share' and 'test_share' leave nothing to train on. Lower them.")
        only_evaluates = any(map(self.has, HELD_OUT)) and not (self.weight or self.shares)
        if not (self.has("train") or only_evaluates):
            raise ValueError("there is nothing to train on. Set 'files' or 'dataset'.")

    @property
    def shares(self) -> dict[str, float]:
        """The splits that are held out of the training samples, with their shares."""
        shares = {"val": self.val_share, "test": self.test_share}
        return {split: share for split, share in shares.items() if share}

    def files_of(self, split: str) -> list[Path]:
        return {"train": self.files, "val": self.val_files, "test": self.test_files}[split]

    def split_of(self, split: str) -> str | None:
        """What the data set calls one of our splits."""
        names = {"train": self.split, "val": self.val_split, "test": self.test_split}
        return names[split] if self.dataset is not None else None

    def has(self, split: str) -> bool:
        return bool(self.files_of(split) or self.split_of(split) or split in self.shares)


class MixedDataset:
    """An epoch has as many samples as the sources together, shared out by weight.

    Each source goes round its samples in one fixed order, and an epoch takes up where the last
    left off. A sample thus depends on the seed, the epoch and the index alone.
    """

    def __init__(
        self, sources: Mapping[str, Samples], weights: Sequence[float] = (), seed: int = 0
    ) -> None:
        self.sources = sources
        sizes = [len(samples) for samples in sources.values()]
        self.quotas = dict(zip(sources, _apportion(sum(sizes), weights) or sizes, strict=True))
        self._names = list(sources)
        self._starts = [0, *accumulate(self.quotas.values())]
        self._epoch = 0
        # Core shuffles each epoch. These orders are for a source whose quota differs from its size,
        # so that the samples which an epoch takes from it are not simply the file's first.
        self._orders = {
            name: np.random.default_rng(zlib.crc32(f"{seed} {name}".encode())).permutation(size)
            for name, size in zip(sources, sizes, strict=True)
            if size != self.quotas[name]
        }

    def __len__(self) -> int:
        return self._starts[-1]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __getitem__(self, index: int) -> tuple[str, TokenizedSample]:
        name, place = self.origin(index)
        return name, self.sources[name][place]

    def origin(self, index: int) -> tuple[str, int]:
        """The source that gives this epoch's sample of that index, and its place there."""
        which, place = locate(self._starts, index)
        name = self._names[which]
        if (order := self._orders.get(name)) is not None:
            place = int(order[(self._epoch * self.quotas[name] + place) % len(order)])
        return name, place


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Splits `total` in proportion to `weights`. Each gets at least 1, even if the sum is more."""
    exact = [total * (weight / sum(weights)) for weight in weights]
    quotas = [max(1, int(share)) for share in exact]
    neediest = sorted(range(len(exact)), key=lambda index: quotas[index] - exact[index])
    for index in neediest[: max(0, total - sum(quotas))]:
        quotas[index] += 1
    return quotas
