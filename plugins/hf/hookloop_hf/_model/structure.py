"""Compares a task's model with the one that its class builds from its config.

`from_pretrained` and `export-hf` can build only the latter.
"""

import copy
from typing import Any

import attrs
import torch
from torch import nn

from hookloop_hf._model.quiet import quiet_loading


@attrs.frozen
class Structure:
    """Owns the differences between the two."""

    removed: list[str] = attrs.Factory(list)
    """The modules that the task has left out, as `add_pooling_layer=False` does."""
    misfit: str | None = None
    """Any other difference, as a clause for a warning."""


def structure_of(model: Any) -> Structure:
    try:
        with quiet_loading(), torch.device("meta"):
            built = type(model)(copy.deepcopy(model.config))
    except Exception as error:  # A class of the user's own may need more than its config.
        return Structure(misfit=f"its class raises {type(error).__name__}: {error}")
    removed = [name for name, _ in built.named_modules() if _is_left_out(model, name)]
    remove_modules(built, removed)
    ours, theirs = ({k: v.shape for k, v in each.state_dict().items()} for each in (model, built))
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not differing or getattr(model, "is_quantized", False):  # Its config says how to load it.
        return Structure(removed)
    return Structure(removed, f"the two differ in {differing[0]}")


def remove_modules(model: nn.Module, names: list[str]) -> None:
    for name in names:
        holder, _, child = name.rpartition(".")
        setattr(model.get_submodule(holder), child, nn.Identity())


def _is_left_out(model: nn.Module, name: str) -> bool:
    holder, _, child = name.rpartition(".")
    try:
        return isinstance(getattr(model.get_submodule(holder), child), nn.Identity | None)
    except AttributeError:
        return False
