"""Builds the task's model, and makes it ready to train."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from hookloop._config.schema import TrainOptions
from hookloop._model.modules import is_meta, of_classes, require_module


def build_model(
    build: Callable[[], object], options: TrainOptions, device: torch.device | None
) -> nn.Module:
    """With no `device`, the model stays where it was built, to be moved as it is sharded."""
    with torch.device("meta") if options.meta_init else nullcontext():
        model = require_module(build(), "build_model")
    if not model.training:  # Pretrained models come in eval mode.
        model.train()
    model.zero_grad()
    for option in ("shard", "gather_in_fp32"):  # A wrong name fails on one rank too.
        of_classes(model, getattr(options, option), f"train.{option}")
    if device is not None and not is_meta(model):
        model.to(device)
    return model
