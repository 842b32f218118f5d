"""Deals the batches of a DataLoader over an indexable dataset to the ranks, by their indices."""

import copy
import itertools
import math
import pickle
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils.data import BatchSampler, DataLoader

from hookloop.kit import count_samples
from hookloop_lightning._item import Item
from hookloop_lightning._ranks import Ranks
from hookloop_lightning._samplers import announce_epoch, keys_of_all_ranks, seed_all


class DealtLoader:
    """Owns this rank's indices for an epoch, and the copy of the user's loader that loads them.

    Every rank draws the whole order, and each round gives every rank the next batch of it. So two
    ranks train on what one rank with twice the batch size would.
    """

    can_seek = True

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, *, trains: bool, least: int) -> None:
        self._sampler = keys_of_all_ranks(loader)
        self._ranks = ranks
        self._trains = trains
        self._least = least
        self._drops_last = trains and getattr(self._sampler, "drop_last", False) is True
        self._has_lists = loader.batch_sampler is not None
        self._keys: deque[Any] = deque()
        """The epoch's batches of all ranks, as this rank has drawn them."""
        self._requests = _Requests(in_workers=loader.num_workers > 0)
        self._reader = copy.copy(loader)
        # Workers that lasted would not see what a hook has done to the dataset between epochs.
        vars(self._reader).update(  # A DataLoader refuses to have some of these set.
            {"batch_sampler" if self._has_lists else "sampler": self._requests},
            generator=None,
            persistent_workers=False,
            in_order=True,
        )

    def __deepcopy__(self, _memo: object) -> Self:
        """Core shapes lazy modules with a batch from a copy. Here, reading moves nothing on."""
        return self

    def readers(self) -> list[DataLoader[Any]]:
        return [self._reader]

    def __len__(self) -> int:
        rounds = len(self._sampler) / self._ranks.size
        return math.floor(rounds) if self._drops_last else math.ceil(rounds)

    def set_epoch(self, epoch: int) -> None:
        """Core has seeded the generators alike on all ranks."""
        announce_epoch(epoch, self._sampler, getattr(self._sampler, "sampler", None))
        self._keys = deque(self._sampler)
        self._requests.seed = int(torch.randint(2**62, ())) + self._ranks.rank

    def _deal(self) -> list[tuple[Any, bool]]:
        """For each round: the key of this rank's batch, and whether it is padding."""
        keys, ranks, rank = list(self._keys), self._ranks.size, self._ranks.rank
        # A sampler's own generator may be seeded by the rank, or not at all.
        if ranks > 1 and len(set(self._ranks.gather(zlib.crc32(pickle.dumps(keys))))) > 1:
            keys = self._ranks.broadcast(keys)
        rounds = [keys[start : start + ranks] for start in range(0, len(keys), ranks)]
        if rounds and len(rounds[-1]) < ranks:
            self._fill_last(rounds)
        return [(each[rank], False) if rank < len(each) else (keys[0], True) for each in rounds]

    def _fill_last(self, rounds: list[list[Any]]) -> None:
        """Cuts the last batches anew, so that as few ranks as possible are left without one."""
        ranks = self._ranks.size
        if self._drops_last:
            rounds.pop()
        elif type(self._sampler) is BatchSampler:  # Another may have reasons for its batches.
            # An evaluation's result does not depend on which samples share a round.
            takes_two = not self._trains and len(rounds) > 1 and sum(map(len, rounds[-1])) < ranks
            count = 2 if takes_two else 1
            indices = [index for keys in rounds[-count:] for key in keys for index in key]
            parts = max(1, min(count * ranks, len(indices) // self._least))
            edges = [-(-len(indices) * part // parts) for part in range(parts + 1)]
            keys = [indices[start:stop] for start, stop in itertools.pairwise(edges)]
            rounds[-count:] = [keys[start : start + ranks] for start in range(0, parts, ranks)]

    def items(self, *, after: int) -> Iterator[Item]:
        left = self._deal()[after:]
        self._requests.ask(after, [key for key, _ in left], stride=self._ranks.size)
        for (key, is_padding), data in zip(left, self._reader, strict=True):
            samples = len(key) if self._has_lists else count_samples(data)
            yield Item(data, samples, is_padding=is_padding)

    def place(self) -> dict[str, Any]:
        return {}

    def seek(self, _place: Mapping[str, Any]) -> None:
        """The number of batches that are done says it all."""


class _Requests:
    """Owns the keys that the reader is to load. Each is loaded under a seed of its own."""

    def __init__(self, *, in_workers: bool) -> None:
        self.seed = 0
        self._in_workers = in_workers
        self._asked: deque[tuple[int, Any]] = deque()

    def ask(self, first: int, keys: list[Any], *, stride: int) -> None:
        self._asked = deque(zip(itertools.count(self.seed + first * stride, stride), keys))

    def __len__(self) -> int:
        return len(self._asked)

    def __iter__(self) -> Iterator[Any]:
        for seed, key in self._asked:
            yield _SeededKey(seed, key) if self._in_workers else _seeded(seed, key)


class _SeededKey:
    """A worker unpickles each key just before it loads that batch, and so seeds itself then."""

    def __init__(self, seed: int, key: Any) -> None:
        self._arguments = seed, key

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, self._arguments


def _seeded(seed: int, key: Any) -> Any:
    seed_all(seed)
    return key
