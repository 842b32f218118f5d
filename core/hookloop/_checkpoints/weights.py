"""A model's `state_dict()`, to a checkpoint and back."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookloop._checkpoints.encoding import decode, encode, without_form
from hookloop._config.problems import ConfigError
from hookloop._model.lazy import loading_lazy_modules
from hookloop._model.modules import tensors_of
from hookloop.kit import is_sharded

_BYTES_AT_A_TIME = 4 << 20


def encode_weights(model: nn.Module) -> dict[str, Any]:
    """A weight needs no form, since it is copied into the model's own. Extra state does."""
    weights, modules = {}, dict(model.named_modules())
    for name, value in model.state_dict().items():
        encoded = encode(value, f"the model's state_dict()[{name!r}]", modules.get(_path(name)))
        is_weight = isinstance(value, Tensor) and not name.endswith("_extra_state")
        weights[name] = without_form(encoded) if is_weight and not is_lazy(value) else encoded
    return weights


def load_weights(model: nn.Module, saved: Mapping[str, Any], kept: Iterable[str]) -> None:
    """Loads `saved`, and reads no more of it at a time than it must. The `kept` entries stay."""
    current: Any = model.state_dict(keep_vars=True)
    own, modules = {id(tensor) for tensor in tensors_of(model)}, dict(model.named_modules())
    weights: Any = OrderedDict((name, current[name].detach()) for name in kept)
    weights._metadata = getattr(current, "_metadata", None)  # It has the layers' versions.
    with loading_lazy_modules(model):
        for name, stored in saved.items():
            target = current.get(name)
            if id(target) in own:
                weights[name] = _read_weight(stored, target)
            else:
                weights[name] = decode(stored, like=target, owner=modules.get(_path(name)))
        try:
            model.load_state_dict(weights)  # This checks names and shapes, and runs the hooks.
        except RuntimeError as error:
            raise ConfigError(f"the checkpoint's weights do not fit the model. {error}") from error


def _path(name: str) -> str:
    """The name of the module to which an entry belongs."""
    return name.rpartition(".")[0]


@torch.no_grad()
def _read_weight(stored: Any, target: Any) -> Any:
    """A tensor that is still in storage is read straight into `target`, which is returned."""
    shape = getattr(stored, "shape", None)
    if is_lazy(target):
        # An empty weight was saved before its lazy module had run.
        return target if shape in (None, (0,)) else decode(stored)
    if isinstance(stored, Tensor) or shape != target.shape or target.is_sparse:
        weight = decode(stored, like=target)
        return target.detach() if is_lazy(weight) else weight
    if is_sharded(target):
        return target.copy_(decode(stored, like=target)).detach()
    rows = max(1, _BYTES_AT_A_TIME // max(1, math.prod(shape[1:]) * target.element_size()))
    for start in range(0, len(target), rows):
        stop = min(start + rows, len(target))
        target[start:stop].copy_(stored[start:stop])
    return target.detach()
