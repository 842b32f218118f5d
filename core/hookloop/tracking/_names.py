"""Names that a tracker accepts, and nested settings under dotted keys."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Names:
    """Owns the name under which each of the user's is sent. No two get the same, in any case.

    Of two that would, the later gets a number. Every launch reads the run from its first row, so
    every launch chooses alike.
    """

    def __init__(self, fit: Callable[[str], str], renamed: dict[str, str]) -> None:
        self._fit = fit
        self._renamed = renamed
        self._chosen: dict[str, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> str:
        if name not in self._chosen:
            fitted = self._fit(name)
            candidates = itertools.chain([fitted], (f"{fitted}_{n}" for n in itertools.count(2)))
            chosen = self._chosen[name] = next(
                c for c in candidates if c.lower() not in self._taken
            )
            self._taken.add(chosen.lower())
            if chosen != name:
                self._renamed[name] = chosen
        return self._chosen[name]

    def flattened(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {self[key]: value for key, value in _entries(settings, "")}


def _entries(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
