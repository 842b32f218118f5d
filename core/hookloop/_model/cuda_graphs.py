"""What `torch.compile` needs of the loop in the modes that use CUDA graphs.

A graph writes its results, gradients included, to memory of its own. Those are valid for one
iteration, after which they raise or are silently overwritten. Left alone, torch may begin an
iteration at any compiled call, even between two blocks of one pass.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hookloop.kit import is_sharded, map_leaves

MODES = ("reduce-overhead", "max-autotune")


class CudaGraphs:
    """Owns the start of each iteration, and the rescue of the gradients from the one before."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        # FSDP has copied a sharded parameter's gradient already.
        self._parameters = [p for p in dict.fromkeys(parameters) if not is_sharded(p)]
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def begin_pass(self) -> None:
        """A backward pass adds to a gradient in place, so each is copied once in an update."""
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None and id(gradient) not in self._copies:
                parameter.grad = copy = gradient.clone()
                self._copies[id(copy)] = copy
        torch.compiler.cudagraph_mark_step_begin()


def lasting(output: Any) -> Any:
    """A copy of a compiled call's output, which a task or a metric may keep past its pass."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, output)
