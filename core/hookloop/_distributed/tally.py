"""The few numbers that are summed over the ranks together with an update's gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hookloop._distributed.topology import Topology
from hookloop.kit._devices import can_pin

_HAD_WEIGHT, _HAD_EMPTY = 1, 2
"""The bits of a rank's own place in the tally. No other rank adds to it."""


class Total(NamedTuple):
    """The tally of all ranks, as the host has read it."""

    loss: float
    """The sum of each batch's loss times its weight."""
    weight: float
    first_with_weight: int
    any_empty: bool
    """Whether a batch went backward whose weight, unread until now, was not positive."""
    flags: Sequence[float]


class Tally:
    """Owns the loss and the weight of each batch that this rank has had in the update.

    The layout is the weighted loss, the weight, a place for each rank, and the caller's flags. On
    three ranks or more, its length affects how the gradients that travel with it are rounded.
    """

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._rank, self._ranks = topology.rank, topology.size
        self._device = device
        self._pins = can_pin(device)
        self._on_host: list[tuple[Tensor, float]] = []
        self._on_device: list[tuple[Tensor, Tensor]] = []

    def add(self, loss: Tensor, weight: Tensor | float) -> None:
        loss = loss.detach().reshape(()).clone()
        if isinstance(weight, Tensor):
            self._on_device.append((loss, weight))
        else:
            self._on_host.append((loss, weight))

    def clear(self) -> None:
        self._on_host, self._on_device = [], []

    def weights_on_device(self) -> list[Tensor]:
        return [weight for _, weight in self._on_device]

    def pack(self, flags: Sequence[bool] = ()) -> Tensor:
        """It never waits for the device, which is in the middle of a backward pass."""
        weight = sum(weight for _, weight in self._on_host)
        known = [0.0, weight, *[0.0] * self._ranks, *flags]
        known[2 + self._rank] = _HAD_WEIGHT * (weight > 0)
        packed = torch.tensor(known, dtype=torch.float32, device="cpu")
        if self._device.type != "cpu":
            packed = packed.pin_memory() if self._pins else packed
            packed = packed.to(self._device, non_blocking=True)
        if terms := [loss * weight for loss, weight in self._on_host]:
            packed[0].copy_(sum(terms[1:], terms[0]))
        if self._on_device:
            self._add_on_device(packed)
        return packed

    def _add_on_device(self, packed: Tensor) -> None:
        losses, weights = (
            torch.stack([each.to(packed) for each in column])
            for column in zip(*self._on_device, strict=True)
        )
        counts = weights > 0
        terms = torch.stack([(losses * weights).masked_fill_(~counts, 0), weights], 1)
        for term in terms:  # One by one, so that an empty batch does not affect the rounding.
            packed[:2].add_(term)
        packed[2 + self._rank].copy_(_HAD_WEIGHT * (packed[1] > 0) + _HAD_EMPTY * ~counts.all())

    def unpack(self, values: Sequence[float]) -> Total:
        loss, weight, places = values[0], values[1], values[2 : 2 + self._ranks]
        first = next((rank for rank, bits in enumerate(places) if int(bits) & _HAD_WEIGHT), 0)
        return Total(loss, weight, first, max(places) >= _HAD_EMPTY, values[2 + self._ranks :])
