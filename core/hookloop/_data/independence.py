"""Tells whether the training data has to do with anything that changes between two steps."""

import types
from collections.abc import Hashable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop._data.contents import Contents, Part
from hookloop._data.generators import is_own_generator
from hookloop._model.search import mark_of, reachable


class Independence:
    """Owns the finding, which is made once a launch.

    Data is not independent if it can see the run, the weights or an optimizer. Nor is it if
    loading changes something that a plugin saves, as a checkpoint would then be a batch ahead.
    """

    def __init__(self, contents: Contents, stateful: Mapping[str, object]) -> None:
        """`stateful` are the plugins that save their own state, by name."""
        self._contents = contents.in_full()
        self._stateful = stateful
        self._finding: bool | None = None
        self._first_look: tuple[int, dict[str, Hashable]] | None = None

    def holds(self, step: int) -> bool:
        """`step` has just had its batches. Where a plugin holds part of the data, it takes a look
        in two steps to see whether loading changes that part."""
        if self._finding is None:
            parts = list(self._contents.parts())
            held = {id(value) for _, value in reachable(self._stateful)}
            shared = [p for p in parts if id(p.value) in held or id(p.owner) in held]
            marks = {part.path: _mark(part.value) for part in shared}
            if any(map(_follows_training, parts)) or any(is_own_generator(p.value) for p in shared):
                self._finding = False
            elif not marks:
                self._finding = True
            elif self._first_look is None:
                self._first_look = step, marks
            elif step > self._first_look[0]:
                self._finding = marks == self._first_look[1]
        return bool(self._finding)


def _mark(value: object) -> Hashable:
    return value if isinstance(value, int | float | str) else mark_of(value)


def _follows_training(part: Part) -> bool:
    if isinstance(function := part.value, types.FunctionType):
        return any(_is_trained(function.__globals__.get(n)) for n in function.__code__.co_names)
    return _is_trained(part.value)


def _is_trained(value: object) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    if isinstance(value, Tensor):
        return value.requires_grad
    return isinstance(value, Optimizer) or type(value).__module__ == "hookloop._loop.run"
