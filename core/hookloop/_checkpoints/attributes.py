"""Attributes that are set at an epoch's start or end, such as an annealed dropout rate.

A resume does not repeat those events, and no `state_dict` holds what they did. So core looks at
the attributes before and after each, and saves those that have changed.
"""

import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from hookloop._checkpoints.attribute_values import ABSENT, Observation, equal, is_other, plain, put
from hookloop._checkpoints.encoding import decode, encode
from hookloop._model.search import attributes_of, is_machinery, reachable

logger = logging.getLogger("hookloop")

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
"""These hold a module's weights, hooks and mode, which are saved elsewhere or not at all."""
_WIRING = ("_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
"""No checkpoint holds what an event does to these, so they are watched in order to warn."""

Key = tuple[str, str]
"""The path of an object, and the name of its attribute."""


class EpochAttributes:
    """Owns the list of attributes that epoch events have set, with the values they were built with.

    Small values are saved: numbers, texts, tensors, and containers of these. An object in which
    such an event has set anything else is not restored at all, since its attributes may belong
    together.
    """

    def __init__(
        self, roots: Mapping[str, object], *, stateful: Collection[str] = (), watch: bool
    ) -> None:
        """The `roots` are the model, the training data, and the plugins that may steer.

        Those named in `stateful` have a `load_state_dict`, and what that sets is left as it is.
        """
        self._roots = roots
        self._stateful = stateful
        self._watch = watch
        self._as_built = {key: plain(value) for key, value in self._values().items()}
        self._changed: set[Key] = set()
        self._replaced: set[Key] = set()
        """Those of the changed ones that got a new object, and were not changed in place."""
        self._restored: dict[Key, Any] = {}
        self._lost: dict[Key, Observation] = {}
        """The attributes that the checkpoint could not hold, with their values at the load."""

    def _holders(self) -> dict[str, object]:
        holders: dict[int, tuple[str, object]] = {}
        for path, value in reachable(self._roots):
            parts = _within(path, value) if isinstance(value, nn.Module) else [(path, value)]
            for name, part in parts:
                if name in self._roots or not is_machinery(part):
                    holders.setdefault(id(part), (name, part))
        return dict(holders.values())

    def _values(self, holders: Mapping[str, object] | None = None) -> dict[Key, Any]:
        return {
            (path, name): value
            for path, holder in (holders or self._holders()).items()
            for name, value in _unsaved_attributes(holder).items()
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._watch:
            yield
            return
        holders, absent = self._holders(), Observation(ABSENT)
        before = {key: Observation(value) for key, value in self._values(holders).items()}
        yield
        for key, value in self._values(holders).items():
            old = before.get(key, absent)
            if not old.still_holds(value):
                self._changed.add(key)
                if value is not old.value:
                    self._replaced.add(key)
        self._warn_of_lost()

    def state_dict(self) -> dict[str, Any]:
        values = self._values() if self._changed else {}
        rows = [
            [*key, self._as_built.get(key, ABSENT), plain(values[key]), key in self._replaced]
            for key in sorted(self._changed & values.keys())
        ]
        return {"changed": encode(rows, "an attribute that an epoch's event set")} if rows else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rows = decode(state.get("changed", []))
        values = self._values() if rows else {}
        unsaved = {path for path, _, _, value, replaced in rows if replaced and is_other(value)}
        # A flag may say that such a change has been made, and would keep it from being made again.
        keeps_flags = not any(
            is_other(value) and path.partition(".")[0] in ("model", "data")
            for path, _, _, value, _ in rows
        )
        for path, name, as_built, value, is_replaced in rows:
            self._changed.add(key := (path, name))
            if is_replaced:
                self._replaced.add(key)
            now = self._as_built.get(key, ABSENT)
            if path in unsaved or is_other(value) or (type(value) is bool and not keeps_flags):
                if is_other(value) or not equal(now, value):
                    self._lost[key] = Observation(values.get(key, ABSENT))
            # One that is built differently has been changed by the user, and keeps its new value.
            # A launch in the same process may have been handed the object with the saved value.
            elif equal(now, as_built) or equal(now, value):
                self._as_built[key], self._restored[key] = as_built, value
        self._apply(also_stateful=False)

    def finish_resuming(self, *, epoch_started: bool) -> None:
        """Call this after `on_train_start`, in which a plugin may have set these attributes."""
        self._apply(also_stateful=True)
        self._restored = {}
        if epoch_started:  # Otherwise on_epoch_start comes next, and may yet set what was lost.
            self._warn_of_lost()

    def _is_stateful(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{name}.") for name in self._stateful)

    def _warn_of_lost(self) -> None:
        values = self._values() if self._lost else {}
        lost = [
            key
            for key, old in self._lost.items()
            if values.get(key, ABSENT) is old.value and old.still_holds(old.value)
        ]
        self._lost = {}
        if lost:
            logger.warning(
                "%s was set in on_epoch_start or on_epoch_end, which a resume does not repeat, and "
                "the checkpoint cannot restore it. If the training depends on it, set it from "
                "run.epoch in on_train_start too, or save it in a plugin's state_dict.",
                ", ".join(map(".".join, lost)),
            )

    def _apply(self, *, also_stateful: bool) -> None:
        holders = self._holders() if self._restored else {}
        values = self._values(holders) if holders else {}
        for key, saved in self._restored.items():
            (path, name), current = key, values.get(key, ABSENT)
            is_due = not self._is_stateful(path) or (
                also_stateful and equal(plain(current), self._as_built[key])
            )
            if path in holders and is_due:
                put(holders[path], name, None if key in self._replaced else current, saved)


def _within(path: str, model: nn.Module) -> Iterator[tuple[str, object]]:
    """A model's modules, and the other objects that they hold, such as a config."""
    for name, module in model.named_modules(prefix=path):
        yield name, module
        for attribute, value in vars(module).items():
            if attribute not in _OF_EVERY_MODULE and _is_record(value):
                yield f"{name}.{attribute}", value


def _is_record(value: object) -> bool:
    is_code = callable(value) or inspect.ismodule(value)
    return not is_code and not isinstance(value, Tensor) and bool(attributes_of(value))


def _unsaved_attributes(holder: object) -> dict[str, Any]:
    found = attributes_of(holder)
    if not isinstance(holder, nn.Module):
        return found
    found = _without_pruning(found)
    buffers = {name: holder._buffers.get(name) for name in holder._non_persistent_buffers_set}
    wiring = {name: found[name] for name in _WIRING if found.get(name)}
    return {k: v for k, v in found.items() if k not in _OF_EVERY_MODULE} | buffers | wiring


def _without_pruning(found: dict[str, Any]) -> dict[str, Any]:
    """Pruning adds a hook, which makes a weight from an original and a mask that are both saved."""
    hooks = found.get("_forward_pre_hooks", {})
    pruned = {
        k: hook._tensor_name for k, hook in hooks.items() if isinstance(hook, BasePruningMethod)
    }
    if not pruned:
        return found
    others = {key: hook for key, hook in hooks.items() if key not in pruned}
    rest = {name: value for name, value in found.items() if name not in pruned.values()}
    return rest | {"_forward_pre_hooks": others}
