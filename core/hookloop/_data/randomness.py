"""Randomness as a function of the position in the run.

The global generators of Python, NumPy and torch are seeded afresh wherever a batch is loaded or
a loss is computed. So no draw depends on who drew before it: not on the number of workers, a
validation, an observer or a restart, and a checkpoint needs no generator's state.
"""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """A 64-bit hash, by the mixing step of SplitMix64."""
    for part in (zlib.crc32(purpose.encode()), *position):
        seed = (seed * 0x9E3779B97F4A7C15 + part + 1) & _MASK
        seed = ((seed ^ seed >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        seed = ((seed ^ seed >> 27) * 0x94D049BB133111EB) & _MASK
        seed ^= seed >> 31
    return seed


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed costs a hundred times as much


def _seeder(backend: Any, device: torch.device) -> Callable[[int], object] | None:
    if device.type == "cuda":
        return lambda seed: torch.cuda.default_generators[device.index].manual_seed(seed)
    # Of a back end that a package adds, torch asks only for the second.
    return getattr(backend, "manual_seed", None) or getattr(backend, "manual_seed_all", None)


class Randomness:
    """Owns the run's seed, and sets the global generators of the host and the device from it."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._backend: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._seed_device = _seeder(self._backend, device)

    def seed_for_building(self) -> None:
        """The same on every rank, and the same as a script's `torch.manual_seed(seed)`."""
        self.set(self._seed)

    def seed_at(self, purpose: str, *position: int) -> int:
        return derive_seed(self._seed, purpose, *position)

    def set(self, seed: int) -> None:
        seed_host(seed)
        if self._seed_device is not None:
            self._seed_device(seed)

    def undo_point(self) -> Callable[[], None]:
        """Returns what puts the generators back as they are now."""
        python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        backend = self._backend if hasattr(self._backend, "get_rng_state") else None
        on_device = backend.get_rng_state(self._device) if backend else None

        def undo() -> None:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(host)
            if backend:
                backend.set_rng_state(on_device, self._device)

        return undo

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leaves the generators as it found them."""
        undo = self.undo_point()
        try:
            yield
        finally:
            undo()
