"""The weights that `on_train_end` leaves, as SWA does. They are kept beside the trained ones."""

import logging
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hookloop._checkpoints.state import RunState
from hookloop._distributed.topology import Topology
from hookloop.kit import leaves, local_shard

logger = logging.getLogger("hookloop")

_NOT_SAVED = (
    "on_train_end has changed the weights, and they are not saved, because %s. The checkpoint has "
    "the trained ones. To keep the new ones, save run.model yourself."
)


class FinalWeights:
    """Owns the checksums of the trained weights, from which it tells whether they have changed.

    A tensor's version would not do: neither a write to `.data` nor batch norm's own raises it. A
    copy would double the memory of every job that has an `on_train_end`.
    """

    def __init__(self, state: RunState, topology: Topology, *, storable: bool) -> None:
        """`storable` says whether the storage plugin can keep final weights apart."""
        self._state = state
        self._topology = topology
        self._storable = storable
        self._trained = state.gather()
        weights = self._weights()
        self._layout, self._checksums = _layout(weights), _checksums(weights)

    def _weights(self) -> dict[str, Any]:
        """All of them, also the frozen ones that a checkpoint leaves out."""
        state = self._state.forms.set_aside({"model": self._state.model.weights(), "rank": {}})
        weights: dict[str, Any] = state["model"]
        return weights

    def state_to_save(self) -> dict[str, Any] | None:
        """The last state with the new weights, if they differ on any rank. Every rank calls it."""
        try:
            weights = self._weights()
        except TypeError:  # A quantized module, say, has entries that no checkpoint holds.
            weights = {}
        is_rebuilt = _layout(weights) != self._layout
        has_changed = is_rebuilt or _checksums(weights) != self._checksums
        any_rebuilt, any_changed = self._topology.maximum([is_rebuilt, has_changed])
        if not any_changed:
            return None
        if self._storable and not any_rebuilt:
            stored = self._state.model.without_frozen(weights)
            return {**self._trained, "model": stored, "final": True}
        if self._topology.rank == 0:
            reason = (
                "they no longer fit the model that build_model returns"
                if any_rebuilt
                else "the plugin that stores checkpoints does not say keeps_final_weights"
            )
            logger.warning(_NOT_SAVED, reason)
        return None


def final_weights_in(saved: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A state of weights alone, if the storage plugin has found final ones beside `saved`."""
    if saved is None or "final_model" not in saved:
        return None
    forms = [[path, form] for path, form in saved.get("forms", ()) if path[0] == "model"]
    return {"model": saved["final_model"], "forms": forms}


def _layout(weights: Mapping[str, Any]) -> dict[str, object]:
    """What must stay the same for the weights to load into a model that is built anew."""
    return {
        name: (type(value), value.shape, value.is_meta, value.is_quantized)
        if isinstance(value, Tensor) and not name.endswith("_extra_state")
        else None
        for name, value in weights.items()
    }


def _checksums(weights: Mapping[str, Any]) -> dict[object, object]:
    return {
        path: _checksum(local_shard(leaf)) if isinstance(leaf, Tensor) else leaf
        for path, leaf in leaves(weights)
    }


def _checksum(tensor: Tensor) -> int:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)
