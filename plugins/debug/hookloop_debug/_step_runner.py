"""Runs a kept batch again as the loop ran it, and narrows a failure down to its samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import Tensor

from hookloop import ConfigError, Sandbox
from hookloop_debug._nested import copied, with_rows
from hookloop_debug._tracer import NonFiniteTracer, is_nonfinite


class Batch(NamedTuple):
    """A recorded batch, with the seed of its forward pass and its indices in the dataset."""

    data: Any
    seed: int
    indices: Sequence[int] | None


@attrs.frozen
class Failure:
    """How a batch failed: with an exception, or with values that are not finite."""

    phase: Literal["forward", "backward"]
    error: Exception | None = None
    tensors: Mapping[str, Tensor] = attrs.field(factory=dict)
    """The loss, or the gradients by their parameters' names, where they are not finite."""

    def is_like(self, other: "Failure") -> bool:
        return other.phase == self.phase and type(other.error) is type(self.error)


class StepRunner:
    """Owns the state that one rank's part of a step began with, and runs its batches from it."""

    def __init__(self, box: Sandbox, step: Mapping[str, Any]) -> None:
        self._box = box
        self._run = run = box.run
        self._start = step["buffers"], step["states"]
        self._update: str | None = step.get("update")
        updated = step.get("updated", step["trainable"])
        self._dropped = [name for name in step["trainable"] if name not in updated]
        """The parameters of other optimizers, whose gradients a named update drops."""
        self.restore(self._start)
        run.hook.on_step_start()  # where plugins set what follows from run.step
        self.restore(self._start)
        for name, module in run.model.named_modules():
            module.training = step["training"].get(name, module.training)
        for name, parameter in run.model.named_parameters():
            parameter.requires_grad = step["trainable"].get(name, parameter.requires_grad)

    def snapshot(self) -> Any:
        """What a forward pass may change, as it is now."""
        buffers = dict(self._run.model.named_buffers())
        return copied({n: buffers[n] for n in self._start[0] if n in buffers}), self._start[1]

    def restore(self, snapshot: Any) -> None:
        buffers, states = copied(snapshot)
        model, present = self._run.model, dict(self._run.model.named_modules())
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            if owner in present:
                setattr(model.get_submodule(owner), attribute, buffer)
        for name, state in states.items():
            if load := getattr(self._run.plugins.get(name), "load_state_dict", None):
                load(state)

    def attempt(self, batch: Batch, tracer: NonFiniteTracer | None = None) -> Failure | None:
        run, data = self._run, copied(batch.data)
        run.model.zero_grad()
        phase: Literal["forward", "backward"] = "forward"
        try:
            with tracer.tracing(data) if tracer else nullcontext():
                mean = self._box.compute_loss(
                    data, seed=batch.seed, indices=batch.indices, update=self._update
                )["loss"]
                loss: Any = mean.value
                if mean.weight == 0:  # such a batch adds nothing to the step, NaN or not
                    return None
                if is_nonfinite(loss):
                    return Failure(phase, tensors={"loss": loss})
                phase = "backward"
                if tracer:
                    tracer.follow_backward(loss)
                run.hook.backward(loss=loss, update=self._update)
        except ConfigError:
            raise
        except Exception as error:
            return Failure(phase, error)
        for name, parameter in run.model.named_parameters():
            if name in self._dropped:
                parameter.grad = None
        gradients = {name: p.grad for name, p in run.model.named_parameters() if p.grad is not None}
        nonfinite = {name: g for name, g in gradients.items() if is_nonfinite(g)}
        if not nonfinite and _norm_overflows(list(gradients.values())):
            return Failure(phase)
        return Failure(phase, tensors=nonfinite) if nonfinite else None

    def failing_rows(self, batch: Batch, size: int, start: Any, failure: Failure) -> Iterator[int]:
        """The rows that fail in the same way without the others. May raise `NoRowsError`."""

        def fails(rows: list[int]) -> bool:
            self.restore(start)
            indices = None if batch.indices is None else [batch.indices[row] for row in rows]
            mixed = Batch(with_rows(batch.data, rows), batch.seed, indices)
            return (again := self.attempt(mixed)) is not None and again.is_like(failure)

        return _bisect(range(size), size, fails, [])


def _norm_overflows(gradients: list[Tensor]) -> bool:
    dense = (g.coalesce().values() if g.is_sparse else g for g in gradients)
    squares = (g.abs().to(torch.promote_types(g.abs().dtype, torch.float32)) ** 2 for g in dense)
    return is_nonfinite(sum(square.sum() for square in squares))


def _bisect(
    group: range, size: int, fails: Callable[[list[int]], bool], cleared: list[int]
) -> Iterator[int]:
    """Tries each half of a failing `group` in a batch whose other rows are copies.

    The batch keeps its shape, and each suspect its row, so that random draws and batch norms work
    as they did. The copies are of cleared samples, or of the suspects until there are such.
    """
    if len(group) == 1:
        yield group[0]
        return
    failing = []
    for half in (group[: len(group) // 2], group[len(group) // 2 :]):
        filler = cleared or half
        if fails([row if row in half else filler[row % len(filler)] for row in range(size)]):
            failing.append(half)
        else:
            cleared += half
    for half in failing:
        yield from _bisect(half, size, fails, cleared)
