"""The plugin: when to save, what to keep, and where to start from."""

import logging
import math
import os
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs
from attrs.validators import ge, gt, lt, optional

from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import suggest
from hookloop_checkpoint._best_weights import best_swapped_in
from hookloop_checkpoint._finite import FiniteCheck
from hookloop_checkpoint._options import Best, check_keep, check_minutes, check_remote, check_source
from hookloop_checkpoint._places import LocalPlaces, RemotePlaces
from hookloop_checkpoint._policy import Retention, steps_by_score
from hookloop_checkpoint._store import CheckpointStore
from hookloop_checkpoint._timer import SaveTimer
from hookloop_checkpoint._writer import CheckpointWriter, finite_metrics

logger = logging.getLogger("hookloop.checkpoint")


@attrs.define(kw_only=True, eq=False, on_setattr=attrs.setters.NO_OP)
class Checkpoint:
    """Saves the run, and resumes it when the same command runs again."""

    observer: ClassVar[bool] = True
    joins_smoke_test: ClassVar[bool] = True
    keeps_final_weights: ClassVar[bool] = True

    every: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Save at each multiple of this many steps."""
    every_minutes: float | None = attrs.field(default=10.0, validator=check_minutes)
    """Save once this long has passed since the last save."""
    every_epoch: bool = False
    """Save at the end of each epoch."""
    keep: int | Literal["all"] = attrs.field(default=3, validator=check_keep)
    """How many of the newest checkpoints to keep, or `all`."""
    best: Best | None = None
    """Also save and keep the best by a metric, as in `{metric: val/accuracy, mode: max}`."""
    background: bool = True
    """Write while training goes on, from a copy of the state in memory. `false` saves in place."""
    max_minutes: float | None = attrs.field(default=None, validator=check_minutes)
    """Save and exit with 0 before a launch has lasted this long. The next launch carries on."""
    init_from: str | Path | None = attrs.field(default=None, validator=check_source)
    """Weights for a run with no checkpoint yet: a run folder, a checkpoint, an exported file, or
    the URL of a run's `remote`."""
    remote: str | Path | None = attrs.field(default=None, validator=check_remote)
    """Where the run is kept besides `run.dir`, so that it outlives the machine:
    `s3://bucket/prefix`, `gs://...`, `az://...` or another folder."""
    remote_timeout: float = attrs.field(default=60.0, validator=[gt(0), lt(1e8)])
    """Seconds for which a request to `remote` may take, or go on failing, before it is given up."""

    _places: LocalPlaces | None = attrs.field(init=False, repr=False, default=None)
    """None in a launch that does not train, such as `hookloop.evaluate`."""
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

    @property
    def joins_folders(self) -> bool:
        """Tells core that each node may have a run folder of its own."""
        return self.remote is not None and "HOOKLOOP_SMOKE" not in os.environ

    @property
    def latest_rollback(self) -> int:
        """Tells the trackers of a rollback that the fetched logs may not show. It only grows."""
        return self._places.latest_rollback if isinstance(self._places, RemotePlaces) else 0

    @hookimpl
    def fetch_run(self, run: Run, ranks: Sequence[int]) -> None:
        if self.remote is not None and self.joins_folders:
            self._timer = SaveTimer(self.every_minutes, self.max_minutes)  # The download counts.
            timeout = self.remote_timeout
            self._places = RemotePlaces(run, ranks, self._retention(), self.remote, timeout)

    def _retention(self) -> Retention:
        newest = None if self.keep == "all" else self.keep
        return Retention(newest, self.best.keep if self.best else 0)

    @hookimpl
    def on_run_start(self) -> None:
        if not isinstance(self._places, RemotePlaces):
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
        if not isinstance(self._places, RemotePlaces):
            self._places = LocalPlaces(run, range(run.world_size), self._retention())
        places = self._places
        state = places.resume()
        if state is None and self.init_from is not None:
            state = places.initial_state(self.init_from)
        manifests = places.manifests() if self.best and run.rank == 0 else {}
        self._saved = {step: each.metrics for step, each in manifests.items() if each.is_regular}
        return state

    @hookimpl(trylast=True)  # Other plugins may set a mask here.
    def on_train_start(self, run: Run) -> None:
        if (places := self._places) is not None:
            self._finite = FiniteCheck(run)
            self._writer = CheckpointWriter(
                run,
                places.peers,
                places.begin(self._timer.note_upload),
                best=self._best_rule(),
                prune=places.prune,
                on_ended=places.note_save,
            )
        self._first_step = run.step + 1
        self._timer.start_training()

    @hookimpl
    def on_step_end(self, run: Run) -> None:
        if self.background and self._writer is not None and run.step == self._first_step:
            self._writer.prepare(run)
        if self._places is not None:
            self._places.poll()
        self._advanced = True
        self._tick(run)
        if (self.every and run.step % self.every == 0) or self._timer.save_is_due():
            run.request_checkpoint()

    @hookimpl(wrapper=True, trylast=True)  # It overrides an average that has been swapped in.
    def evaluate(self, run: Run, split: str) -> Generator[None, None, None]:
        # With no places this is `hookloop.evaluate`, whose caller has chosen the checkpoint.
        if not (self.best and self.best.test and self._places and split.startswith("test")):
            return (yield)
        wait([self._latest_save] if self._latest_save else [])  # It may be the best.
        with best_swapped_in(run, split, self._places.open_best()):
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
        if self._places is not None:
            self._places.end_training()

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

    @hookimpl
    def finish_saving(self) -> None:
        if self._places is not None:
            self._places.finish()

    @hookimpl
    def store_run(self) -> None:
        places, self._places = self._places, None
        if places is not None:
            places.close()
