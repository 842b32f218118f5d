"""Refuses an optimizer of torch's that would fail on sharded parameters in its first step."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hookloop._config.problems import ConfigError
from hookloop.kit import is_sharded

_DOUBTFUL = ("Adafactor", "Muon", "Rprop")


def check_on_shards(optimizer: Optimizer) -> None:
    """What works depends on torch's release and on the shapes, so each shape is tried.

    This is a collective, and the trial is on tensors of its own.
    """
    cls: Any = type(optimizer)
    if not cls.__module__.startswith("torch.") or cls.__name__ not in _DOUBTFUL:
        return
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key != "param_names"}
        for like in {p.shape: p for p in group["params"] if is_sharded(p)}.values():
            probe = nn.Parameter(torch.ones_like(like))
            probe.grad = torch.ones_like(like)
            try:
                cls([options | {"params": [probe]}]).step()
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ConfigError(
                    f"{cls.__name__} cannot update sharded parameters. Use train.strategy: ddp, "
                    "or another optimizer, such as adamw."
                ) from error
