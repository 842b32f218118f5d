"""Tells a spike from noise by quartiles, which the spikes in a window do not move."""

import functools
import math
from collections.abc import Mapping
from typing import Any

STRIDE = 20
"""The window moves this many steps at a time, so that most steps cost two comparisons."""
_LEAST_SPREAD = 0.05
"""The least spread, as a share of the median. Without it, any ripple on a flat curve is a spike."""


class SpikeDetectors:
    """Owns a detector for each update's name, since a critic's loss is no guide to another's."""

    def __init__(self, size: int, threshold: float, state: Mapping[str, Any] | None = None) -> None:
        self._new = functools.partial(SpikeDetector, size, threshold)
        states = {None: state, **(state or {}).get("updates", {})}
        self._detectors = {update: self._new(own) for update, own in states.items()}

    def of(self, update: str | None) -> "SpikeDetector":
        if update not in self._detectors:
            self._detectors[update] = self._new()
        return self._detectors[update]

    def state_dict(self) -> dict[str, Any]:
        named = {update: each.state_dict() for update, each in self._detectors.items()}
        return named.pop(None) | ({"updates": named} if named else {})


class SpikeDetector:
    """Owns the latest losses and gradient norms, and the limits above which a value is a spike."""

    def __init__(self, size: int, threshold: float, state: Mapping[str, Any] | None = None) -> None:
        self._size, self._threshold = size, threshold
        self._losses: list[float] = list(state["losses"]) if state else []
        self._norms: list[float] = list(state["norms"]) if state else []
        self._waiting: int = state["waiting"] if state else 0
        """How many of the latest values are not in the window yet."""
        self._set_limits()

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses[:], "norms": self._norms[:], "waiting": self._waiting}

    def detect(self, loss: float, norm: float) -> dict[str, dict[str, float]] | None:
        """Adds a step's values, and describes those that are spikes.

        Spikes join the window too, because a jump to a new level may last.
        """
        spikes = None
        if loss > self._loss_limit or norm > self._norm_limit:
            both = {
                "loss": {"value": loss, "median": self._loss_median, "limit": self._loss_limit},
                "grad_norm": {
                    "value": norm,
                    "median": self._norm_median,
                    "limit": self._norm_limit,
                },
            }
            spikes = {name: each for name, each in both.items() if each["value"] > each["limit"]}
        self._losses.append(loss)
        self._norms.append(norm)
        self._waiting += 1
        if self._waiting == STRIDE:
            self._waiting = 0
            self._set_limits()
        return spikes

    def _set_limits(self) -> None:
        self._loss_median, self._loss_limit = self._measure(self._losses)
        self._norm_median, self._norm_limit = self._measure(self._norms)

    def _measure(self, values: list[float]) -> tuple[float, float]:
        del values[: -self._size - self._waiting]
        count = len(values) - self._waiting
        if not (ordered := sorted(values[:count])):
            return math.nan, math.inf
        median = ordered[count // 2]
        spread = max(ordered[3 * count // 4] - ordered[count // 4], _LEAST_SPREAD * abs(median))
        return median, median + self._threshold * spread if spread else math.inf
