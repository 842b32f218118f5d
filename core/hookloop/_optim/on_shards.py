"""Refuses an optimizer that would fail on sharded parameters, or leave them as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hookloop._config.problems import ConfigError
from hookloop.kit import is_sharded, local_shard

_DOUBTFUL = ("Adafactor", "Muon", "Rprop")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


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


class AssignmentGuard(TorchFunctionMode):
    """Owns the sharded parameters on which `p.data = x` is refused, since torch would ignore it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._sharded = {id(parameter) for parameter in parameters if is_sharded(parameter)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        assigns = func == _SET_DATA and id(args[0]) in self._sharded
        # `p.data += x` assigns too, but has changed the shard already.
        if assigns and not torch.equal(*map(local_shard, args)):
            raise RuntimeError(
                "the optimizer's step assigns to a parameter's .data, which has no effect on a "
                "sharded parameter. Write p.data.copy_(x) for p.data = x, or use "
                "train.strategy: ddp."
            )
        return func(*args, **(kwargs or {}))
