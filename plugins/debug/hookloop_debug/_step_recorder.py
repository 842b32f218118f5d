"""What the current update began with. It is recorded on every step, so it copies very little."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop import Run
from hookloop_debug._nested import copied, fields
from hookloop_debug._text import join_first

_BUFFER_MIB = 32

RecordedBatch = tuple[Any, int, Sequence[int] | None]
"""A batch, the seed of its forward pass, and its indices in the dataset."""


class StepRecorder:
    """Owns the current update's batches and seeds, and the model's buffers from before it."""

    def __init__(self, model: nn.Module, *, replayable: bool) -> None:
        self.step = -1
        """`run.step`, as it was when the recorded step began."""
        self.update: str | None = None
        self.earlier_updates = 0
        """How many updates the step has made before the recorded one."""
        self.optimizers: Sequence[Optimizer] = ()
        """Those of a named update."""
        self._in_batches = False
        self._replayable = replayable
        self.batches: list[RecordedBatch] = []
        self.buffers: dict[str, Tensor] = {}
        self._copies_batches = replayable
        self._first_batches: list[tuple[Any, list[Any]]] | None = [] if replayable else None
        """The first step's batches and their versions, which show if the task changes a batch."""
        self._usual_version = 0
        self._model = model
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._uncopied: list[str] = []
        """The buffers that do not fit in the budget. They are the largest, and mostly constants."""

    def _find_buffers(self) -> None:
        self._places, self._uncopied, room = {}, [], _BUFFER_MIB << 20
        ready = {name: b for name, b in self._model.named_buffers() if not is_lazy(b)}
        for name, buffer in sorted(ready.items(), key=lambda pair: pair[1].numel()):
            room -= buffer.numel() * buffer.element_size()
            if room < 0 or type(buffer) is not Tensor:
                self._uncopied.append(name)
            else:
                owner, _, attribute = name.rpartition(".")
                self._places[name] = self._model.get_submodule(owner), attribute

    def _begin(self, run: Run, update: str | None) -> None:
        step = run.step
        self.earlier_updates = self.earlier_updates + 1 if step == self.step else 0
        self.step, self.update, self.batches, self._in_batches = step, update, [], True
        if self._first_batches is not None:
            # This runs again before the second step, because the first step may have made buffers.
            self._find_buffers()
        if self._first_batches:
            self._copies_batches = any(
                _field_versions(batch) != versions for batch, versions in self._first_batches
            )
            self._usual_version = _highest_version([batch for batch, _ in self._first_batches])
            self._first_batches = None
        if update is not None:
            self.optimizers = run.optimizers
            # One update that leaves its batches alone says nothing of the others.
            self._copies_batches = self._replayable
        if self._places:
            # Buffers are copied because a forward pass may write a NaN into one, which a replay
            # would then blame. They are looked up each time, as a module may replace or drop one.
            now = {name: getattr(*place, None) for name, place in self._places.items()}
            held = {name: buffer for name, buffer in now.items() if buffer is not None}
            with torch.no_grad():
                copies = torch._foreach_clone(list(held.values())) if held else ()
            self.buffers = dict(zip(held, copies, strict=True))

    def add(self, run: Run, batch: Any, update: str | None) -> None:
        # Noticing a new update here saves the cost of another hook.
        if not self._in_batches:
            self._begin(run, update)
        kept = copied(batch) if self._copies_batches else batch
        self.batches.append((kept, run.batch_seed, run.batch_indices))
        if self._first_batches is not None:
            self._first_batches.append((batch, _field_versions(batch)))

    def forget_batches(self) -> None:
        """The update begins again, with the buffers as they were."""
        if self._in_batches:
            self.batches = []
            if self._first_batches and self.earlier_updates == 0:
                self._first_batches = []

    def end_batches(self, run: Run, update: str | None) -> None:
        if not self._in_batches:  # This rank had no batch.
            self._begin(run, update)
        self._in_batches = False

    @property
    def place(self) -> tuple[int, int]:
        """What tells the recorded update from every other of the launch."""
        return self.step, self.earlier_updates

    def caveats(self) -> list[str]:
        """The ways in which the record may differ from what the step began with."""
        found = []
        if self._uncopied:
            limit = f"only {_BUFFER_MIB} MiB of buffers are copied before a step"
            found.append(f"{limit}, so it may have changed {join_first(self._uncopied)}")
        batches = [] if self._copies_batches else [batch for batch, _, _ in self.batches]
        if _highest_version(batches) > self._usual_version:
            found.append("a batch seems to have been changed in place before it was kept")
        return found


def _version(leaf: object) -> int:
    return leaf._version if isinstance(leaf, Tensor) and not leaf.is_inference() else 0


def _highest_version(batches: list[Any]) -> int:
    return max(_version(leaf) for _, leaf in fields([None, *batches]))


def _field_versions(batch: Any) -> list[tuple[str, int, int]]:
    """Values that change when a field is added, removed, replaced or written to."""
    return [(path, id(leaf), _version(leaf)) for path, leaf in fields(batch)]
