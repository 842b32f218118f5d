"""Tells whether a step or an evaluation that failed has changed what a checkpoint holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop._loop.observer_marks import ObserverMarks
from hookloop._metrics.sums import read_all
from hookloop._model.modules import tensors_of
from hookloop._plugins.registry import Registry

BEFORE_FORWARD = ("on_step_start", "build_rollout", "train_step", "fetch_batch")
BEFORE_UPDATE = (
    "on_batch_start",
    "compute_loss",
    "backward",
    "on_batch_end",
    "on_retry",
    "on_gradients",
)

_TRIAL_STEPS = 2
_MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Footprint:
    """Owns a mark of the state as it was when the step or the evaluation began.

    The quick mark is the trained parameters' version counters. A write through `.data` gets past
    those, so a thorough mark also has each tensor's norm, what is frozen, and the optimizers'
    settings. It is taken in a launch's first steps, and after them only where something may
    write before the update: a plugin, or a forward pass that was seen to do so in those steps.
    Norms are read from the device only after a failure. If those of the first steps then show
    that the passes write through `.data`, no step that has only a quick mark counts as untouched.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        registry: Registry,
        *,
        enabled: bool,
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self.enabled = enabled
        listeners = [
            plugin
            for hook in (*BEFORE_FORWARD, *BEFORE_UPDATE)
            for plugin in registry.implementers(hook)
            if (plugin.name, hook) != ("task", "compute_loss")
        ]
        self._thorough = any(not plugin.observes for plugin in listeners)
        # No step is saved in which such a plugin has had a turn, whatever a mark would show.
        self._marks_steps = enabled and not any(
            plugin.has_state and not plugin.observes
            for hook in BEFORE_FORWARD
            for plugin in registry.implementers(hook)
        )
        self._observers = ObserverMarks(
            [p for p in dict.fromkeys(listeners) if p.observes and p.has_state]
        )
        self._trials_left = _TRIAL_STEPS if self._marks_steps else 0
        self._trial_norms: list[tuple[list[Tensor], list[Tensor]]] = []
        self._has_updated = False
        self._versions = 0
        self._details: tuple[list[Tensor], list[Any]] | None = None

    def mark_step(self) -> None:
        if self._marks_steps:
            self._has_updated = False
            self._mark(thorough=self._thorough or self._trials_left > 0)
            self._observers.mark()

    def mark_evaluation(self) -> None:
        if self.enabled:
            self._has_updated = False
            self._mark(thorough=True)

    def _mark(self, *, thorough: bool) -> None:
        self._versions = self._sum_of_versions()
        self._details = self._describe() if thorough else None

    def before_update(self) -> None:
        """Learns from a launch's first steps whether their passes write to the weights."""
        if self._trials_left and not self._has_updated:
            self._trials_left -= 1
            # With buffers, no step whose forward pass has begun is saved anyway.
            if self._details and not self._thorough and next(self._model.buffers(), None) is None:
                (norms, facts), (old_norms, old_facts) = self._describe(), self._details
                self._thorough = facts != old_facts or self._versions != self._sum_of_versions()
                self._trial_norms.append((norms, old_norms))
        self._has_updated = True

    def training_untouched(self) -> bool:
        if self._has_updated or self._versions != self._sum_of_versions():
            return False
        if self._details is None:
            return all(_are_equal(*pair) for pair in self._trial_norms)
        (norms, facts), (old_norms, old_facts) = self._describe(), self._details
        return facts == old_facts and _are_equal(norms, old_norms)

    def observers_untouched(self) -> bool:
        return self._observers.untouched()

    def _trained(self) -> list[Tensor]:
        return [
            p for each in self._optimizers for group in each.param_groups for p in group["params"]
        ]

    def _sum_of_versions(self) -> int:
        return sum([parameter._version for parameter in self._trained()])

    @torch.no_grad()
    def _describe(self) -> tuple[list[Tensor], list[Any]]:
        tensors = dict.fromkeys([*tensors_of(self._model), *self._trained()])
        plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and not t.is_inference()]
        measured = [t for t in plain if t.dtype in _MEASURABLE and t.layout == torch.strided]
        facts: list[Any] = [(t._version, t.requires_grad) for t in plain]
        facts += [module.training for module in self._model.modules()]
        facts += [
            {key: value for key, value in group.items() if isinstance(value, int | float | str)}
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]
        return list(torch._foreach_norm(measured)) if measured else [], facts


def _are_equal(norms: list[Tensor], others: list[Tensor]) -> bool:
    """They are compared as text, in which a NaN equals itself."""
    return repr(read_all(norms)) == repr(read_all(others))
