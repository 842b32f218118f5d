"""The plugin: its options, and the hooks that tell the launch's tracker what is happening."""

import sys
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar

import attrs
from attrs.validators import ge

from hookloop import Run, hookimpl
from hookloop_telemetry import _otlp
from hookloop_telemetry._launch import LaunchTracker
from hookloop_telemetry._run_job import RunJob
from hookloop_telemetry._spans import Span
from hookloop_telemetry._startup import age_of_command
from hookloop_telemetry._writes import BackgroundWrite

Wrapper = Generator[None, Any, Any]


def _check_otlp(_plugin: object, _field: object, otlp: bool | None) -> None:
    if otlp and (why_unavailable := _otlp.why_unavailable()):
        raise ValueError(why_unavailable)


def _evaluation_name(split: str | None) -> str:
    return "test" if split and split.startswith("test") else "validation"


def _end_write(write: BackgroundWrite, future: Future[Any]) -> None:
    if future.done() and not future.cancelled():
        write.end(future.exception())


@attrs.define
class _UnderWay:
    """Owns what one hook of a launch leaves for a later one."""

    callers_exception: BaseException | None
    training: bool = False
    data_wait: float = 0.0
    """`run.data_wait` at the latest backward pass."""
    loads: list[Span] = attrs.Factory(list)
    eval_batches: list[Span] = attrs.Factory(list)
    scored: bool = False
    """Whether the evaluation under way has reached its end. A pause cuts it short."""
    write: tuple[BackgroundWrite, Future[Any]] | None = None


