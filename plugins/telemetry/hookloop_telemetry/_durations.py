"""The statistics of any number of durations, in nanoseconds and in bounded memory."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

_MOST_WAITING = 1024


class DurationStats:
    """Owns the count, sum, extremes and a rounded histogram of one kind of span's durations."""

    def __init__(self) -> None:
        self._waiting: list[int] = []
        self._rounded: Counter[int] = Counter()
        self._total = self._max = 0
        self._min = 2**63

    def add(self, value: int) -> None:
        self._waiting.append(value)
        if len(self._waiting) == _MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            self.add_all(np.array(self._waiting))
            self._waiting = []

    def add_all(self, values: NDArray[np.int64]) -> None:
        self._total += int(values.sum())
        self._min, self._max = min(self._min, int(values.min())), max(self._max, int(values.max()))
        # Three significant digits: at most 900 values a decade, each within 0.5%.
        unit = 10 ** (np.log10(np.maximum(values, 100)).astype(np.int64) - 2)
        self._rounded.update(((values + unit // 2) // unit * unit).tolist())

    def statistics(self) -> dict[str, float]:
        """Percentiles are by nearest rank. Empty if there has been no duration."""
        self._catch_up()
        if not (count := self._rounded.total()):
            return {}
        found = {"count": count, "mean_ns": self._total / count, "min_ns": self._min}
        values = sorted(self._rounded)
        at_most = np.cumsum([self._rounded[value] for value in values])
        for percent in (50, 90, 99):
            value = values[np.searchsorted(100 * at_most, percent * count)]
            found[f"p{percent}_ns"] = min(max(value, self._min), self._max)
        return found | {"max_ns": self._max}
