"""Spreads a model over the ranks, with DDP or FSDP."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hookloop._config.schema import TrainOptions
from hookloop._distributed.topology import Topology
from hookloop._model.half_weights import HALF_TYPES, half_weights
from hookloop._model.meta_init import materialise
from hookloop._model.modules import children_first, has_forward, is_meta, of_classes, tensors_of
from hookloop.kit import is_sharded


class CoreDDP(DistributedDataParallel):
    """Marks a wrapper as core's own, which core may drive more freely than one from a plugin."""

    def __getattr__(self, name: str) -> Any:
        """A loss may call the model's parts, as in `model.critic(x)`, as it does on one rank."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __iter__(self) -> Iterator[Any]:
        parts: Iterator[Any] = iter(self.module)
        return parts


def shards_model(options: TrainOptions, topology: Topology) -> bool:
    return topology.size > 1 and options.strategy == "fsdp"


def parallelize(
    model: nn.Module, options: TrainOptions, topology: Topology, device: torch.device
) -> nn.Module:
    if shards_model(options, topology):
        return _shard(model, options, topology, device)
    if is_meta(model):
        materialise(model, device, finished=lambda module: None)
    model.to(device)  # This moves whatever was never on the meta device.
    if topology.size == 1:
        return model
    if not any(parameter.requires_grad for parameter in model.parameters()):
        _take_rank_zeros_weights(model, device)
        return model  # DDP refuses such a model. All that is trained lies outside it.
    return CoreDDP(model, forward_sync_buffers=False)  # The loop shares buffers after each step.


def _take_rank_zeros_weights(model: nn.Module, device: torch.device) -> None:
    for tensor in itertools.filterfalse(is_sharded, tensors_of(model)):
        on_device = tensor.detach().to(device).contiguous()
        dist.broadcast(on_device, 0)
        tensor.detach().copy_(on_device)


def _shard(
    model: nn.Module, options: TrainOptions, topology: Topology, device: torch.device
) -> nn.Module:
    # These take a while to import, and one rank never needs them.
    from torch.distributed.fsdp import fully_shard

    from hookloop._distributed.half_gathering import gather_in_half

    mesh = topology.mesh(device, options.shard_ranks)
    units = of_classes(model, options.shard, "train.shard")
    exempt = of_classes(model, options.gather_in_fp32, "train.gather_in_fp32")
    outermost = _callable_parts(model)

    def is_unit(module: nn.Module) -> bool:
        # `in` would not do, because a torchmetrics object claims to equal anything.
        return any(module is each for each in (*units, *outermost))

    def shard_if_unit(module: nn.Module) -> None:
        if is_unit(module):
            # Between passes the parameters are then always shards, for plugins and the optimizer.
            fully_shard(module, mesh=mesh, reshard_after_forward=True)

    if is_meta(model):
        materialise(model, device, finished=shard_if_unit)
    else:
        # One unit at a time, so that weights which are mapped from a file are never all in memory.
        for module in children_first(model):
            if is_unit(module) or module is model:
                _take_rank_zeros_weights(module, device)
            shard_if_unit(module)
    # Without this, ranks that used different parameters would add up unrelated gradients.
    for part in outermost:
        part.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    if not has_forward(model):
        model.to(device)
    if dtype := HALF_TYPES.get(options.precision):
        gather_in_half(model, half_weights(model, units, exempt), dtype, device)
    return model


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The model itself, unless it only holds its parts, as a GAN holds its two networks.

    A sharded module gathers its weights when it is called, so each such part is then a root.
    """
    if has_forward(module):
        return [module]
    parts = (part for child in module.children() for part in _callable_parts(child))
    return [part for part in dict.fromkeys(parts) if next(part.parameters(), None) is not None]


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Makes a model that core has sharded whole, so that each rank can call it as it likes."""
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    roots = [part for part in _callable_parts(model) if part in modules] if modules else []
    for root in roots:  # Otherwise FSDP takes the first module that is called for the root.
        root._get_fsdp_state()._lazy_init()  # type: ignore[operator]
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    try:
        yield
    finally:
        for module in modules:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()
    for root in roots:  # A backward pass prefetches by the calls before it, which now differ.
        root.reset_iter_state()  # type: ignore[operator]
