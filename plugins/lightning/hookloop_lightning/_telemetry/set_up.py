"""Finds the spans of a launch's set-up among the actions that a Trainer profiles."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hookloop_lightning._telemetry.imports import LaunchTracker
from hookloop_lightning._telemetry.stand_ins import Action

if TYPE_CHECKING:
    from hookloop_telemetry import Span

_OF_MODULE_AND_DATA = {
    "prepare_data": "dataset_setup",
    "configure_model": "model_setup",
    "configure_optimizers": "optimizer_setup",
} | {f"{split}_dataloader": "loader_setup" for split in ("train", "val", "test", "predict")}

_SPAN_OF_HOOK = {
    (kind, hook): name
    for kind, setup in (
        ("LightningModule", "model_setup"),
        ("LightningDataModule", "dataset_setup"),
    )
    for hook, name in (_OF_MODULE_AND_DATA | {"setup": setup}).items()
}

HOOKS = {hook for _, hook in _SPAN_OF_HOOK}

_BEFORE_LOADING = ("setup", "configure_model", "on_fit_start")
_WHILE_LOADING = ("on_load_checkpoint", "load_state_dict")


class SetUpFollower:
    """Owns the set-up spans of one call of a Trainer. Some of them lie between two hooks."""

    def __init__(self, tracker: LaunchTracker, trainer: Any) -> None:
        self.is_over = False
        """Whether the loop has begun. A hook may still run again, as to reload the data."""
        self._tracker, self._trainer = tracker, trainer
        self._of_hooks: dict[Action, Span] = {}
        self._resume: Span | None = None
        self._has_resumed = self._is_placed = False
        self._last: Action | None = None
        """The last action to end, unless it failed."""
        self._last_end = time.perf_counter_ns()

    def _open(self, name: str, attributes: dict[str, str], start: int | None = None) -> "Span":
        span = self._tracker.open(name, attributes, start=start)
        self._tracker.flush()  # loading is where a job is most often killed for want of memory
        return span

    def started(self, action: Action) -> None:
        if not self.is_over:
            self._close_gap(action.hook)
        if name := _SPAN_OF_HOOK.get((action.kind, action.hook)):
            attributes = {"hook": f"{action.owner}.{action.hook}"}
            if name == "loader_setup":
                attributes["split"] = action.hook.removesuffix("_dataloader")
            self._of_hooks[action] = self._open(name, attributes)

    def stopped(self, action: Action, error: BaseException | None) -> None:
        if span := self._of_hooks.pop(action, None):
            self._tracker.close(span, error)
        if not self.is_over:
            if action.hook not in _WHILE_LOADING:  # The load was inside a hook, as the Tuner's is.
                self._end_resume()
            self._last, self._last_end = None if error else action, time.perf_counter_ns()

    def _close_gap(self, next_hook: str) -> None:
        if next_hook in _WHILE_LOADING:
            self._note_resume()
        else:
            self._end_resume()
        if next_hook == "configure_optimizers" and not self._is_placed:
            # Since the last hook, the strategy has moved the model to its device and wrapped it.
            self._is_placed = True
            self._tracker.close(self._tracker.open("parallel_setup", start=self._last_end))

    def load(self, method: Callable[..., Any], path: object, *args: Any, **kwargs: Any) -> Any:
        """Reads a checkpoint. A resume's span lasts until the model and the callbacks have it."""
        span = self._open("checkpoint_load", {"path": str(path)})
        if not (self.is_over or self._has_resumed) and path == self._trainer.ckpt_path:
            self._resume, self._has_resumed = span, True
        try:
            checkpoint = method(path, *args, **kwargs)
        except BaseException as error:
            self._tracker.close(span, error)
            raise
        if span is not self._resume:
            self._tracker.close(span)
        return checkpoint

    def _note_resume(self) -> None:
        """A sharding strategy reads a checkpoint without the checkpoint IO, so we hear late."""
        if not self._has_resumed and (path := self._trainer.ckpt_path):
            self._resume = self._open("checkpoint_load", {"path": str(path)}, self._last_end)
            self._has_resumed = True

    def _end_resume(self) -> None:
        if (span := self._resume) is not None:
            self._resume = None
            self._tracker.close(span, end=self._last_end if self._last_end > span.start else None)

    def note_failure(self) -> None:
        """Leaves a resume's span open if the failure was in it, so that it ends with the error."""
        if self.is_over or self._last is None:
            return
        if self._last.hook in _BEFORE_LOADING:
            self._note_resume()
        elif self._last.kind == "Callback":  # the callbacks get their state last
            self._end_resume()
