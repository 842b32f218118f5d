"""Passes on the batches of a loader whose indices cannot be dealt, such as a stream's."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hookloop.kit import count_samples, leaves
from hookloop_lightning._internals import combined_mode
from hookloop_lightning._item import Item
from hookloop_lightning._ranks import Ranks
from hookloop_lightning._samplers import (
    announce_epoch,
    has_common_samples,
    is_alike_on_all_ranks,
    is_indexed,
    seed_all,
)

logger = logging.getLogger("hookloop")


class PassedLoader:
    """Owns a loader that batches and orders its data by itself.

    Where Lightning would give it a DistributedSampler, every rank reads all its batches and keeps
    its own. Any other is taken to give each rank its share, as it must under Lightning.
    """

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self.can_seek = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._loader = loader
        self._ranks = ranks
        self._is_combined = hasattr(loader, "flattened")
        self._inner: list[Any] = loader.flattened if self._is_combined else [loader]
        self._takes_turns = ranks.size > 1 and all(
            is_indexed(each) and is_alike_on_all_ranks(each, ranks) for each in self._inner
        )
        self._is_compared = False
        if ranks.size > 1 and not self._takes_turns:
            indexed = filter(is_indexed, self._inner)
            if any(has_common_samples(each, ranks) for each in indexed):
                self._is_compared = True
                self._warn("the ranks draw the same samples")
        self._has_sought = False
        self._draws = 0

    def readers(self) -> list[DataLoader[Any]]:
        return [each for each in self._inner if isinstance(each, DataLoader)]

    def __len__(self) -> int:
        length = self._whole_length()
        return -(-length // self._ranks.size) if self._takes_turns else length

    def _whole_length(self) -> int:
        return _combined_length(self._loader) if self._is_combined else len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        for each in self._inner:
            batches = getattr(each, "batch_sampler", None)
            samplers = getattr(each, "sampler", None), getattr(batches, "sampler", None)
            announce_epoch(epoch, each, batches, *samplers)
        self._has_sought, self._draws = False, int(torch.randint(2**62, ()))

    def items(self, *, after: int) -> Iterator[Item]:
        first = after if self._has_sought else 0
        if self._takes_turns:
            items = self._own_turns(first)
        else:
            items = map(_item, self._batches(first))
            items = self._evened_out(items) if self._ranks.size > 1 else items
        return itertools.islice(items, after - first, None)

    def _batches(self, first: int) -> Iterator[Any]:
        """As in Lightning, a length ends the epoch. An endless stream may have one for that."""
        try:
            left = max(0, self._whole_length() - first)
        except (TypeError, NotImplementedError):
            left = None
        batches = iter(self._loader)
        for batch in itertools.islice(batches, left):
            yield batch[0] if self._is_combined else batch
        if self.can_seek and left is not None:  # Its state must say that the epoch is over.
            next(batches, None)

    def _own_turns(self, first: int) -> Iterator[Item]:
        batches, rank = self._batches(first * self._ranks.size), self._ranks.rank
        for number in itertools.count(first):
            seed_all(self._draws + number)  # Core's seeds differ by rank, and the order must not.
            if not (turn := list(itertools.islice(batches, self._ranks.size))):
                return
            yield _item(turn[rank]) if rank < len(turn) else Item(turn[0], None, is_padding=True)

    def _evened_out(self, items: Iterator[Item]) -> Iterator[Item]:
        while any(having := self._ranks.gather((item := next(items, None)) is not None)):
            if not all(having):
                spare: Any = self._ranks.broadcast(item, having.index(True))
                item = Item(spare.data, None, is_padding=True) if item is None else item
            elif not self._is_compared:
                self._warn_if_alike(item)
            assert item is not None
            yield item

    def _warn_if_alike(self, item: Any) -> None:
        self._is_compared = True
        tensors = [leaf for _, leaf in leaves(item.data) if isinstance(leaf, Tensor)]
        marks = self._ranks.gather(repr([each.flatten()[:1000].tolist() for each in tensors]))
        if tensors and len(set(marks)) < len(marks):
            self._warn("two ranks got the same first batch")

    def _warn(self, finding: str) -> None:
        if self._ranks.rank == 0:
            logger.warning(
                "%s from a %s, so its samples count more than once. Have it give each rank its "
                "own, or use one plain DataLoader over a dataset that has __getitem__.",
                *(finding, type(self._loader).__name__),
            )

    def place(self) -> dict[str, Any]:
        return {"loader": self._loader.state_dict()}

    def seek(self, place: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(place["loader"])
        self._has_sought = True


def _item(batch: Any) -> Item:
    return Item(batch, count_samples(batch))


def _combined_length(loader: Any) -> int:
    """A CombinedLoader itself tells its length only while it is being iterated."""
    lengths = [len(each) for each in loader.flattened]
    return min(lengths) if combined_mode(loader) == "min_size" else max(lengths)
