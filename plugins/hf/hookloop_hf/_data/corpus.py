"""All the sources of a run, as one dataset for each split."""

import re
import zlib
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
from hookloop_hf._data.samples import Part, Scan, SourceDataset, scan
from hookloop_hf._data.sources import HELD_OUT, MixedDataset, Samples, Source
from hookloop_hf._data.upgrade import is_corrected
from hookloop_hf._notices import Notices
from hookloop_hf._tokens.encoder import SampleEncoder, TokenizedSample
from hookloop_hf._tokens.records import LineError

_SPOT_CHECKED = 64
_CHECKED_AFTER_UPGRADE = 2000
_SLOW_TO_CHECK = 50_000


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
    """Owns the sources, and the checksums by which a resume notices changes to them."""

    _sources: Mapping[str, Source]
    _encoder: SampleEncoder
    _seed: int
    _notices: Notices
    _checksums: dict[str, list[int]] = attrs.field(init=False, factory=dict)
    _token_checksums: dict[str, int] = attrs.field(init=False, factory=dict)
    _scans: dict[tuple[str, str], Scan] = attrs.field(init=False, factory=dict)

    def dataset(self, split: str) -> MixedDataset | None:
        if split not in ("train", *HELD_OUT) or not (found := self.samples(split)):
            return None
        weights = [self._sources[name].weight for name in found if split == "train"]
        mix = MixedDataset(found, [weight for weight in weights if weight], self._seed)
        for name, samples in found.items():
            size, quota = len(samples), mix.quotas[name]
            share = f", {quota:,} an epoch" if quota != size else ""
            noun = "packed row" if isinstance(samples, PackedText) else "sample"
            self._notices.info(f"{name} ({split}): {size:,} {noun}{'s' * (size > 1)}{share}")
            tried = [samples[index] for index in spread(_SPOT_CHECKED, size)]
            self._check_lengths(f"{name} ({split})", samples, tried)
            if split == "train":
                self._checksums[name] = self._scans[name, split].checksums
                numbers = np.concatenate([[*tokens.ids, *tokens.labels] for tokens in tried])
                self._token_checksums[name] = zlib.crc32(numbers.astype("<i4").tobytes())
        return mix

    def samples(self, split: str) -> dict[str, Samples]:
        """The samples of each source that has this split. It warns of what they lose."""
        # Sorting keeps the order in the YAML from changing the result.
        names = [name for name in sorted(self._sources) if self._sources[name].has(split)]
        found = {name: self._samples(name, split) for name in names}
        if split != "train":
            self._warn_of_overlap(found, split)
        width = self._encoder.max_length
        return {
            name: PackedText(samples, width) if self._sources[name].pack else samples
            for name, samples in found.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self._checksums, "token_checksums": self._token_checksums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # This only warns, because a run that stopped at a bad line must be able to resume once the
        # line is mended.
        for name in filter(self._checksums.__contains__, state["checksums"]):
            if self._checksums[name] != state["checksums"][name]:
                self._notices.warn(
                    f"{name}: the training samples have changed since the checkpoint"
                )
            elif "token_checksums" not in state:
                self._warn_of_corrections(name)
            elif self._token_checksums[name] != state["token_checksums"][name]:
                self._notices.warn(
                    f"{name}: the same rows give other tokens or targets than at the checkpoint. "
                    "If you did not mean that, restore the chat template and the tokenizer. "
                    "`hookloop show-hf` prints what the model now gets."
                )

    def _samples(self, name: str, split: str) -> SourceDataset:
        origin = "train" if split in self._sources[name].shares else split
        if (name, origin) not in self._scans:
            self._scans[name, origin] = self._scan(name, origin)
        found = self._scans[name, origin]
        if samples := found.splits[split]:
            for sentence, count in samples.losses.counts.items():
                self._notices.warn(
                    f"{name} ({split}): in {count:,} of {len(samples):,} samples, first at "
                    f"{samples.losses.first_places[sentence]}: {sentence}"
                )
            return samples
        if any(found.splits.values()):
            why = "there are too few distinct samples to hold any out. Remove the share"
        elif found.left_out:
            why = "`convert` returned None for every row. Have it return the sample"
        else:
            why = "there are no samples. Check the source's files, or its split"
        raise ConfigError(f"{name} ({split}): {why}.")

    def _scan(self, name: str, split: str) -> Scan:
        source, where = self._sources[name], f"{name} ({split})"
        parts = parts_of(source, split, self._notices, name)
        if (size := sum(len(rows) for _, rows in parts)) >= _SLOW_TO_CHECK:
            self._notices.info(f"{where}: checking {size:,} rows")
        found = scan(
            parts,
            self._parser(source, parts),
            self._encoder,
            split,
            source.shares if split == "train" else {},
            skip_bad_rows=source.skip_bad_rows,
        )
        if found.left_out:
            self._notices.info(f"{where}: `convert` leaves out {found.left_out:,} rows")
        if count := found.bad.count:
            place, problem = found.bad.first[0]
            rows = f"{count:,} bad rows are" if count > 1 else "1 bad row is"
            self._notices.warn(f"{where}: {rows} left out, first at {place}: {problem}")
        for key, column in source.columns.items():
            if column is not None and found.columns and column not in found.columns:
                self._notices.warn(
                    f"{where}: no row has '{column}', which `columns` names for "
                    f'"{key}". {suggest(column, sorted(found.columns))}'
                )
        return found

    def _parser(self, source: Source, parts: list[Part]) -> RowParser:
        # Version 0.1 read plain JSON Lines, and trained on the "text" of an Alpaca row there.
        is_released = source.dataset is None and not any(file.is_copy for file, _ in parts)
        prefers_alpaca = bool(self._encoder.tokenizer.chat_template) and not is_released
        takes_system = _takes_system(self._encoder)
        return RowParser(source.columns, source.convert, takes_system, prefers_alpaca)

    def _warn_of_overlap(self, held_out: Mapping[str, SourceDataset], split: str) -> None:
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

    def _check_lengths(self, where: str, samples: Samples, tried: list[TokenizedSample]) -> None:
        """Tokenizing every sample would take long, so this goes by a few and by the largest."""
        limit = self._encoder.max_length
        if not any(tokens.targets for tokens in tried):
            raise ConfigError(
                f"{where}: none of {len(tried)} samples tried has anything to learn in its first "
                f"{limit} tokens. Raise task.max_length, or shorten the prompts."
            )
        if isinstance(samples, PackedText):
            return
        if cut := sum(tokens.truncated for tokens in tried):
            which = f"{cut} of {len(tried)} samples tried"
        elif cut := sum(samples[index].truncated for index in samples.largest(_SPOT_CHECKED)):
            which = f"at least {cut} of {len(samples):,} samples"
        else:
            return
        self._notices.warn(
            f"{where}: {which} are truncated to {limit:,} tokens. To keep them whole, raise "
            "task.max_length. `hookloop show-hf` prints their lengths."
        )

    def _warn_of_corrections(self, name: str) -> None:
        if self._sources[name].columns or self._sources[name].convert:
            return  # Version 0.1 had neither, so the user has asked for other samples.
        samples = self._scans[name, "train"].splits["train"]
        tried = spread(_CHECKED_AFTER_UPGRADE, len(samples))
        if found := [i for i in tried if is_corrected(samples, i, self._encoder.tokenizer)]:
            self._notices.warn(
                f"{name}: {len(found):,} of {len(tried):,} samples tried, first at "
                f"{samples.place(found[0])}, now have other tokens or targets than in hookloop "
                "0.1, which began this run and lost a part of them or their stop token. The loss "
                "may jump. `hookloop show-hf` prints what the model now gets."
            )


def spread(count: int, size: int) -> list[int]:
    """Up to `count` indices from all over a sequence of that `size`."""
    count = min(count, size)
    return [n * size // count for n in range(count)]


def _takes_system(encoder: SampleEncoder) -> bool:
    messages = [{"role": role, "content": "Hello."} for role in ("system", "user", "assistant")]
    try:
        encoder.check(record_of({"messages": messages}))
    except LineError:
        return False
    return True
