"""Switches the optimizers that have `train()` and `eval()`, as the schedule-free ones do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop.kit import local_shard


class OptimizerModes:
    """Owns whether such optimizers hold the weights to train from, or the weights to score."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers: list[Any] = [each for each in optimizers if _has_modes(each)]
        self.is_training = False
        """Whether the weights need a switch before they are scored."""
        self.was_left_in_eval = False
        """Whether the last switch found that the task's own code had made it already."""

    def parameters(self) -> list[Tensor]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))

    def train(self) -> None:
        for optimizer in self._optimizers:
            optimizer.train()
        self.is_training = bool(self._optimizers)

    def eval(self) -> None:
        for optimizer in self._optimizers if self.is_training else ():
            optimizer.eval()
        self.is_training = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`train()` undoes `eval()` only up to rounding, so the weights come back from a copy."""
        if not self.is_training:
            yield
            return
        with torch.no_grad():
            shards = [local_shard(each) for each in self.parameters() if not is_lazy(each)]
            copies = [shard.to("cpu", copy=True) for shard in shards]
        flags = [_flags(optimizer) for optimizer in self._optimizers]
        try:
            self.eval()
            yield
        finally:
            self.train()
            pairs = zip(self._optimizers, flags, strict=True)
            found_in_eval = [each for each, before in pairs if _flags(each) != before]
            self.was_left_in_eval = len(found_in_eval) == len(self._optimizers)
            for optimizer in found_in_eval:
                optimizer.eval()
            with torch.no_grad():
                for shard, copy in zip(shards, copies, strict=True):
                    shard.copy_(copy)


def _flags(optimizer: Optimizer) -> set[tuple[int, str]]:
    """The flags that are set. Its mode is among them, under a name of its own choice."""
    places = enumerate([vars(optimizer), *optimizer.param_groups])
    return {(index, key) for index, place in places for key in place if place[key] is True}


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
