"""The order of an epoch's samples: a permutation of which any stretch can be had at once.

It is made from a hash of our own, so that no library's upgrade changes it under a resumed run.
"""

import numpy as np
from numpy.typing import NDArray

_MAX_SORTED = 1 << 20
_CHUNK = 1 << 14
_ROUNDS = 6


class Order:
    """Owns one epoch's permutation of the samples."""

    def __init__(self, length: int, key: int | None) -> None:
        """With no `key`, the samples keep their own order."""
        self._length = length
        self._key = key
        self._start = 0
        self._known: NDArray[np.integer] = np.empty(0, np.uint64)
        if key is not None and length <= _MAX_SORTED:
            self._known = np.argsort(_mix(np.arange(length, dtype=np.uint64), key))

    def between(self, start: int, stop: int) -> list[int]:
        if self._key is None:
            return list(range(start, stop))
        if start < self._start or stop > self._start + len(self._known):
            end = min(max(stop, start + _CHUNK), self._length)
            self._start, self._known = start, self._permute(start, end, self._key)
        indices: list[int] = self._known[start - self._start : stop - self._start].tolist()
        return indices

    def _permute(self, start: int, stop: int, key: int) -> NDArray[np.uint64]:
        """A Feistel network, which needs no table of the whole dataset.

        It permutes the next power of four. Applying it again to whatever lands beyond the
        dataset's end, until nothing does, leaves a permutation of the dataset.
        """
        half = np.uint64(((self._length - 1).bit_length() + 1) // 2)
        mask = np.uint64((1 << int(half)) - 1)
        round_keys = _mix(np.arange(_ROUNDS, dtype=np.uint64), key).tolist()
        values = np.arange(start, stop, dtype=np.uint64)
        again = np.ones(len(values), bool)
        while again.any():
            left, right = values[again] >> half, values[again] & mask
            for round_key in round_keys:
                left, right = right, left ^ (_mix(right, round_key) & mask)
            values[again] = left << half | right
            again = values >= self._length
        return values


def _mix(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """SplitMix64, which never maps two values to one."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> np.uint64(31), np.uint64)
