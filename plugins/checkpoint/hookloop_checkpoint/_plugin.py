"""The plugin: when to save, what to keep, and where to start from."""

import functools
import logging
import math
from collections.abc import Generator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs
from attrs.validators import ge, optional

from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import suggest
from hookloop_checkpoint._best_weights import best_swapped_in
from hookloop_checkpoint._finite import FiniteCheck
from hookloop_checkpoint._reader import initial_weights, resume
from hookloop_checkpoint._store import CheckpointStore, steps_by_score
from hookloop_checkpoint._timer import SaveTimer
from hookloop_checkpoint._writer import CheckpointWriter, finite_metrics

logger = logging.getLogger("hookloop.checkpoint")


def _check_metric(_best: object, _field: object, metric: str) -> None:
    if metric.startswith("train/"):
        raise ValueError(f"{metric} is a mean over earlier weights. Choose a validation metric.")
    if metric.startswith("test/"):
        raise ValueError(f"{metric} comes after the last step only. Choose a validation metric.")


def _check_minutes(_plugin: object, _field: object, minutes: float | None) -> None:
    if minutes is not None and not minutes > 0:
        raise ValueError(f"must be more than 0, not {minutes}. Write null to switch it off.")


def _check_keep(_plugin: object, _field: object, keep: object) -> None:
    if keep != "all" and not (isinstance(keep, int) and keep >= 1):
        raise ValueError(f"must be 1 or more, or 'all', not {keep!r}: a resume needs the newest.")


@attrs.frozen(kw_only=True)
class Best:
    """Which checkpoints to keep for their score."""

    metric: str = attrs.field(default="val/loss", validator=_check_metric)
    """A validation metric, by its full name. A NaN or an infinity is never best."""
    mode: Literal["min", "max"] | None = None
    """Whether less or more is better. A name that ends in `loss` needs none: less is."""
    keep: int = attrs.field(default=1, validator=ge(1))
    """How many of the best to keep."""
    test: bool = False
    """Score the test split with the best checkpoint's weights, and not with the last ones."""

    def __attrs_post_init__(self) -> None:
        if self.mode not in ("min", "max") and (self.mode or not self.metric.endswith("loss")):
            raise ValueError(f"is more of {self.metric} better, or less? Set mode to max or min.")


