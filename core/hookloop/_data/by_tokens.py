"""Batches from an indexable dataset that are sized in tokens, for `train.micro_batch_tokens`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookloop._config.problems import ConfigError
from hookloop._data.contents import Contents
from hookloop._data.indexed import AnyOrder, Indexed
from hookloop._data.source import Batching, Cursor

Places = NDArray[np.intp]
"""Places among the samples of a step."""


class ByTokens(Indexed):
    """Owns the cut of each step into batches that hold at most so many tokens, with their padding.

    A step has the samples that it would have had anyway. In training they are sorted by length and
    dealt to the ranks in turn, so that a batch has little padding and the ranks have like work. An
    evaluation keeps its order. Every rank works out every rank's cut, and so needs no collective
    to learn how many passes the others make.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        batching: Batching,
        contents: Contents,
        lengths_of: Callable[[list[int]], Any],
    ) -> None:
        super().__init__(dataset, collate, batching, contents)
        self._lengths_of = lengths_of
        self._order: AnyOrder | None = None

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        assert self._order is not None  # A feed reads an epoch's first batch before it asks.
        first = int(cursor.get("sample", 0))
        lengths = self._lengths(self._order.between(first, first + self._samples_in_step(cursor)))
        counts = [len(self._fill(share, lengths)) for share in self._shares(lengths)]
        return counts[self.batching.rank], max(counts)

    def _order_of(self, epoch: int) -> AnyOrder:
        self._order = super()._order_of(epoch)
        return self._order

    def _cut(self, order: AnyOrder, first: int, samples: int) -> list[tuple[int, list[int]]]:
        indices = order.between(first, first + samples)
        lengths = self._lengths(indices)
        batches = self._fill(self._shares(lengths)[self.batching.rank], lengths)
        found = [(first + int(batch[0]), [indices[place] for place in batch]) for batch in batches]
        return found or [(first, [])]

    def _shares(self, lengths: NDArray[Any]) -> list[Places]:
        batching, ranks = self.batching, range(self.batching.world_size)
        if batching.split != "train":
            return [np.array(batching.share(len(lengths), rank), np.intp) for rank in ranks]
        longest_first = np.argsort(-lengths, kind="stable")
        return [longest_first[rank :: len(ranks)] for rank in ranks]

    def _fill(self, share: Places, lengths: NDArray[Any]) -> list[Places]:
        """A sample that is over the limit by itself is a batch of its own."""
        limit, most = self.batching.batch_tokens or 0, self.batching.batch_size
        starts, count, longest = [], 0, 0
        for place, length in enumerate(lengths[share].tolist()):
            count, longest = count + 1, max(longest, length)
            if count > 1 and (count > most or count * longest > limit):
                starts.append(place)
                count, longest = 1, length
        return np.split(share, starts) if len(share) else []

    def _lengths(self, indices: list[int]) -> NDArray[np.int64]:
        lengths = np.asarray(self._lengths_of(indices) if indices else np.empty(0, int))
        if lengths.shape != (len(indices),) or lengths.dtype.kind not in "iu":
            raise ConfigError(
                f"sample_lengths of the '{self.batching.split}' data gave {lengths!r:.60} for "
                f"{len(indices)} indices. It must give one whole number for each."
            )
        return lengths.astype(np.int64)
