"""The samples' lengths, which `train.micro_batch_tokens` needs before it can fetch them."""

from collections.abc import Sequence

import numpy as np

from hookloop import Run
from hookloop_hf._data.sources import MixedDataset
from hookloop_hf._tokens.encoder import TokenizedSample


class MeasuredDataset:
    """Owns the length of each sample of a mix. The ranks share the work of tokenizing them."""

    def __init__(self, mix: MixedDataset, run: Run) -> None:
        self._mix = mix
        self._lengths = {}
        for name, samples in mix.sources.items():
            places = range(run.rank, len(samples), run.world_size)
            mine = np.fromiter((len(samples[place].ids) for place in places), np.int32)
            self._lengths[name] = np.empty(len(samples), np.int32)
            for rank, theirs in enumerate(run.all_gather(mine)):
                self._lengths[name][rank :: run.world_size] = theirs

    def __len__(self) -> int:
        return len(self._mix)

    def __getitem__(self, index: int) -> tuple[str, TokenizedSample]:
        return self._mix[index]

    def set_epoch(self, epoch: int) -> None:
        self._mix.set_epoch(epoch)

    def sample_lengths(self, indices: Sequence[int]) -> list[int]:
        return [int(self._lengths[name][place]) for name, place in map(self._mix.origin, indices)]
