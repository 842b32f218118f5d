"""Tells whether the state of an observer has changed since the step began."""

import pickle
from collections.abc import Sequence
from typing import Any

from hookloop._plugins.plugin import Plugin
from hookloop.kit import children

_MAX_BYTES = 1 << 14


class ObserverMarks:
    """Owns the state that some observers had when the step began.

    Only a small state of plain values is worth taking at every step, so in steps 1, 2, 4, 8 and
    so on it is checked for that. Its pickled bytes are only ever compared.
    """

    def __init__(self, observers: Sequence[Plugin]) -> None:
        self._instances = [plugin.instance for plugin in observers]
        self._steps = 0
        self._are_copies = False
        """Whether each `state_dict()` is a copy, which can then be kept as it is."""
        self._marks: Any = None
        self._has_given_up = False

    def mark(self) -> None:
        if self._has_given_up or not self._instances:
            return
        self._steps += 1
        try:
            states = self._states()
            if self._steps.bit_count() == 1:
                pickled = pickle.dumps(states)  # A tensor in it would be read from its device.
                self._has_given_up = len(pickled) > _MAX_BYTES or b"torch._utils" in pickled
                self._are_copies = _share_nothing(states, self._states())
            self._marks = states if self._are_copies else pickle.dumps(states)
        except Exception:  # A state_dict that fails is reported when it is saved.
            self._has_given_up = True

    def untouched(self) -> bool:
        if not self._instances:
            return True
        try:
            then = pickle.dumps(self._marks) if self._are_copies else self._marks
            return not self._has_given_up and then == pickle.dumps(self._states())
        except Exception:
            return False

    def _states(self) -> list[Any]:
        return [instance.state_dict() for instance in self._instances]


def _share_nothing(first: Any, second: Any) -> bool:
    """Whether a change to one of two equal states cannot show in the other."""
    if isinstance(first, str | bytes | int | float | None):
        return True
    if first is second or (items := children(first)) is None:
        return False
    others = children(second) or {}
    return all(_share_nothing(item, others.get(key)) for key, item in items.items())
