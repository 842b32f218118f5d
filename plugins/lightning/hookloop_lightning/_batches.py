"""Gives hookloop the batches of Lightning's loaders, as many on every rank.

A module may change its weights in any hook, or wait for the other ranks there. So a rank that has
no batch for a round runs a padding batch, which has no weight.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from hookloop_lightning._dealing import DealtLoader
from hookloop_lightning._item import Item, Padding
from hookloop_lightning._passing import PassedLoader
from hookloop_lightning._ranks import Ranks
from hookloop_lightning._samplers import can_be_dealt


def _share_of(loader: Any, ranks: Ranks, *, trains: bool, least: int) -> DealtLoader | PassedLoader:
    if can_be_dealt(loader, ranks):
        return DealtLoader(loader, ranks, trains=trains, least=least)
    return PassedLoader(loader, ranks)


class TrainingBatches:
    """Owns this rank's place in the epoch of the training loader."""

    def __init__(self, loader: Any, ranks: Ranks, *, least: int) -> None:
        """No batch is cut into parts of fewer than `least` samples."""
        self._ranks = ranks
        self._least = least
        self._done = 0
        self._skips: deque[int] = deque()
        """A plain number would be taken by core for a counter of the loader's, and restored."""
        self.use(loader)

    def use(self, loader: Any) -> None:
        self._share = _share_of(loader, self._ranks, trains=True, least=self._least)
        # Core looks here for the workers that it protects from signals, and for the dataset.
        self._readers = self._share.readers()
        self.dataset = getattr(loader, "dataset", None)
        # Core refuses a resume with another number. Dealt batches do not depend on it.
        is_dealt = isinstance(self._share, DealtLoader)
        self.num_workers = 0 if is_dealt else sum(each.num_workers for each in self._readers)
        if self._share.can_seek:  # Without these two, core resumes by replaying the epoch.
            self.state_dict, self.load_state_dict = self._state, self._load_state

    def skip(self, batches: int) -> None:
        """Has the next epoch begin after so many of this rank's batches."""
        self._skips.append(batches)

    def __len__(self) -> int:
        return len(self._share)

    def set_epoch(self, epoch: int) -> None:
        self._share.set_epoch(epoch)
        self._done = 0

    def __iter__(self) -> Iterator[Item | Padding]:
        self._done += self._skips.pop() if self._skips else 0
        item = None
        for item in self._share.items(after=self._done):
            self._done += 1
            yield Padding(item) if item.is_padding else item
        if item is not None:  # Core reads a batch ahead, so this one has not been used yet.
            item.is_last = True
        self._done = 0

    def _state(self) -> dict[str, Any]:
        return {"done": self._done, **self._share.place()}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self._done = state["done"]
        self._share.seek(state)


class EvaluationBatches:
    """Owns the loaders of one stage. Lightning has one epoch for all, so they are one split."""

    def __init__(self, ranks: Ranks, max_samples: int | None) -> None:
        self._ranks = ranks
        self._max_samples = max_samples
        self._shares: list[DealtLoader | PassedLoader] = []
        self._readers: list[DataLoader[Any]] = []

    def use(self, loaders: Sequence[Any]) -> None:
        self._shares = [_share_of(each, self._ranks, trains=False, least=1) for each in loaders]
        self._readers = [reader for share in self._shares for reader in share.readers()]

    def lengths(self) -> list[float]:
        return [length_of(share) for share in self._shares]

    def set_epoch(self, epoch: int) -> None:
        for share in self._shares:
            share.set_epoch(epoch)

    def __iter__(self) -> Iterator[Item]:
        items: Iterator[Item] = (
            each for number in range(len(self._shares)) for each in self._of_loader(number)
        )
        if self._max_samples is not None:
            # Core would end each rank by its own count, in which a capped item is one sample.
            items = itertools.islice(items, max(1, self._max_samples // self._ranks.size))
        # Core takes a split with no batch for a mistake, and Lightning does not.
        first = next(items, None)
        yield Item(None, None) if first is None else first
        yield from items

    def _of_loader(self, number: int) -> Iterator[Item]:
        left = self._max_samples
        for index, item in enumerate(self._shares[number].items(after=0)):
            item.loader, item.index = number, index
            if left is not None:
                item.counted, left = 1, left - sum(self._ranks.gather(item.weight))
            yield item
            if left is not None and left <= 0:
                return


def length_of(batches: Any) -> float:
    """As Lightning gives it: infinite for data that does not know."""
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return float("inf")
