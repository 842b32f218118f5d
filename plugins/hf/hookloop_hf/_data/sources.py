"""The named sources of samples, and their mix."""

import math
import os
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import attrs
import numpy as np

from hookloop_hf._data.jsonl import JsonLinesFile
from hookloop_hf._tokens.encoder import SampleEncoder, TokenizedSample
from hookloop_hf._tokens.records import Record


def find_files(patterns: Iterable[Path]) -> list[Path]:
    found = []
    for path in map(Path, patterns):
        matches = [path] if path.exists() else sorted(path.parent.glob(path.name))
        if not matches and set("*?") & set(str(path.parent)):
            raise ValueError(f"{path}: only a file's name may have wildcards. List each folder.")
        if not matches:
            raise ValueError(f"no file matches {path}. Put the data there, or mend the path.")
        for match in matches:
            if match.is_dir():
                raise ValueError(f"{match} is a folder. Name its files, as in {match}/*.jsonl.")
            if not (match.is_file() and os.access(match, os.R_OK)):
                raise ValueError(f"{match} is no regular file, or may not be read.")
        found += matches
    return found


def _check_files(_source: object, _field: object, patterns: list[Path]) -> None:
    find_files(patterns)


def _check_weight(_source: object, _field: object, weight: float | None) -> None:
    if weight is not None and not 0 < weight < math.inf:
        raise ValueError("a weight must be above 0, and finite. For none, remove the 'files'.")


@attrs.frozen(kw_only=True)
class Source:
    """JSON Lines files whose loss and tokens are reported under one name."""

    files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The samples to train on. A file's name may have wildcards, as in `chat/*.jsonl`."""
    val_files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The samples to validate on."""
    weight: float | None = attrs.field(default=None, validator=_check_weight)
    """Its share of the training samples, against the other sources' weights. Give all sources
    one, or none: each sample then comes once an epoch."""

    def __attrs_post_init__(self) -> None:
        if not self.files and (self.weight or not self.val_files):
            raise ValueError("there is nothing to train on. Set 'files'.")


class SourceDataset:
    """The samples of some files, end to end."""

    def __init__(self, patterns: Iterable[Path], encoder: SampleEncoder) -> None:
        self._encoder = encoder
        self.losses: dict[str, tuple[int, str]] = {}
        self.files = [JsonLinesFile(path, self._check) for path in find_files(patterns)]
        self._starts = [0, *accumulate(map(len, self.files))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> TokenizedSample:
        file, line = _locate(self._starts, index)
        return self.files[file].read(line, self._encoder.encode)

    def _check(self, record: Record, place: str) -> None:
        for sentence in dict.fromkeys(self._encoder.check(record)):
            count, first = self.losses.get(sentence, (0, place))
            self.losses[sentence] = count + 1, first


class MixedDataset:
    """An epoch has as many samples as the sources together, shared out by weight.

    Each source goes round its samples in one fixed order, and an epoch takes up where the last
    left off. A sample thus depends on the seed, the epoch and the index alone.
    """

    def __init__(
        self, sources: Mapping[str, SourceDataset], weights: Sequence[float] = (), seed: int = 0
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
        which, place = _locate(self._starts, index)
        name = self._names[which]
        if (order := self._orders.get(name)) is not None:
            place = int(order[(self._epoch * self.quotas[name] + place) % len(order)])
        return name, self.sources[name][place]


def _locate(starts: Sequence[int], index: int) -> tuple[int, int]:
    index = range(starts[-1])[index]
    part = bisect_right(starts, index) - 1
    return part, index - starts[part]


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Splits `total` in proportion to `weights`. Each gets at least 1, even if the sum is more."""
    exact = [total * (weight / sum(weights)) for weight in weights]
    quotas = [max(1, int(share)) for share in exact]
    neediest = sorted(range(len(exact)), key=lambda index: quotas[index] - exact[index])
    for index in neediest[: max(0, total - sum(quotas))]:
        quotas[index] += 1
    return quotas