@attrs.define(kw_only=True, eq=False, on_setattr=attrs.setters.NO_OP)
class Checkpoint:
    """Saves the run, and resumes it when the same command runs again."""

    observer: ClassVar[bool] = True
    joins_smoke_test: ClassVar[bool] = True
    keeps_final_weights: ClassVar[bool] = True

    every: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Save at each multiple of this many steps."""
    every_minutes: float | None = attrs.field(default=10.0, validator=_check_minutes)
    """Save once this long has passed since the last save."""
    every_epoch: bool = False
    """Save at the end of each epoch."""
    keep: int | Literal["all"] = attrs.field(default=3, validator=_check_keep)
    """How many of the newest checkpoints to keep, or `all`."""
    best: Best | None = None
    """Also save and keep the best by a metric, as in `{metric: val/accuracy, mode: max}`."""
    background: bool = True
    """Write while training goes on, from a copy of the state in memory. `false` saves in place."""
    max_minutes: float | None = attrs.field(default=None, validator=_check_minutes)
    """Save and exit with 0 before a launch has lasted this long. The next launch carries on."""
    init_from: Path | None = None
    """Weights for a run with no checkpoint yet: a run folder, a checkpoint or an exported file."""

    _timer: SaveTimer = attrs.field(init=False, repr=False)
    _writer: CheckpointWriter | None = attrs.field(init=False, repr=False, default=None)
    _finite: FiniteCheck = attrs.field(init=False, repr=False)
    _warned_of_weights: bool = attrs.field(init=False, repr=False, default=False)
    _saved: dict[int, Mapping[str, float]] = attrs.field(init=False, repr=False, factory=dict)
    """The metrics of each step that has been saved, even if its checkpoint was pruned since."""
    _latest_save: Future[Path] | None = attrs.field(init=False, repr=False, default=None)
    _first_step: int = attrs.field(init=False, repr=False, default=1)
    _advanced: bool = attrs.field(init=False, repr=False, default=False)
    _validated: bool = attrs.field(init=False, repr=False, default=False)

    @hookimpl
    def on_run_start(self) -> None:
        self._timer = SaveTimer(self.every_minutes, self.max_minutes)
        self._advanced = self._validated = self._warned_of_weights = False

    @hookimpl(wrapper=True)
    def build_dataset(self, split: str) -> Generator[None, object, object]:
        data = yield
        if split == "val" and data is None and self.best and self.best.metric.startswith("val/"):
            raise ConfigError(
                f"best.metric: the task has no validation data, so there will be no "
                f"{self.best.metric}. Give it some, or leave out `best`."
            )
        return data

    @hookimpl
    def load_checkpoint(self, run: Run) -> Mapping[str, Any] | None:
        state, store = resume(run), CheckpointStore(run.dir, run.holds_dir)
        if state is None and self.init_from is not None:
            state = initial_weights(run, Path(self.init_from))
        manifests = store.manifests() if self.best and run.rank == 0 else {}
        self._saved = {step: each.metrics for step, each in manifests.items() if each.is_regular}
        self._writer = CheckpointWriter(
            run, self._best_rule(), functools.partial(self._prune, store)
        )
        return state

    @hookimpl(trylast=True)  # Other plugins may set a mask here.
    def on_train_start(self, run: Run) -> None:
        if self._writer is not None:
            self._finite = FiniteCheck(run)
        self._first_step = run.step + 1
        self._timer.start_training()

    @hookimpl
    def on_step_end(self, run: Run) -> None:
        if self.background and self._writer is not None and run.step == self._first_step:
            self._writer.prepare(run)
        self._advanced = True
        self._tick(run)
        if (self.every and run.step % self.every == 0) or self._timer.save_is_due():
            run.request_checkpoint()

    @hookimpl(wrapper=True, trylast=True)  # It overrides an average that has been swapped in.
    def evaluate(self, run: Run, split: str) -> Generator[None, None, None]:
        # Without a writer this is `hookloop.evaluate`, whose caller has chosen the checkpoint.
        if not (self.best and self.best.test and self._writer and split.startswith("test")):
            return (yield)
        wait([self._latest_save] if self._latest_save else [])  # It may be the best.
        with best_swapped_in(run, split):
            return (yield)

    @hookimpl
    def on_eval_batch_end(self, run: Run) -> None:
        self._tick(run)

    @hookimpl
    def on_eval_end(self, run: Run, split: str) -> None:
        self._advanced = True
        self._validated |= split.startswith("val") and run.step > 0

    def _tick(self, run: Run) -> None:
        self._timer.tick()
        # A launch pauses only after it has finished a step or an evaluation, or else every launch
        # could begin the same long validation again. Without a writer this is `hookloop.evaluate`,
        # which cannot be resumed.
        if self._timer.time_is_up() and self._advanced and self._writer is not None:
            run.pause("the time limit")

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self.best is None:
            return
        metric = self.best.metric
        if self._validated and metric not in run.metrics:
            known = [name for name in metrics if name.startswith("val/")] or list(metrics)
            fix = suggest(metric, known)
            raise ConfigError(f"best.metric: validation gave no '{metric}'. {fix}")
        if run.rank == 0 and math.isfinite(metrics.get(metric, math.nan)):
            order = steps_by_score(
                self._saved | {run.step: metrics}, metric, self.best.mode or "min"
            )
            if run.step in order[: self.best.keep]:
                run.request_checkpoint()

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        if self.every_epoch:
            run.request_checkpoint()

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        """Final weights that an interrupted launch saved at this step are about to be made anew."""
        if run.rank == 0:
            CheckpointStore(run.dir, run.holds_dir).discard_final(run.step)

    @hookimpl
    def save_checkpoint(self, run: Run, state: Mapping[str, Any]) -> Future[Path]:
        assert self._writer is not None
        if state.get("final"):
            return self._writer.save(state, background=self.background)
        timer, failed = self._timer, run.ending == "failed"
        nonfinite = self._finite.broken_weights(run)
        if (failed or nonfinite) and (instead := self._avoid_save(run, nonfinite)):
            return instead
        timer.start_save()
        future = self._writer.save(
            state, background=self.background, after_failure=failed, nonfinite=nonfinite
        )
        self._latest_save = future
        future.add_done_callback(lambda _: timer.end_save())
        timer.return_to_loop()
        if self.best is not None and not nonfinite:
            self._saved[run.step] = finite_metrics(state)
        return future

    def _avoid_save(self, run: Run, nonfinite: list[str]) -> Future[Path] | None:
        """The outcome of a save that is not made, since it is useless or would replace a sound one.

        Non-finite weights in a run that goes on are saved, and marked, for the user to look at.
        """
        folder = CheckpointStore(run.dir).folder_of(run.step)
        is_taken = run.broadcast(folder.exists())
        names = ", ".join(nonfinite[:3]) + ", ..." * (len(nonfinite) > 3)
        outcome: Future[Path] = Future()
        if nonfinite and (is_taken or run.ending == "failed"):
            outcome.set_exception(FloatingPointError(f"these weights are not finite: {names}"))
        elif is_taken:
            outcome.set_result(folder)
        elif nonfinite and run.rank == 0 and not self._warned_of_weights:
            self._warned_of_weights = True
            logger.warning(
                "at step %d these weights are not finite: %s. Until they are again, a resume goes "
                "back to the checkpoint before. Find what writes them. If the values are meant, "
                "have them there when training starts.",
                run.step,
                names,
            )
        return outcome if outcome.done() else None

    @hookimpl
    def on_checkpoint_failed(self, step: int) -> None:
        self._saved.pop(step, None)

    def _best_rule(self) -> dict[str, str] | None:
        return {"metric": self.best.metric, "mode": self.best.mode or "min"} if self.best else None

    def _prune(self, store: CheckpointStore) -> None:
        if self.keep != "all":
            store.prune(self.keep, self.best.keep if self.best else 0)

    @hookimpl
    def on_error(self) -> None:
        if self._writer is not None:
            self._writer.shorten_timeout()

    @hookimpl
    def on_run_end(self) -> None:
        if self._writer is not None:
            self._writer.abandon()
        # This also frees the writer's staging buffer.
        self._writer = None
