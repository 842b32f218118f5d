"""Leaves frozen weights out of checkpoints, and checks them on a load."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookloop._checkpoints.encoding import decode
from hookloop._config.problems import ConfigError
from hookloop._distributed.topology import Topology
from hookloop._model.freezing import frozen_modules
from hookloop._model.modules import tensors_of
from hookloop.kit import is_sharded

LEFT_OUT = "hookloop:left_out"
"""The entry among the weights that has the checksums. It is a tensor, so an export keeps it."""


class FrozenWeights:
    """Owns the checksums, as built, of the weights that a checkpoint can do without.

    A weight is left out only while `build_model` would give it again. So one that is frozen and
    still changes, as a mean teacher does, is saved.
    """

    def __init__(self, model: nn.Module, topology: Topology, *, save_frozen: bool) -> None:
        """The parts that were passed to `freeze` are left out even with `save_frozen`."""
        self._model = model
        self._topology = topology
        chosen = {id(each) for module in frozen_modules(model) for each in tensors_of(module)}
        if not save_frozen:
            chosen |= set(map(id, model.parameters()))
        self._applies = bool(chosen)
        self._as_built = {
            name: _checksum(tensor)
            for name, tensor in (self._tensors() if chosen else {}).items()
            if id(tensor) in chosen and not tensor.requires_grad
        }

    def _tensors(self) -> dict[str, Tensor]:
        entries = self._model.state_dict(keep_vars=True).items()
        return {name: value for name, value in entries if _is_plain(value)}

    def leave_out(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Every rank calls this together."""
        if not self._applies:
            return weights
        now, built = self._tensors(), self._as_built.items()
        changed = [n not in now or _checksum(now[n]) != c or now[n].requires_grad for n, c in built]
        pairs = zip(built, self._topology.maximum(changed) if changed else (), strict=True)
        self._as_built = dict(entry for entry, has_changed in pairs if not has_changed)
        text = json.dumps({_plain_name(name): value for name, value in self._as_built.items()})
        rest = {name: value for name, value in weights.items() if name not in self._as_built}
        return rest | {LEFT_OUT: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def check_left_out(self, saved: Mapping[str, Any]) -> list[str]:
        """Returns the names that `saved` leaves out. The model must have the same values there."""
        if LEFT_OUT not in saved:
            return []
        expected = json.loads(decode(saved[LEFT_OUT]).cpu().numpy().tobytes())
        found = {
            name: self._as_built.get(name) or _checksum(tensor)
            for name, tensor in self._tensors().items()
            if name not in saved and _plain_name(name) in expected
        }
        if others := [name for name in found if found[name] != expected[_plain_name(name)]]:
            more = f" and {len(others) - 1} more" * (len(others) > 1)
            raise ConfigError(
                f"the checkpoint leaves out frozen weights, and build_model has given others for "
                f"'{others[0]}'{more}. Build them as that run did: from the same file and in the "
                "same dtype, or with the same run.seed if they are drawn."
            )
        # A model that is passed in again may have been built with weights that had changed.
        self._as_built = {name: value for name, value in self._as_built.items() if name in found}
        return list(found)


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile adds this to a module's names.


def _is_plain(value: Any) -> bool:
    is_ordinary = type(value) in (Tensor, nn.Parameter) or is_sharded(value)
    if not is_ordinary or is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _checksum(tensor: Any) -> int:
    """It is the same on any device and ranks. For a sharded tensor it is a collective."""
    whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    dense = torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole)
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)
