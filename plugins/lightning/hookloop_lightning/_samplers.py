"""Finds out how a DataLoader orders its samples, and whether it does so for each rank apart."""

import copy
import itertools
import random
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from hookloop_lightning._ranks import Ranks

_MOST_INDICES = 10_000_000
"""An epoch's indices are listed. A sampler with more, and more than its dataset, may be endless."""
_COMPARED = 1000
"""So many of rank 0's indices are looked for on the other ranks."""
_OVER_ALL_SAMPLES = (SequentialSampler, RandomSampler, WeightedRandomSampler)


def is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def can_be_dealt(loader: Any, ranks: Ranks) -> bool:
    """Whether the loader gives one batch for each key of a sampler that covers all the ranks."""
    is_plain = is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or hasattr(loader, "state_dict") or not _can_be_listed(loader):
        return False
    if ranks.size == 1 or _sampler_class(loader) is DistributedSampler:
        return not _differ(_samples(loader), ranks)
    return has_common_samples(loader, ranks)


def _can_be_listed(loader: DataLoader[Any]) -> bool:
    size = loader.batch_size or 1
    try:
        return len(_own_keys(loader)) * size <= max(_MOST_INDICES, _samples(loader) + size)
    except (TypeError, NotImplementedError):
        return False


def is_alike_on_all_ranks(loader: DataLoader[Any], ranks: Ranks) -> bool:
    """Whether the ranks get the same batches from it, if their global generators are alike."""
    if _sampler_class(loader) is DistributedSampler:
        return False
    return not _differ((_samples(loader), repr(next(_trial(loader), None))), ranks)


def has_common_samples(loader: DataLoader[Any], ranks: Ranks) -> bool:
    """Whether the ranks draw from the same samples in any order, and not each from a share."""
    if _differ(_samples(loader), ranks) or not all(ranks.gather(_can_be_listed(loader))):
        return False
    if _sampler_class(loader) in _OVER_ALL_SAMPLES or is_alike_on_all_ranks(loader, ranks):
        return True
    some = set(ranks.broadcast(list(itertools.islice(_indices(loader), _COMPARED))))
    found = some.intersection(_indices(loader))
    return all(ranks.gather(2 * len(found) > len(some)))


def _indices(loader: DataLoader[Any]) -> Iterator[str]:
    for key in _trial(loader):
        key = key.tolist() if isinstance(key, torch.Tensor | np.ndarray) else key
        yield from map(repr, key if isinstance(key, list) else [key])


def _trial(loader: DataLoader[Any]) -> Iterator[Any]:
    """An epoch's keys, from a copy of the sampler."""
    seed_all(0)
    yield from copy.deepcopy(_own_keys(loader), {id(loader.dataset): loader.dataset})


def _differ(value: object, ranks: Ranks) -> bool:
    return len(set(ranks.gather(value))) > 1


def _samples(loader: DataLoader[Any]) -> int:
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else 0


def _own_keys(loader: DataLoader[Any]) -> Any:
    """What gives the index, or the list of indices, of each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _sampler_class(loader: DataLoader[Any]) -> type:
    keys = _own_keys(loader)
    return type(keys.sampler if type(keys) is BatchSampler else keys)


def keys_of_all_ranks(loader: DataLoader[Any]) -> Any:
    """The loader's keys, without a DistributedSampler, which repeats samples to even out ranks."""
    keys = _own_keys(loader)
    if _sampler_class(loader) is not DistributedSampler:
        return keys
    own = getattr(keys, "sampler", keys)
    whole: Any = DistributedSampler(own.dataset, 1, 0, own.shuffle, own.seed)
    return whole if own is keys else BatchSampler(whole, keys.batch_size, keys.drop_last)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def announce_epoch(epoch: int, *samplers: Any) -> None:
    for sampler in {id(each): each for each in samplers}.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)
