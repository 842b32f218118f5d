"""Saves the run after an exception, if that has left the state of a whole step.

In doubt nothing is saved: a few minutes' work is worth less than an exact resume.
"""

import attrs
from torch import nn

from hookloop._loop.activity import Activity
from hookloop._loop.footprint import BEFORE_FORWARD, BEFORE_UPDATE, Footprint
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._loop.saver import Saver
from hookloop._loop.transaction import Transaction
from hookloop._model.buffers import Buffers
from hookloop._plugins.registry import Registry

_NOT_REPEATED = ("on_step_end", "on_metrics")


@attrs.frozen(kw_only=True, eq=False)
class Rescue:
    """Owns the rules for whether the state that an exception has left is worth saving."""

    _enabled: bool
    """False with no plugin that saves, and on several ranks, where a save is a collective."""
    _model: nn.Module
    _registry: Registry
    _position: Position
    _requests: Requests
    _activity: Activity
    _transaction: Transaction
    _footprint: Footprint
    _saver: Saver

    def is_possible(self) -> bool:
        if not self._enabled:
            return False
        if self._position.in_step:
            return self._step_left_no_trace()
        if self._position.training_over:
            return False
        if self._activity.phase in ("data", "evaluation"):
            return not self._state_may_change_in("evaluate") and self._nothing_moved()
        return self._event_reached_all()

    def finish(self, *, save: bool) -> None:
        """Saves if told to, and waits for whichever save is under way."""
        if save:
            if self._position.in_step:
                self._transaction.roll_back()
            else:
                self._requests.agree(has_data=True)  # The step is done, so its requests count.
            self._saver.save()
        self._saver.flush()

    def _step_left_no_trace(self) -> bool:
        activity = self._activity
        if activity.phase == "optimizer" or not self._nothing_moved():
            return False
        if not self._footprint.observers_untouched():
            return False
        if activity.phase in ("events", "data") and activity.batch_number == 0:
            return not self._state_may_change_in(*BEFORE_FORWARD)
        # A forward pass may write to any entry of the model's state that is no parameter.
        has_extra_state = any(name.endswith("_extra_state") for name in self._model.state_dict())
        if has_extra_state or Buffers(self._model).current():
            return False
        return not self._state_may_change_in(*BEFORE_FORWARD, *BEFORE_UPDATE)

    def _nothing_moved(self) -> bool:
        try:
            return self._footprint.training_untouched()
        except RuntimeError:  # The device may no longer answer.
            return False

    def _state_may_change_in(self, *hooks: str) -> bool:
        return any(
            plugin.has_state and not plugin.observes
            for hook in hooks
            for plugin in self._registry.implementers(hook)
        )

    def _event_reached_all(self) -> bool:
        """A resume does not repeat the event that raised, so only observers may have missed it."""
        if self._registry.guards.culprit is None:
            return False
        culprit, hook = self._registry.guards.culprit
        if hook not in _NOT_REPEATED or (culprit.has_state and not culprit.observes):
            return False
        order = self._registry.implementers(hook)
        return all(plugin.observes for plugin in order[order.index(culprit) + 1 :])