@attrs.define(kw_only=True, eq=False)
class Telemetry:
    """Records spans, goodput and what each plugin costs, in `telemetry/`."""

    observer: ClassVar[bool] = True

    sample_every: int = attrs.field(default=101, validator=ge(1))
    """The longest gap between sampled steps, in which plugins are timed and spans may be stored.
    A prime keeps the samples from coinciding with other plugins' intervals."""
    keep: int = attrs.field(default=100, validator=ge(1))
    """How many sampled steps, validations, evaluation batches and saves a launch stores before it
    starts to thin them out."""
    synchronize: bool = False
    """Wait for the accelerator at each edge of a sampled step, so that its spans are the device's
    time and not the host's."""
    flush_seconds: float = attrs.field(default=5.0, validator=ge(0))
    """How often the files are brought up to date, which bounds what SIGKILL can lose."""
    otlp: bool | None = attrs.field(default=None, validator=_check_otlp)
    """Whether to send spans to an OpenTelemetry receiver. Default: only if the `OTEL_*` variables
    name one."""

    _launch: LaunchTracker = attrs.field(init=False, repr=False)
    """Made anew by `init_distributed`, the first hook of every launch, and dropped in the last."""
    _under_way: _UnderWay = attrs.field(init=False, repr=False)

    def _set_up(self, name: str, **attributes: object) -> Wrapper:
        with self._launch.closing(self._launch.open(name, attributes)):
            self._launch.flush()  # loading is where a job is most often killed for want of memory
            return (yield)

    def _count(self, totals: Mapping[str, float], samples: str, tokens: str) -> None:
        if samples in totals or tokens in totals:
            self._launch.count(totals.get(samples), totals.get(tokens))

    def _refresh_counts(self, run: Run) -> None:
        """Reads the run's counters. That can wait for the device, so steps use the last logged."""
        if run.world_size == 1 or not self._under_way.training:
            self._count(run.counters, "samples", "tokens")

    # The wrappers are outermost, and the other hooks run first or last. Other plugins' time then
    # falls in the same spans wherever this plugin stands in the YAML.

    @hookimpl(wrapper=True, tryfirst=True)
    def init_distributed(self, run: Run) -> Wrapper:
        self._under_way = _UnderWay(sys.exception())
        self._launch = LaunchTracker(
            RunJob(run),
            sample_every=self.sample_every,
            keep=self.keep,
            synchronize=self.synchronize,
            flush_seconds=self.flush_seconds,
            start=time.perf_counter_ns() - age_of_command(),
        )
        return (yield from self._set_up("distributed_setup"))

    @hookimpl(tryfirst=True)
    def on_run_start(self) -> None:
        self._launch.open_folder(otlp=self.otlp)

    @hookimpl(wrapper=True, tryfirst=True)
    def build_dataset(self, split: str) -> Wrapper:
        return (yield from self._set_up("dataset_setup", split=split))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_loader(self, split: str) -> Wrapper:
        return (yield from self._set_up("loader_setup", split=split))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_model(self) -> Wrapper:
        return (yield from self._set_up("model_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def parallelize(self) -> Wrapper:
        return (yield from self._set_up("parallel_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_optimizer(self) -> Wrapper:
        return (yield from self._set_up("optimizer_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def load_checkpoint(self) -> Wrapper:
        self._under_way.loads.append(self._launch.open("checkpoint_load"))
        self._launch.flush()
        return (yield)

    @hookimpl(tryfirst=True)
    def on_train_start(self, run: Run) -> None:
        self._refresh_counts(run)
        for loading in self._under_way.loads:  # core restores the state after the hook returns
            self._launch.close(loading)
        self._under_way.training = True
        self._launch.begin_training()

    # These six hooks are the only ones that run in every step.

    @hookimpl(trylast=True)
    def on_step_start(self) -> None:
        self._launch.begin_step()

    @hookimpl(wrapper=True, tryfirst=True)
    def fetch_batch(self) -> Wrapper:
        phases = self._launch.phases
        phases.await_batch()
        batch = yield
        phases.switch_to("forward")
        return batch

    @hookimpl(tryfirst=True)
    def on_batch_start(self, update: str | None) -> None:
        self._launch.phases.begin_batch(update)

    @hookimpl(wrapper=True, tryfirst=True)
    def backward(self, run: Run) -> Wrapper:
        self._under_way.data_wait = run.data_wait
        phases = self._launch.phases
        phases.switch_to("backward")
        yield
        phases.switch_to("optimizer")

    @hookimpl(tryfirst=True)
    def on_gradients(self, run: Run, update: str | None) -> None:
        phases = self._launch.phases
        if seconds := run.data_wait - self._under_way.data_wait:
            phases.note_loading_ahead(seconds)
        phases.end_batches(update)

    @hookimpl(tryfirst=True)
    def on_step_end(self) -> None:
        self._launch.end_step()

    @hookimpl(wrapper=True, tryfirst=True)
    def evaluate(self, run: Run, split: str) -> Wrapper:
        self._refresh_counts(run)
        self._under_way.scored = False
        span = self._launch.open_evaluation(_evaluation_name(split), {"split": split})
        with self._launch.closing(span):
            result = yield
            self._launch.close(span, paused=not self._under_way.scored)
        return result

    @hookimpl(tryfirst=True)
    def on_eval_batch_start(self, run: Run) -> None:
        span = self._launch.open(f"{_evaluation_name(run.split)}_batch", {"split": run.split})
        self._under_way.eval_batches.append(span)

    @hookimpl(trylast=True)
    def on_eval_batch_end(self) -> None:
        self._launch.close(self._under_way.eval_batches.pop())

    @hookimpl
    def on_retry(self) -> None:
        """The evaluation batch that has run out of memory gets no `on_eval_batch_end`."""
        if self._under_way.eval_batches:
            self._launch.close(self._under_way.eval_batches.pop(), MemoryError("it is tried again"))

    @hookimpl
    def on_eval_end(self) -> None:
        self._under_way.scored = True

    @hookimpl(trylast=True)
    def on_metrics(self, metrics: Mapping[str, float]) -> None:
        self._count(metrics, "count/samples", "count/tokens")
        self._launch.mark()

    @hookimpl(wrapper=True, tryfirst=True)
    def on_epoch_end(self) -> Wrapper:
        self._launch.leave_steps()
        results = yield
        self._launch.mark()
        return results

    @hookimpl(wrapper=True, tryfirst=True)
    def save_checkpoint(self, run: Run) -> Wrapper:
        """The stall began at the last mark, as core gathers the state before this hook fires."""
        self._refresh_counts(run)
        with self._launch.saving() as stall:
            result = yield
        if isinstance(result, Future):
            write = self._launch.begin_write(stall)
            result.add_done_callback(partial(_end_write, write))
            self._under_way.write = write, result
        return result

    def _end_writes(self) -> None:
        if self._under_way.write is not None:  # a future wakes its waiters before its callbacks
            _end_write(*self._under_way.write)
            self._under_way.write = None
        self._launch.end_writes()

    @hookimpl(tryfirst=True)
    def on_checkpoint_saved(self) -> None:
        self._end_writes()

    @hookimpl(tryfirst=True)
    def on_checkpoint_failed(self) -> None:
        self._end_writes()

    @hookimpl(tryfirst=True)
    def on_train_end(self) -> None:
        self._launch.end_training()

    @hookimpl(tryfirst=True)
    def on_error(self, error: Exception) -> None:
        self._launch.fail(error)

    @hookimpl(trylast=True)
    def on_run_end(self, run: Run) -> None:
        launch, callers = self._launch, self._under_way.callers_exception
        del self._launch, self._under_way  # They refer to the run, which refers to this plugin.
        in_flight = sys.exception()  # a second Ctrl-C, say, for which on_error does not fire
        error = None if in_flight is callers else in_flight
        launch.end(error, paused=run.ending in ("paused", "signalled"))
