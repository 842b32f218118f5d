"""All the sources of a run, as one dataset for each split."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop_hf._data.sources import MixedDataset, Source, SourceDataset, find_files
from hookloop_hf._notices import Notices
from hookloop_hf._tokens.encoder import SampleEncoder

_SPOT_CHECKED = 64


def check_sources(_task: object, _field: object, sources: Mapping[str, Source]) -> None:
    for name in sources:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} will name metrics. Use letters, digits, '_', '.' and '-'.")
    weights = {name: source.weight for name, source in sources.items() if source.files}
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

    def dataset(self, split: str) -> MixedDataset | None:
        # Sorting keeps the order in the YAML from changing the result.
        sources = sorted(self._sources.items())
        if split not in ("train", "val"):
            return None
        if split == "val":
            self._warn_of_overlap()
            found = {
                n: SourceDataset(s.val_files, self._encoder) for n, s in sources if s.val_files
            }
            return self._spot_check(MixedDataset(found), split) if found else None
        found = {n: SourceDataset(s.files, self._encoder) for n, s in sources if s.files}
        self._checksums = {n: [file.checksum() for file in s.files] for n, s in found.items()}
        weights = [source.weight for _, source in sources if source.weight]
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

    def _warn_of_overlap(self) -> None:
        """Warns of validation files that a pattern such as `data/*.jsonl` trains on too."""
        sources = self._sources.values()
        trained = {path.resolve() for source in sources for path in find_files(source.files)}
        for path in find_files(pattern for source in sources for pattern in source.val_files):
            if path.resolve() in trained:
                self._notices.warn(f"{path} is trained on too, so validation flatters the model")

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
            for sentence, (lost, first) in samples.losses.items():
                self._notices.warn(
                    f"{where}: in {lost:,} of {size:,} samples, first at {first}: {sentence}"
                )
            if cut := sum(tokens.truncated for tokens in tried):
                self._notices.warn(
                    f"{where}: {cut} of {count} samples tried are truncated to {limit:,} tokens "
                    "(task.max_length)"
                )
        return mix
