"""`val/loss` and `test/loss` where the data is several named sets."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_NAMES = frozenset({"val/loss", "test/loss"})


class PooledLosses:
    """Owns each named set's sum of losses at the current step, and the means over those sets.

    A name that a task or a plugin supplies is left to it for the rest of the run, so that one
    curve does not mix two measures.
    """

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        """For each set, the sum of loss times weight, and the sum of the weights."""
        self._waiting: dict[str, float] = {}
        self._supplied: set[str] = set()

    def next_step(self) -> None:
        self._sums = {}

    def add(self, split: str, sums: tuple[float, float], sets: Collection[str]) -> None:
        """Takes the loss of `split`, which is one of `sets`, and pools them once all are there.

        A checkpoint may have a set's scores without its sums. That step has no pooled loss.
        """
        kind, slash, _ = split.partition("/")
        if not slash:
            return
        self._sums[split] = sums
        if all(each in self._sums for each in sets):
            total, weight = map(sum, zip(*(self._sums[each] for each in sets), strict=True))
            if weight:
                self._waiting[f"{kind}/loss"] = total / weight

    def note_supplied(self, names: Iterable[str]) -> None:
        self._supplied |= _NAMES.intersection(names)

    def yields(self, name: str) -> bool:
        """Whether a value of `name` that is already written gives way to a task's or a plugin's."""
        return name in _NAMES and name not in self._supplied

    def take(self) -> dict[str, float]:
        waiting, self._waiting = self._waiting, {}
        return {name: loss for name, loss in waiting.items() if name not in self._supplied}

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": dict(self._sums),
            "waiting": dict(self._waiting),
            "supplied": sorted(self._supplied),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums, self._waiting = dict(state["sums"]), dict(state["waiting"])
        self._supplied = set(state["supplied"])

    def infer_state(self, logged: Collection[str]) -> None:
        """For a checkpoint of hookloop 0.1, in which core has pooled none of the `logged` names."""
        for name in _NAMES.intersection(logged):
            if fnmatch.filter(logged, name.replace("/", "/*/")):  # There are named sets.
                self._supplied.add(name)
