"""An epoch's order as a sampler gives it."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hookloop._config.problems import ConfigError

Indices = NDArray[np.int64]

_FIX = "It must give one whole number for each sample of the epoch, and hookloop makes the batches."


class SampledOrder:
    """Owns a sampler's indices for one epoch, and gives stretches of them as `Order` does."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def between(self, start: int, stop: int) -> list[int]:
        stretch: list[int] = self.indices[start:stop].tolist()
        return stretch


def read_indices(sampler: Any, dataset_length: int) -> Indices:
    """Goes through `sampler` once, and refuses whatever is no index into the dataset."""
    if isinstance(sampler, Tensor):
        sampler = sampler.cpu().numpy()
    if not isinstance(sampler, Iterable) or isinstance(sampler, str | Mapping):
        raise ConfigError(f"build_sampler returned {sampler!r:.60}. {_FIX}")
    if isinstance(sampler, np.ndarray) and sampler.ndim == 1 and sampler.dtype.kind in "iu":
        indices = sampler.astype(np.int64)
    else:
        indices = np.fromiter(map(_index, sampler), np.int64)
    outside = np.flatnonzero((indices < 0) | (indices >= dataset_length))
    if len(outside):
        raise ConfigError(
            f"build_sampler gave the index {indices[outside[0]]} at place {outside[0]}. The "
            f"dataset has {dataset_length} samples, so give 0 to {dataset_length - 1}."
        )
    return indices


def _index(item: Any) -> int:
    if type(item) is int:
        return item
    is_mask = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
    if is_mask or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
        raise ConfigError(f"build_sampler gave {item!r:.60}, which is no index. {_FIX}")
    try:
        return operator.index(item)
    except TypeError:  # A tensor of floats has the method too.
        raise ConfigError(f"build_sampler gave {item!r}, which is no index. {_FIX}") from None
