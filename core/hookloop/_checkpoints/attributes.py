"""Attributes that are set at an epoch's start or end, such as an annealed dropout rate.

A resume does not repeat those events, and no `state_dict` holds what they did. So core looks at
the attributes before and after each, and saves those that have changed.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from hookloop._checkpoints.encoding import decode, encode
from hookloop._model.search import attributes_of, reachable

logger = logging.getLogger("hookloop")

_MAX_ITEMS = 1024
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
"""These hold a module's weights, hooks and mode, which are saved elsewhere or not at all."""
_ABSENT = "(absent)"
_OTHER = "(another kind of value)"

Values = dict[tuple[str, str], Any]
"""By the path of an object and the name of its attribute."""


class EpochAttributes:
    """Owns the list of attributes that epoch events have set, with the values they were built with.

    Numbers, flags, texts and short lists of these are saved. An object in which such an event has
    set anything else is not restored at all, since its attributes may belong together.
    """

    def __init__(self, roots: Mapping[str, object], *, watch: bool) -> None:
        """The `roots` are the model, the training data, and the plugins that save no state."""
        self._roots = roots
        self._watch = watch
        self._as_built = {key: _plain(value) for key, value in self._values().items()}
        self._changed: set[tuple[str, str]] = set()
        self._restored: Values = {}
        self._lost: Values = {}
        """The attributes that the checkpoint could not hold, with their values at the load."""

    def _holders(self) -> dict[str, object]:
        holders: dict[int, tuple[str, object]] = {}
        for path, value in reachable(self._roots):
            parts = (
                value.named_modules(prefix=path)
                if isinstance(value, nn.Module)
                else [(path, value)]
            )
            for name, part in parts:
                if not type(part).__module__.startswith("hookloop."):
                    holders.setdefault(id(part), (name, part))
        return dict(holders.values())

    def _values(self, holders: Mapping[str, object] | None = None) -> Values:
        return {
            (path, name): value
            for path, holder in (holders or self._holders()).items()
            for name, value in attributes_of(holder).items()
            if name not in _OF_EVERY_MODULE or not isinstance(holder, nn.Module)
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._watch:
            yield
            return
        holders = self._holders()
        before = {key: (value, _plain(value)) for key, value in self._values(holders).items()}
        yield
        for key, value in self._values(holders).items():
            old, plain = before.get(key, (_ABSENT, _ABSENT))
            if (plain is _OTHER and value is not old) or _plain(value) != plain:
                self._changed.add(key)
        self._warn_of_lost()

    def state_dict(self) -> dict[str, Any]:
        values = self._values() if self._changed else {}
        rows = [
            [*key, self._as_built.get(key, _ABSENT), _plain(values[key])]
            for key in sorted(self._changed & values.keys())
        ]
        return {"changed": encode(rows, "an attribute that an epoch's event set")} if rows else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rows = decode(state.get("changed", []))
        values = self._values() if rows else {}
        unsaved = {path for path, _, _, value in rows if value == _OTHER}
        for path, name, as_built, value in rows:
            self._changed.add(key := (path, name))
            now = self._as_built.get(key, _ABSENT)
            if path in unsaved:
                self._lost[key] = values.get(key, _ABSENT)
            # One that is built differently has been changed by the user, and keeps its new value.
            # A launch in the same process may have been handed the object with the saved value.
            elif now in (as_built, value):
                self._as_built[key], self._restored[key] = as_built, value
        self._apply()

    def finish_resuming(self, *, epoch_started: bool) -> None:
        """Call this after `on_train_start`, in which a plugin may have set these attributes."""
        self._apply()
        self._restored = {}
        if epoch_started:  # Otherwise on_epoch_start comes next, and may yet set what was lost.
            self._warn_of_lost()

    def _warn_of_lost(self) -> None:
        values = self._values() if self._lost else {}
        lost = [key for key, old in self._lost.items() if values.get(key, _ABSENT) is old]
        self._lost = {}
        if lost:
            logger.warning(
                "%s was set in on_epoch_start or on_epoch_end, which a resume does not repeat, and "
                "the checkpoint cannot restore it. If the training depends on it, set it from "
                "run.epoch in on_train_start too, or save it in a plugin's state_dict.",
                ", ".join(map(".".join, lost)),
            )

    def _apply(self) -> None:
        holders = self._holders() if self._restored else {}
        for (path, name), value in self._restored.items():
            if path in holders:
                object.__setattr__(holders[path], name, _plain(value))


def _plain(value: Any) -> Any:
    """A copy of a value that can be saved, and `_OTHER` for any other."""
    if type(value) in (list, tuple):
        if len(value) <= _MAX_ITEMS and all(map(_is_scalar, value)):
            return value[:]
        return _OTHER
    return value if _is_scalar(value) else _OTHER


def _is_scalar(value: object) -> bool:
    return type(value) in (int, float, bool, str, type(None)) or isinstance(value, np.number)
