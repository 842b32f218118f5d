"""Finds steps and their phases among the actions that a Trainer profiles."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from hookloop_lightning._telemetry.imports import LaunchTracker
from hookloop_lightning._telemetry.job import Progress, TrainerJob

if TYPE_CHECKING:
    from hookloop_telemetry import Phase


class StepFollower:
    """Owns the phase of the step under way, and the samples of its batches.

    Each callback's hook is an action of its own, so a phase begins with the first of them, wherever
    ours stands in the list.
    """

    def __init__(self, tracker: LaunchTracker, job: TrainerJob, progress: Progress) -> None:
        self._tracker, self._job, self._progress = tracker, job, progress
        assert job.trainer is not None
        self._trainer = job.trainer
        self._phase: Phase | None = None
        """None between steps."""
        self._has_batch = False
        self._samples = 0.0
        self._interrupted: list[Phase] = []
        self.on_start: dict[str, Callable[[], None]] = {
            # An epoch's first wait for data includes starting the loader's workers.
            "run_training_epoch": self._await_batch,
            "train_dataloader_next": self._begin_fetch,
            "batch_to_device": self._await_batch,
            "on_train_batch_start": self._begin_forward,
            "training_step": self._begin_forward,
            "on_before_backward": self._begin_backward,
            "on_before_optimizer_step": self._begin_optimizer,
            "on_train_batch_end": self._end_batch,
        }
        self.on_stop: dict[str, Callable[[], None]] = {
            "train_dataloader_next": self._end_fetch,
            "run_training_epoch": self.drop_step,
        }
        if not self._trainer.lightning_module.automatic_optimization:
            # All of it happens inside `training_step`, whose own time is the forward pass.
            del self.on_start["on_before_optimizer_step"]
            self.on_start |= {"on_after_backward": self._end_backward}
            self.on_start |= {"optimizer_step": self._begin_optimizer}
            self.on_stop |= {"optimizer_step": self._begin_forward}
        self._before_backward: Phase = "forward"

    def add_samples(self, count: int | None) -> None:
        self._samples += math.nan if count is None else count

    def _enter(self, phase: "Phase") -> None:
        if self._phase is None:
            self._tracker.begin_step()
            self._phase = "data_wait"
        if phase != self._phase:
            self._phase = phase
            self._tracker.phases.switch_to(phase)

    def _await_batch(self) -> None:
        if not self._has_batch and self._trainer.training:
            self._enter("data_wait")

    def _begin_fetch(self) -> None:
        if self._has_batch:  # `training_step` reads an iterator, and shows nobody its batches.
            self.add_samples(None)
        self._enter("data_wait")

    def _end_fetch(self) -> None:
        if self._has_batch:
            self._enter("forward")

    def _begin_forward(self) -> None:
        self._has_batch = True
        self._enter("forward")

    def _begin_backward(self) -> None:
        if self._has_batch and self._phase not in (None, "backward"):
            self._before_backward = self._phase
            self._enter("backward")

    def _end_backward(self) -> None:
        if self._phase == "backward":
            self._enter(self._before_backward)

    def _begin_optimizer(self) -> None:
        if self._has_batch:
            self._enter("optimizer")

    def _end_batch(self) -> None:
        if not self._has_batch:
            return
        self._has_batch, trainer, progress = False, self._trainer, self._progress
        automatic = trainer.lightning_module.automatic_optimization
        if automatic and trainer.global_step == progress.step:  # the gradients accumulate
            self._enter("paused")
            return
        progress.advance(trainer, self._job.samples_of_all_ranks(self._samples))
        self._phase, self._samples = None, 0.0
        self._tracker.count(progress.samples)
        self._tracker.end_step()

    def drop_step(self) -> None:
        """The epoch is over. The samples of a step that it has cut short reach no update."""
        self._phase, self._has_batch, self._samples = None, False, 0.0
        self._tracker.leave_steps()

    def pause(self) -> None:
        """A save or a validation begins, which may come in the middle of a step."""
        if self._phase == "data_wait" and not self._samples:
            self.drop_step()  # a resumed epoch may begin with its validation
        elif self._phase is not None:
            self._interrupted.append(self._phase)
            self._enter("paused")

    def resume(self) -> None:
        if self._interrupted and self._phase is not None:
            self._enter(self._interrupted.pop())
