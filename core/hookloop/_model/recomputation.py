"""Activation checkpointing: modules whose forward pass runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from hookloop._model.stand_in import StandInForward

_SMALL = 1 << 16
"""A buffer with more elements is copied for each pass only if a pass has been seen to change it."""

Place = tuple[nn.Module, str]
Muting = Callable[[], AbstractContextManager[object]]
Undo = Callable[[], None]


class RecomputedForward(StandInForward):
    """Stands in for one module's `forward`, and owns the knowledge of which buffers it changes.

    The second pass must compute what the first did, and change nothing. So it runs on copies of
    the buffers as the first pass found them, and what it logs or counts is dropped. It gets the
    same draws too: torch alone repeats neither Python's and NumPy's, nor those of MPS.
    """

    def __init__(self, module: nn.Module, muted: Muting, note_draws: Callable[[], Undo]) -> None:
        """`note_draws` returns what puts the generators back as they are at its call."""
        super().__init__(module)
        self._note_draws = note_draws
        self._muted = muted
        self._constant: set[Place] = set()
        self._changing: set[Place] = set()

    def __call__(self, *args: object, **kwargs: object) -> object:
        found: list[tuple[dict[Place, Tensor], Undo]] = []

        # Everything is passed by position, since torch keeps a device's random state only for the
        # tensors that it finds there.
        def forward(*values: object) -> object:
            plain, named = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
            if torch.compiler.is_compiling():  # A compiled graph repeats no write by itself.
                return self._forward(*plain, **named)
            if found:
                with self._repeating(*found[0]):
                    return self._forward(*plain, **named)
            found.append((buffers := self._copy_buffers(), self._note_draws()))
            result = self._forward(*plain, **named)
            self._learn_from(buffers)
            return result

        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        return checkpoint(forward, *args, *kwargs.values(), use_reentrant=False)

    def _copy_buffers(self) -> dict[Place, Tensor]:
        return {
            (owner, name): buffer.detach().clone()
            for owner in self._module.modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
            if (owner, name) not in self._constant and not is_lazy(buffer)
        }

    def _learn_from(self, before: dict[Place, Tensor]) -> None:
        for place, copy in list(before.items()):
            if copy.numel() > _SMALL and place[0].training and place not in self._changing:
                now = getattr(*place)
                is_same = now is not None and (copy.is_sparse or torch.equal(now, copy))
                (self._constant if is_same else self._changing).add(place)
                if is_same:
                    del before[place]

    @contextmanager
    def _repeating(self, before: dict[Place, Tensor], rewind_draws: Undo) -> Iterator[None]:
        restore_draws = self._note_draws()
        rewind_draws()
        now = {place: getattr(*place) for place in before}
        for (owner, name), copy in before.items():
            setattr(owner, name, copy.clone())
        try:
            with self._muted():
                yield
        finally:
            restore_draws()
            for (owner, name), buffer in now.items():
                setattr(owner, name, buffer)
