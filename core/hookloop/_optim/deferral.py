"""When a loss's weight may stay on the device until the update's one read.

A batch of weight zero must add nothing, but its gradient may be NaN, as that of 0/0 is. To leave
it out, the host would have to wait for the weight before each backward pass. Such batches are
rare, so the loss goes backward unseen, times its weight. If the update's read then shows that an
empty batch has spoilt the sum, the passes are done again, and this time each weight is read.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hookloop._distributed.topology import Topology
from hookloop._metrics.metric_state import is_metric
from hookloop._model.search import attributes_of, mark_of, reachable
from hookloop._plugins.plugin import Plugin
from hookloop.kit import leaves

_MAX_KEPT_BYTES = 128 * 2**20
"""A repeat needs the step's batches. A step with more data than this hardly notices the waits."""
_COST_OF_REPEAT = 100
"""In updates. A repeat costs a whole update, so at most one in this many is done twice."""


class Deferral:
    """Owns the choice between reading each weight, and being ready to repeat an update.

    A launch's first step with several batches reads them. It shows whether there are any on the
    device, and whether a repeat would give the same result.
    """

    def __init__(
        self, model: nn.Module, losses: Sequence[Plugin], topology: Topology, *, is_possible: bool
    ) -> None:
        """`losses` are the plugins that take part in `compute_loss`, other than observers."""
        self._model = model
        self._losses = losses
        self._topology = topology
        self._is_on_trial = is_possible
        self._is_on = False
        """Whether updates can be repeated. It is the same on all ranks."""
        self._is_wanted = False
        self._is_repeating = False
        self._debt = 0
        self._bytes = 0
        self._marks_before: dict[str, Hashable] | None = None

    def needs(self, batch: Any, *, is_only: bool) -> bool:
        """Whether the batch that is about to have its forward pass must be kept for a repeat.

        `is_only` says that this rank has no other in the update.
        """
        if is_only and self._topology.size == 1:  # A single batch is its own mean.
            return False
        if self._is_on_trial:
            if self._marks_before is None:
                self._marks_before = self._marks()
            tensors = (leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor))
            self._bytes += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        return self._is_on

    def allows(self) -> bool:
        """Whether a weight that is on the device may stay there."""
        self._is_wanted = True
        is_spared = self._is_repeating or self._debt > _COST_OF_REPEAT
        return self._is_on and not is_spared and not torch.is_anomaly_enabled()

    def note_sum(self, *, is_spoilt: bool) -> None:
        self._is_repeating = is_spoilt
        self._debt = self._debt + _COST_OF_REPEAT if is_spoilt else max(0, self._debt - 1)

    def finish_step(self) -> None:
        """On several ranks, this is a collective after a launch's first step."""
        if self._is_on_trial and (self._marks_before is not None or self._topology.size > 1):
            remembers = self._marks_before is not None and self._marks_before != self._marks()
            objects = remembers or self._bytes > _MAX_KEPT_BYTES
            any_wants, any_objects = self._topology.maximum([self._is_wanted, objects])
            self._is_on = bool(any_wants and not any_objects)
            self._is_on_trial, self._marks_before = False, None

    def _marks(self) -> dict[str, Hashable]:
        """What changes if a forward pass leaves something for the next, such as a hidden state.

        Running statistics and metric objects do not count, as no training pass depends on them.
        """
        roots: dict[str, object] = {
            f"model.{name}": vars(module)
            for name, module in self._model.named_modules()
            if not (isinstance(module, _NormBase) or is_metric(module))
        }
        roots |= {plugin.name: plugin.instance for plugin in self._losses}
        marks: dict[str, Hashable] = {
            path: (id(value), mark_of(value))
            for path, value in reachable(roots)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        }
        for plugin in (each for each in self._losses if each.has_state):
            numbers = attributes_of(plugin.instance).items()
            marks |= {f"{plugin.name}.{k}": v for k, v in numbers if isinstance(v, int | float)}
        return marks
