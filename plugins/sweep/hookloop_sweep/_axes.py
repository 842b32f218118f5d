"""A chart's axes: where a value lies along one, and where its ticks are."""

import math
from collections.abc import Sequence

import attrs

_LARGEST = 1e150
_FEWEST_WITH_OUTLIERS = 5
_LOG_RATIO = 20
"""Positive values whose extremes differ by more than this factor get a log scale."""


def is_drawable(value: float) -> bool:
    return abs(value) < _LARGEST


@attrs.frozen
class Axis:
    """Owns a range of numbers, on a linear or a log scale."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, values: Sequence[float], *, log: bool | None = None) -> "Axis":
        values = [value for value in values if is_drawable(value)] or [0.0]
        low, high = min(values), max(values)
        if low > 1 / _LARGEST and (high > _LOG_RATIO * low if log is None else log and high > low):
            margin = (high / low) ** 0.04
            return cls(low / margin, high * margin, log=True)
        margin = 0.04 * max(high - low, 1e-4 * abs(high), 1e-30) if low or high else 1.0
        return cls(low - margin, high + margin)

    @classmethod
    def for_scores(cls, values: Sequence[float], *, lower_is_better: bool) -> "Axis":
        """A few diverged trials would flatten all the others, so they are left beyond the edge."""
        values = sorted(filter(is_drawable, values), reverse=not lower_is_better)
        if len(values) < _FEWEST_WITH_OUTLIERS:
            return cls.around(values)
        scaled = [*map(math.log, values)] if min(values) > 0 else values
        gaps = [abs(each - scaled[0]) for each in scaled]
        reach = 5 * gaps[3 * (len(gaps) - 1) // 4] or math.inf  # from the best three quarters
        return cls.around([value for value, gap in zip(values, gaps, strict=True) if gap <= reach])

    def share(self, value: float) -> float:
        """0 at the low end and 1 at the high end."""
        if self.log:
            return math.log(max(value, 1e-300) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's share and label."""
        values = self._powers() if self.log and self.high > 8 * self.low else self._multiples()
        return [(self.share(v), _label(v)) for v in values if self.low <= v <= self.high]

    def _powers(self) -> list[float]:
        first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        factors = (1, 2, 5) if last - first <= 2 else (1, 3) if last - first <= 3 else (1,)
        powers = range(first, last + 1, math.ceil((last - first) / 7))
        return [float(f"{factor}e{power}") for power in powers for factor in factors]

    def _multiples(self) -> list[float]:
        unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 6))
        gap = next(unit * f for f in (1, 2, 5, 10, 20) if 6 * unit * f >= self.high - self.low)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:.6g}k" if abs(value) < 1e6 else f"{value / 1e6:.6g}M"
    return f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
