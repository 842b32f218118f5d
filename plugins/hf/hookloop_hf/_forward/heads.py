"""Three ways from a model's forward passes to the losses at its targets.

Two of them stand in for the `forward` of the model's output layer. That keeps their work inside
the model's own call, where alone FSDP has the weights whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from hookloop_hf._forward.cross_entropy import chunked_cross_entropy

Call = Callable[[], Tensor]
"""Makes one forward pass, and returns what the model calls its logits."""


class Head(Protocol):
    """Scores the tokens at `places`, which count through the passes, each of them flattened."""

    def score(self, calls: Sequence[Call], places: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the summed loss, and each target's without its gradient."""


class AllLogits:
    """Leaves the model as it is, with logits at every token."""

    def logits(self, calls: Sequence[Call], places: Tensor) -> Tensor:
        return _joined([call() for call in calls]).index_select(0, places)

    def score(self, calls: Sequence[Call], places: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(calls, places).float()
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return losses.sum(), losses.detach()


class _HiddenStates:
    """Owns the hidden states of a batch's passes, until the last pass has reached the layer."""

    def __init__(self) -> None:
        self.expect(0, _unchanged)

    def expect(self, passes: int, finish: Callable[[Tensor], Tensor]) -> None:
        self._passes, self._finish = passes, finish
        self._taken: list[Tensor] = []

    def take(self, hidden: Tensor) -> Tensor:
        self._taken.append(hidden)
        if len(self._taken) < self._passes:
            return hidden[:1, :1, :1]  # Nothing reads the logits of an earlier pass.
        return self._finish(_joined(self._taken))


class _StandIn:
    """Owns what takes the place of the output layer's `forward` during a batch's passes."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._states = _HiddenStates()
        # One object for all batches, since torch.compile would take a new one for a new model.
        self._forward = torch.compiler.disable(self._states.take)

    def run(self, calls: Sequence[Call], finish: Callable[[Tensor], Tensor]) -> Tensor:
        """`finish` gets all the hidden states, and the last pass goes on with what it returns."""
        self._states.expect(len(calls), finish)
        try:
            with _replaced_forward(self._layer, self._forward):
                *_, last = (call() for call in calls)
        finally:
            self._states.expect(0, _unchanged)
        return last


class TargetLogits(AllLogits):
    """Gives the output layer only the targets' states. The model may go on to cap its logits."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._stand_in = _StandIn(layer)

    def logits(self, calls: Sequence[Call], places: Tensor) -> Tensor:
        project = self._layer.forward

        def finish(hidden: Tensor) -> Tensor:
            logits: Tensor = project(hidden.index_select(0, places)[None])
            return logits

        return self._stand_in.run(calls, finish)[0]


class ChunkedLoss:
    """Has the output layer return the summed loss, for a model that hands its logits on as such."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._stand_in = _StandIn(layer)

    def score(self, calls: Sequence[Call], places: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        found: list[Tensor] = []

        def finish(hidden: Tensor) -> Tensor:
            total, losses = chunked_cross_entropy(
                hidden.index_select(0, places), self._layer, labels
            )
            found.append(losses)
            return total[None, None, None].clone()

        return self._stand_in.run(calls, finish).reshape(()), found[0]


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


def _joined(parts: Sequence[Tensor]) -> Tensor:
    flat = [part.flatten(0, 1) for part in parts]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


@contextmanager
def _replaced_forward(layer: nn.Module, forward: Any) -> Iterator[None]:
    earlier = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if earlier is not None:
            layer.forward = earlier
