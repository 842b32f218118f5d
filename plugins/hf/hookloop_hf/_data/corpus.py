"""All the sources of a run, as one dataset for each split."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_hf._data.forms import record_of
from hookloop_hf._data.packing import PackedText
from hookloop_hf._data.parsing import RowParser
from hookloop_hf._data.parts import parts_of
from hookloop_hf._data.samples import Scan, scan
from hookloop_hf._data.sources import HELD_OUT, MixedDataset, Samples, Source
from hookloop_hf._notices import Notices
from hookloop_hf._tokens.encoder import SampleEncoder
from hookloop_hf._tokens.records import LineError

_SPOT_CHECKED = 64


def check_sources(_task: object, _field: object, sources: Mapping[str, Source]) -> None:
    for name in sources:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} will name metrics. Use letters, digits, '_', '.' and '-'.")
    weights = {name: source.weight for name, source in sources.items() if source.has("train")}
    if not weights:
        raise ValueError("there is nothing to train on. Write {NAME: {files: train.jsonl}}.")
    if any(weights.values()) and (lacking := [name for name in weights if not weights[name]]):
        raise ValueError(f"'{lacking[0]}' has no weight, as others do. Give all one, or none.")


@attrs.define(eq=False)
class Corpus:
    """Owns the sources, and the checksums by which a resume notices changed samples."""

    _sources: Mapping[str, Source]
    _encoder: SampleEncoder
    _seed: int
    _notices: Notices
    _checksums: dict[str, list[int]] = attrs.field(init=False, factory=dict)
    _scans: dict[tuple[str, str], Scan] = attrs.field(init=False, factory=dict)

    def dataset(self, split: str) -> MixedDataset | None:
        if split not in ("train", *HELD_OUT):
            return None
        # Sorting keeps the order in the YAML from changing the result.
        sources = {name: s for name, s in sorted(self._sources.items()) if s.has(split)}
        found = {name: self._samples(name, split) for name in sources}
        if split != "train":
            self._warn_of_overlap(found, split)
            return self._spot_check(MixedDataset(found), split) if found else None
        self._checksums = {name: self._scans[name, split].checksums for name in sources}
        weights = [source.weight for source in sources.values() if source.weight]
        return self._spot_check(MixedDataset(found, weights, self._seed), split)

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self._checksums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # This only warns, because a run that stopped at a bad line must be able to resume once the
        # line is mended.
        for source, checksums in state["checksums"].items():
            if self._checksums.get(source, checksums) != checksums:
                self._notices.warn(
                    f"{source}: the training samples have changed since the checkpoint"
                )

    def _samples(self, name: str, split: str) -> Samples:
        source = self._sources[name]
        origin = "train" if split in source.shares else split
        if (name, origin) not in self._scans:
            self._scans[name, origin] = self._scan(name, origin)
        found = self._scans[name, origin]
        if samples := found.splits[split]:
            return PackedText(samples, self._encoder.max_length) if source.pack else samples
        if any(found.splits.values()):
            why = "there are too few distinct samples to hold any out. Remove the share"
        elif found.left_out:
            why = "`convert` returned None for every row. Have it return the sample"
        else:
            why = "there are no samples. Check the source's files, or its split"
        raise ConfigError(f"{name} ({split}): {why}.")

    def _scan(self, name: str, split: str) -> Scan:
        source = self._sources[name]
        parser = RowParser(source.columns, source.convert, _takes_system(self._encoder))
        shares = source.shares if split == "train" else {}
        found = scan(parts_of(source, split, self._notices), parser, self._encoder, split, shares)
        if found.left_out:
            self._notices.info(f"{name} ({split}): `convert` leaves out {found.left_out:,} rows")
        for key, column in source.columns.items():
            if column is not None and found.columns and column not in found.columns:
                self._notices.warn(
                    f"{name} ({split}): no row has '{column}', which `columns` names for "
                    f'"{key}". {suggest(column, sorted(found.columns))}'
                )
        return found

    def _warn_of_overlap(self, held_out: Mapping[str, Samples], split: str) -> None:
        """Warns of rows that are trained on too, as by a pattern such as `data/*.jsonl`."""
        trained = defaultdict(list)
        for found in self._scans.values():
            for file, rows in found.splits["train"].parts if "train" in found.splits else ():
                trained[file.path.resolve()].append(rows)
        what = "validation" if split == "val" else "the test"
        for samples in held_out.values():
            for file, rows in samples.parts:
                if any(np.isin(rows, others).any() for others in trained[file.path.resolve()]):
                    self._notices.warn(
                        f"{file.path} is trained on too, so {what} flatters the model"
                    )

    def _spot_check(self, mix: MixedDataset, split: str) -> MixedDataset:
        """Tokenizes a few samples from all over each source, to report problems before training."""
        for name, samples in mix.sources.items():
            size, limit = len(samples), self._encoder.max_length
            count = min(size, _SPOT_CHECKED)
            tried = [samples[index * size // count] for index in range(count)]
            where = f"{name} ({split})"
            if not any(tokens.targets for tokens in tried):
                raise ConfigError(
                    f"{where}: none of {count} samples tried has anything to learn in its first "
                    f"{limit} tokens. Raise task.max_length, or shorten the prompts."
                )
            quota = mix.quotas[name]
            share = f", {quota:,} an epoch" if quota != size else ""
            self._notices.info(f"{where}: {size:,} sample{'s' * (size > 1)}{share}")
            for sentence, lost in samples.losses.counts.items():
                first = samples.losses.first_places[sentence]
                self._notices.warn(
                    f"{where}: in {lost:,} of {size:,} samples, first at {first}: {sentence}"
                )
            if cut := sum(tokens.truncated for tokens in tried):
                self._notices.warn(
                    f"{where}: {cut} of {count} samples tried are truncated to {limit:,} tokens "
                    "(task.max_length)"
                )
        return mix


def _takes_system(encoder: SampleEncoder) -> bool:
    messages = [{"role": role, "content": "Hello."} for role in ("system", "user", "assistant")]
    try:
        encoder.check(record_of({"messages": messages}))
    except LineError:
        return False
    return True
