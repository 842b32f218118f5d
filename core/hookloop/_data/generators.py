"""The generators that the user's data has of its own, whether torch's, NumPy's or Python's."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hookloop.kit import map_leaves

State = tuple[str, Any]
"""A generator's kind and its state, as plain values that can be compared."""

_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (torch.default_generator, np.random.rand.__self__, random.seed.__self__)  # type: ignore[attr-defined]


def is_own_generator(value: object) -> bool:
    """The loop seeds the global generators itself, and the system's generator has no state."""
    if not isinstance(value, _TYPES) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is each for each in _GLOBAL)


class Generators:
    """Owns the reading and the setting of some generators' states, each under its path."""

    def __init__(self, by_path: Mapping[str, Any]) -> None:
        self._by_path = by_path

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def states(self) -> dict[str, State]:
        return {path: _state_of(generator) for path, generator in self._by_path.items()}

    def restore(self, states: Mapping[str, State]) -> None:
        """A generator that `states` lacks, or has as one of another kind, stays as it is."""
        for path, (kind, _) in self.states().items():
            if path in states and states[path][0] == kind:
                _set_state(self._by_path[path], states[path][1])

    @contextmanager
    def catching_up(self, states: Mapping[str, State]) -> Iterator[None]:
        """Encloses the first read of data that has just been given its own `state_dict`.

        Such data may repeat its epoch's draws to find its place, so its generators begin as they
        began the epoch. Those from which the read draws nothing are then brought up to `states`.
        """
        before = self.states()
        yield
        unmoved = [path for path, state in self.states().items() if state == before[path]]
        self.restore({path: states[path] for path in unmoved if path in states})


def generator_from(state: State) -> Any:
    """A new generator in that state."""
    kind, value = state
    library, _, variety = kind.partition(" ")
    generator: Any
    if library == "torch":
        generator = torch.Generator(variety)
    elif library == "python":
        generator = random.Random()
    else:
        generator = getattr(np.random, library)(getattr(np.random, variety)())
    _set_state(generator, value)
    return generator


def _state_of(generator: Any) -> State:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    if isinstance(generator, np.random.RandomState):
        library, state = "RandomState", dict(generator.get_state(legacy=False))
    else:
        library, state = "Generator", generator.bit_generator.state
    return f"{library} {state['bit_generator']}", map_leaves(_as_list, state)


def _as_list(leaf: Any) -> Any:
    return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf


def _set_state(generator: Any, value: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(value)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(value)
    else:
        generator.bit_generator.state = value
