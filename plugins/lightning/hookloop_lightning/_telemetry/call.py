"""Follows one call of a Trainer's `fit`, `validate`, `test` or `predict`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from hookloop_lightning._telemetry.imports import LaunchTracker
from hookloop_lightning._telemetry.job import Progress, TrainerJob
from hookloop_lightning._telemetry.saves import SaveFollower
from hookloop_lightning._telemetry.set_up import HOOKS, SetUpFollower
from hookloop_lightning._telemetry.stand_ins import SAVE, Action, ProfilerStandIn
from hookloop_lightning._telemetry.steps import StepFollower

if TYPE_CHECKING:
    from hookloop_telemetry import Span

_BESIDE_STEPS = {SAVE.hook, "on_exception", *HOOKS}


class TrainerCall:
    """Owns the stand-ins on a Trainer, and sends what they see to the follower that it concerns.

    It goes on following saves after the call has ended, until it is closed.
    """

    def __init__(
        self,
        tracker: LaunchTracker,
        job: TrainerJob,
        progress: Progress,
        callback: object,
        *,
        on_connected: Callable[[], None],
        on_ended: Callable[[BaseException | None], None],
    ) -> None:
        self._tracker, self._job, self._progress, self._callback = tracker, job, progress, callback
        self._on_connected, self._on_ended = on_connected, on_ended
        assert job.trainer is not None
        self._trainer = job.trainer
        self.is_over = False
        self._error: BaseException | None = None
        self._meeting: Span | None = tracker.open("distributed_setup")
        self._set_up = SetUpFollower(tracker, self._trainer)
        self._steps: StepFollower | None = None
        """Only during an epoch of training."""
        self._is_training = False
        self._evaluations: list[Span] = []
        self._batches: list[Span] = []
        self._saves = SaveFollower(tracker, self._trainer.strategy)
        self._undo = ExitStack()
        self._undo.enter_context(self._saves.installed(self._set_up.load, self._torn_down))
        profiler = self._trainer.profiler
        self._trainer.profiler = ProfilerStandIn(profiler, self, job)
        self._undo.callback(self._give_back, self._trainer.profiler, profiler)

    def _give_back(self, stand_in: object, profiler: object) -> None:
        if self._trainer.profiler is stand_in:
            self._trainer.profiler = profiler

    def close(self) -> None:
        self.is_over = True
        self._saves.wait_for_writes()
        self._undo.close()

    # What the profiler sees

    def connected(self) -> None:
        if (meeting := self._meeting) is not None:
            self._meeting = None
            self._tracker.close(meeting)
            self._on_connected()

    def started(self, action: Action) -> bool:
        hook, steps = action.hook, self._steps
        if steps is not None and hook not in _BESIDE_STEPS:
            if handler := steps.on_start.get(hook):
                handler()
            return hook in steps.on_stop
        if action == SAVE:
            self._pause()
            self._saves.begin_save()
        elif self.is_over:
            return False
        elif hook == "on_exception":
            self._fail(sys.exception())
        elif hook == "run_training_epoch":
            self._begin_epoch()
        else:
            self._set_up.started(action)
        return True

    def stopped(self, action: Action, error: BaseException | None) -> None:
        hook = action.hook
        if self._steps is not None and (handler := self._steps.on_stop.get(hook)):
            if error is None:
                handler()
                if hook == "run_training_epoch":
                    self._steps = None
        elif action == SAVE:
            self._saves.end_save(error)
            self._resume()
        elif self.is_over:
            pass
        elif hook == "on_exception":
            # Any callback may still save a checkpoint, so the launch ends after the last.
            if error is not None or action.owner == self._trainer.callbacks[-1].state_key:
                self.finished()
        else:
            self._set_up.stopped(action, error)

    def finished(self) -> None:
        if not self.is_over:
            self.is_over, error, self._error = True, self._error, None
            self._on_ended(error)

    def _fail(self, error: BaseException | None) -> None:
        if error is None or self._error is not None:
            return
        self._error, self._steps = error, None
        self._set_up.note_failure()
        if not is_pause(error):
            self._tracker.fail(error)

    def _torn_down(self) -> None:
        """A failure inside the Tuner, which takes the callbacks away, shows only here."""
        if self._trainer.interrupted and not self.is_over:
            self._fail(sys.exception())
            self.finished()

    def _begin_epoch(self) -> None:
        if self._is_training and self._callback in self._trainer.callbacks:  # not the Tuner's
            self._steps = StepFollower(self._tracker, self._job, self._progress)
            self._steps.on_start["run_training_epoch"]()

    def _pause(self) -> None:
        if self._steps is not None:
            self._steps.pause()

    def _resume(self) -> None:
        if self._steps is not None:
            self._steps.resume()

    # What the callback sees

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self._progress.restore(checkpoint)
        self._tracker.count(self._progress.samples)

    def begin_training(self) -> None:
        self._progress.catch_up(self._trainer)
        self._tracker.count(self._progress.samples)
        self._set_up.is_over = self._is_training = True
        self._tracker.begin_training()

    def add_samples(self, count: int | None) -> None:
        if self._steps is not None:
            self._steps.add_samples(count)

    def end_training(self) -> None:
        self._is_training = False
        self._tracker.end_training()

    def begin_evaluation(self, name: str) -> None:
        self._pause()
        if self._trainer.sanity_checking:
            span = self._tracker.open("sanity_check")  # which is part of the start-up
        else:
            self._set_up.is_over = True
            span = self._tracker.open_evaluation(name)
        self._evaluations.append(span)

    def begin_eval_batch(self, dataloader: int) -> None:
        for evaluation in self._evaluations[-1:]:
            span = self._tracker.open(f"{evaluation.name}_batch", {"dataloader": dataloader})
            self._batches.append(span)

    def end_eval_batch(self) -> None:
        if self._batches:
            self._tracker.close(self._batches.pop())

    def end_evaluation(self) -> None:
        if self._evaluations:
            self._tracker.close(self._evaluations.pop())
            self._resume()


def is_pause(error: BaseException | None) -> bool:
    """Whether this is how Lightning ends a call, between two batches, after SIGTERM."""
    return type(error).__name__ == "SIGTERMException"  # each namespace has its own
