"""Makes the owner of `train.micro_batch_size: auto`, for a model whose passes can be repeated."""

from collections.abc import Mapping

import torch
from torch import nn

from hookloop._config.schema import TrainOptions
from hookloop._data.feed import Feed
from hookloop._distributed.gates import Gates
from hookloop._launch.recipe import Recipe
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.owners import Owners
from hookloop._plugins.registry import Hooks

_AFFECT_MEMORY = (
    "precision",
    "compile",
    "strategy",
    "shard",
    "shard_ranks",
    "gather_in_fp32",
    "activation_checkpointing",
)


def build_auto_size(
    recipe: Recipe,
    own: Owners,
    hooks: Hooks,
    model: nn.Module,
    feeds: Mapping[str, Feed],
    *,
    lock_step: bool,
) -> AutoSize | None:
    if recipe.config.train.micro_batch_size != "auto":
        return None
    declared = recipe.tree.child("train").child("micro_batch_size")
    if recipe.registry.optimizes_manually:
        raise declared.error(
            "'auto' cannot repeat a pass of manual optimization, which may have changed the "
            "weights. Set a number."
        )
    gates = Gates(model, own.topology) if lock_step else None
    has_sync_norm = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    if gates and (has_sync_norm or not gates.cover_model):
        cause = "a SyncBatchNorm" if has_sync_norm else "the wrapper that parallelize has returned"
        raise declared.error(
            f"'auto' cannot repeat a pass in which other ranks wait for this one, as they do in "
            f"{cause}. Set a number."
        )
    # A plugin may offer a hook of its own by that name.
    is_heard = bool(recipe.registry.implementers("on_retry"))
    return AutoSize(
        feeds=feeds,
        gates=gates,
        announce=hooks.on_retry if is_heard else lambda **_: None,
        metrics=own.metrics,
        position=own.position,
        topology=own.topology,
        device=own.setup.device,
        conditions=_conditions(recipe.config.train, own.setup.device, own.topology.size),
    )


def _conditions(options: TrainOptions, device: torch.device, ranks: int) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    settings = ", ".join(f"{name}={getattr(options, name)}" for name in _AFFECT_MEMORY)
    return f"{ranks} x {name_of(device) if name_of else device.type}, {settings}"
