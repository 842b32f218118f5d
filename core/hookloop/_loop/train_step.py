"""The `train_step` hook, and the calls with which a plugin drives a step, such as `run.update`."""

import attrs
from torch import Tensor

from hookloop._data.rollouts import Rollouts
from hookloop._loop.activity import Activity
from hookloop._loop.closure import Closure
from hookloop._loop.events import Events
from hookloop._loop.manual_step import ManualStep
from hookloop._loop.requests import Requests
from hookloop._loop.step import Step
from hookloop._metrics.mean import Mean
from hookloop._metrics.metrics import Metrics
from hookloop._plugins.guards import Guards
from hookloop._plugins.registry import naming
from hookloop.kit import leaves

_HALF_DONE = (
    "train_step caught an error from run.update, which has left the update half done. Let the "
    "error through. To pass over an update, call run.skip_update or set train.skip_nonfinite."
)


@attrs.frozen(kw_only=True, eq=False)
class TrainStep:
    """Owns the rules for when a plugin may ask for an update or for a recomputation."""

    _is_implemented: bool
    """Whether a plugin replaces or wraps `train_step`. If none does, the hook is not fired."""
    _rollouts: Rollouts | None
    _step: Step
    _manual: ManualStep | None
    """What takes the place of the updates, for a task with `manual_optimization`."""
    _closure: Closure
    _events: Events
    _requests: Requests
    _activity: Activity
    _metrics: Metrics
    _guards: Guards

    def __call__(self) -> None:
        if self._rollouts is not None:
            self._rollouts.make_step()
        if self._manual is not None:
            self._manual()
        elif self._is_implemented:
            with self._activity.driving():
                returned = self._events.fire("train_step")
                if not self._activity.may_update:
                    raise RuntimeError(_HALF_DONE)
                if not self._activity.updates:
                    _refuse_loss(returned)
        else:
            self._step.update()
        self._step.finish()

    def update(self, name: str | None) -> float | None:
        activity, hooks = self._activity, self._events.hooks
        if not activity.may_update or self._manual is not None:
            raise RuntimeError(
                "run.update can be called only in train_step, and not from inside another update "
                "or after one that has failed."
            )
        self._requests.allow_skip()
        with activity.updating(name), self._metrics.updating(name), naming(hooks, name):
            loss: float | None = self._guards.for_core(self._step.update, name)
        self._events.seed("train_step")  # What the hook draws next is the same on all ranks.
        return loss

    def recompute(self) -> float:
        if self._manual is not None:
            raise RuntimeError(
                "run.recompute cannot repeat a pass of manual optimization. Implement "
                "optimizer_step, and give the optimizer a closure that calls run.backward."
            )
        if not self._closure.is_available():
            raise RuntimeError("run.recompute can be called only inside optimizer_step.")
        loss: float = self._guards.for_core(self._closure)
        return loss

    def backward(self, loss: Tensor | Mean) -> None:
        self._guards.for_core(self._require_manual("backward").backward, loss)

    def apply_gradients(self, name: str | None) -> bool:
        applied: bool = self._guards.for_core(self._require_manual("apply_gradients").apply, name)
        return applied

    def _require_manual(self, call: str) -> ManualStep:
        if self._manual is None:
            raise RuntimeError(
                f"run.{call} is for a task that says `manual_optimization: ClassVar = True`. "
                "Otherwise return the loss from compute_loss, and the loop does the rest."
            )
        return self._manual


def _refuse_loss(returned: object) -> None:
    """Other frameworks train on the loss that a method of this name returns."""
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in leaves(returned)):
        raise TypeError(
            "train_step returned a loss and made no update, so nothing would be trained. Return "
            "the loss from compute_loss. Then leave out train_step, or call run.update() in it."
        )
