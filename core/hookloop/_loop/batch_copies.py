"""Copies of a batch, so that each pass over it finds it as it came."""

import copy
import logging
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookloop.kit import children, map_leaves

logger = logging.getLogger("hookloop")


class BatchCopies:
    """Owns the choice of whether a copy shares its tensors with the batch.

    A copy always has containers of its own. Tensors cost memory, so they are cloned in a launch's
    first step, and after that only for a task that has been seen to write to them.
    """

    def __init__(self) -> None:
        self._clones = True
        self._has_written = False
        self._versions: list[tuple[Tensor, int]] = []
        """The tensors that the step's passes have been given, each with its version then."""

    def of(self, data: Any) -> Any:
        return map_leaves(self._copy, data, split=_containers)

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return _own_attributes(leaf)
        if leaf.requires_grad or leaf.is_inference():
            return leaf
        self._versions.append((leaf, leaf._version))
        if self._clones:
            leaf = leaf.clone()
            self._versions.append((leaf, leaf._version))
        return leaf

    def before_another_pass(self) -> None:
        if not self._clones and not self._has_written and self._sees_write():
            self._has_written = True
            logger.warning(
                "a tensor of the batch was changed in place, and this step's next pass gets it "
                "so changed. Later steps get copies. Write x = x / 2 for x /= 2, and so on."
            )

    def end_step(self) -> None:
        if self._versions:
            self._clones = self._has_written = self._has_written or self._sees_write()
            self._versions = []

    def _sees_write(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)


def _containers(value: Any) -> dict[Any, Any] | None:
    return None if isinstance(value, Tensor) else children(value)


def _own_attributes(leaf: Any) -> Any:
    """An object of the user's own class, such as a graph, is a container of its attributes."""
    is_shared = isinstance(leaf, np.ndarray | nn.Module | type) or callable(leaf)
    return copy.copy(leaf) if hasattr(leaf, "__dict__") and not is_shared else leaf
