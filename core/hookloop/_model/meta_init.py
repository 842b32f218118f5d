"""Gives real weights to a model that was built on the meta device."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hookloop._config.problems import ConfigError
from hookloop._model.modules import children_first
from hookloop.kit import is_sharded


@torch.no_grad()
def materialise(
    model: nn.Module, device: torch.device, finished: Callable[[nn.Module], object]
) -> None:
    """Gives a model from the meta device real weights, one module at a time.

    Every rank draws each module's weights whole before it is sharded, so they are the same on any
    number of ranks, while no rank ever holds the whole model.
    """
    tied: dict[Tensor, tuple[nn.Module, str]] = {}
    for module in children_first(model):
        own = dict(
            itertools.chain(module.named_parameters("", False), module.named_buffers("", False))
        )
        own = {name: tensor for name, tensor in own.items() if tensor.is_meta}
        for name, meta in own.items():
            blank = torch.full_like(
                meta, torch.nan if meta.is_floating_point() else 0, device=device
            )
            is_parameter = isinstance(meta, nn.Parameter)
            setattr(
                module, name, nn.Parameter(blank, meta.requires_grad) if is_parameter else blank
            )
        _reset(module, list(own))
        for name, meta in own.items():
            setattr(module, name, getattr(*tied.setdefault(meta, (module, name))))
        finished(module)


def _reset(module: nn.Module, blank: list[str]) -> None:
    cls = type(module).__name__
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    shards = [tensor for tensor in module.parameters() if is_sharded(tensor)]
    before = [tensor._version for tensor in shards]
    blanks = {name: (tensor := getattr(module, name), tensor._version) for name in blank}
    if reset is not None:
        reset()
    if before != [tensor._version for tensor in shards]:
        raise ConfigError(
            f"train.meta_init: {cls}.reset_parameters writes to modules that are sharded by then. "
            "Move that into the reset_parameters of the classes in train.shard."
        )
    for name, (tensor, version) in blanks.items():
        now = getattr(module, name)
        untouched = now is tensor and now._version == version and not now.any()
        if untouched or now.isnan().any():
            raise ConfigError(
                f"train.meta_init: nothing gives {cls}.{name} its values. "
                f"Set them in {cls}.reset_parameters."
            )
