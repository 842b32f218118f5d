"""The few numbers that are summed over the ranks together with an update's gradient."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookloop._distributed.topology import Topology
from hookloop.kit._devices import can_pin

_HAD_WEIGHT, _HAD_EMPTY, _HAS_NEWS = 1, 2, 4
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
        self._is_on_host = device.type == "cpu"
        self._weight = 0.0
        """The sum of the weights that are numbers. The next two hold their weighted losses."""
        self._loss_on_host: Any = np.float32(0)
        self._losses_on_device: list[Tensor] = []
        self._weighed_on_device: list[tuple[Tensor, Tensor]] = []
        """Each loss whose weight is on the device, with that weight."""
        self._has_news: Callable[[], bool] | None = None
        self._any_news: bool | None = None

    def carry(self, has_news: Callable[[], bool] | None) -> None:
        """Has each tally take a flag of the caller's along, or with None no longer."""
        self._has_news = has_news

    def take_news(self) -> bool | None:
        """Whether any rank has raised that flag, or None if no tally has been read since."""
        news, self._any_news = self._any_news, None
        return news

    def add(self, loss: Tensor, weight: Tensor | float) -> None:
        if isinstance(weight, Tensor):
            self._weighed_on_device.append((loss.detach().reshape(()).clone(), weight))
            return
        self._weight += weight
        if loss.is_cpu:  # NumPy rounds as torch does, in a fraction of the time.
            kind = np.float64 if loss.dtype == torch.float64 else np.float32
            with np.errstate(all="ignore"):
                self._loss_on_host += kind(loss.item()) * kind(weight)
        else:
            self._losses_on_device.append(loss.detach().reshape(()) * weight)

    def clear(self) -> None:
        self._weight, self._loss_on_host = 0.0, np.float32(0)
        self._losses_on_device, self._weighed_on_device = [], []

    def weights_on_device(self) -> list[Tensor]:
        return [weight for _, weight in self._weighed_on_device]

    def pack(self, flags: Sequence[bool] = ()) -> Tensor:
        """It never waits for the device, which is in the middle of a backward pass."""
        known = [float(self._loss_on_host), self._weight, *[0.0] * self._ranks, *flags]
        news = _HAS_NEWS if self._has_news is not None and self._has_news() else 0
        known[2 + self._rank] = news + _HAD_WEIGHT * (self._weight > 0)
        packed = torch.tensor(known, dtype=torch.float32, device="cpu")
        if self._is_on_host:
            return packed
        packed = (packed.pin_memory() if self._pins else packed).to(self._device, non_blocking=True)
        for loss in self._losses_on_device:
            packed[0].add_(loss)
        if self._weighed_on_device:
            self._add_on_device(packed, news)
        return packed

    def _add_on_device(self, packed: Tensor, news: int) -> None:
        losses, weights = (
            torch.stack([each.to(packed) for each in column])
            for column in zip(*self._weighed_on_device, strict=True)
        )
        counts = weights > 0
        terms = torch.stack([(losses * weights).masked_fill_(~counts, 0), weights], 1)
        for term in terms:  # One by one, so that an empty batch does not affect the rounding.
            packed[:2].add_(term)
        bits = _HAD_WEIGHT * (packed[1] > 0) + _HAD_EMPTY * ~counts.all()
        packed[2 + self._rank].copy_(bits + news)

    def unpack(self, values: Sequence[float]) -> Total:
        loss, weight, places = values[0], values[1], values[2 : 2 + self._ranks]
        first = next((rank for rank, bits in enumerate(places) if int(bits) & _HAD_WEIGHT), 0)
        any_bits = functools.reduce(operator.or_, map(int, set(places)))
        self._any_news = bool(any_bits & _HAS_NEWS)
        return Total(loss, weight, first, bool(any_bits & _HAD_EMPTY), values[2 + self._ranks :])
