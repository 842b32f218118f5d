"""The plugin: its options, and the hooks that tell the launch's tracker what is happening."""

from collections.abc import Mapping
from typing import ClassVar

import attrs
from attrs.validators import ge

from hookloop import Run, hookimpl
from hookloop_telemetry import _otlp
from hookloop_telemetry._launch import LaunchTracker, Wrapper
from hookloop_telemetry._spans import SpanRecorder
from hookloop_telemetry._steps import BACKWARD, FORWARD, OPTIMIZER, StepTimer


def _check_otlp(_plugin: object, _field: object, otlp: bool | None) -> None:
    if otlp and (why_unavailable := _otlp.why_unavailable()):
        raise ValueError(why_unavailable)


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

    # The wrappers are outermost, and the other hooks run first or last. Other plugins' time then
    # falls in the same spans wherever this plugin stands in the YAML.

    @hookimpl(wrapper=True, tryfirst=True)
    def init_distributed(self, run: Run) -> Wrapper:
        spans = SpanRecorder(self.keep)
        steps = StepTimer(run, spans, synchronize=self.synchronize)
        self._launch = LaunchTracker(run, spans, steps, self.sample_every, self.flush_seconds)
        return (yield from self._launch.set_up("distributed_setup"))

    @hookimpl(tryfirst=True)
    def on_run_start(self, run: Run) -> None:
        self._launch.open_folder(otlp=_otlp.is_wanted(self.otlp, explain=run.rank == 0))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_dataset(self, split: str) -> Wrapper:
        return (yield from self._launch.set_up("dataset_setup", split=split))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_loader(self, split: str) -> Wrapper:
        return (yield from self._launch.set_up("loader_setup", split=split))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_model(self) -> Wrapper:
        return (yield from self._launch.set_up("model_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def parallelize(self) -> Wrapper:
        return (yield from self._launch.set_up("parallel_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def build_optimizer(self) -> Wrapper:
        return (yield from self._launch.set_up("optimizer_setup"))

    @hookimpl(wrapper=True, tryfirst=True)
    def load_checkpoint(self) -> Wrapper:
        self._launch.open("checkpoint_load")
        self._launch.flush()
        return (yield)

    @hookimpl(tryfirst=True)
    def on_train_start(self) -> None:
        self._launch.begin_training()

    # These six hooks are the only ones that run in every step.

    @hookimpl(trylast=True)
    def on_step_start(self) -> None:
        self._launch.begin_step()

    @hookimpl(wrapper=True, tryfirst=True)
    def fetch_batch(self) -> Wrapper:
        steps = self._launch.steps
        steps.await_batch()
        batch = yield
        steps.switch_to(FORWARD)
        return batch

    @hookimpl(tryfirst=True)
    def on_batch_start(self, update: str | None) -> None:
        self._launch.steps.begin_batch(update)

    @hookimpl(wrapper=True, tryfirst=True)
    def backward(self) -> Wrapper:
        steps = self._launch.steps
        steps.switch_to(BACKWARD)
        yield
        steps.switch_to(OPTIMIZER)

    @hookimpl(tryfirst=True)
    def on_gradients(self, update: str | None) -> None:
        self._launch.steps.end_batches(update)

    @hookimpl(tryfirst=True)
    def on_step_end(self) -> None:
        self._launch.end_step()

    @hookimpl(wrapper=True, tryfirst=True)
    def evaluate(self, split: str) -> Wrapper:
        return (yield from self._launch.evaluate(split))

    @hookimpl(tryfirst=True)
    def on_eval_batch_start(self, run: Run) -> None:
        self._launch.open(f"{self._launch.spans.stack[-1].name}_batch", split=run.split)

    @hookimpl(trylast=True)
    def on_eval_batch_end(self) -> None:
        self._launch.end_eval_batch()

    @hookimpl
    def on_eval_end(self) -> None:
        self._launch.scored = True

    @hookimpl(trylast=True)
    def on_metrics(self, metrics: Mapping[str, float]) -> None:
        self._launch.count(metrics, "count/samples", "count/tokens")
        self._launch.charge()

    @hookimpl(wrapper=True, tryfirst=True)
    def on_epoch_end(self) -> Wrapper:
        self._launch.costs.leave_steps()
        results = yield
        self._launch.charge()
        return results

    @hookimpl(wrapper=True, tryfirst=True)
    def save_checkpoint(self) -> Wrapper:
        return (yield from self._launch.save())

    @hookimpl(tryfirst=True)
    def on_checkpoint_saved(self) -> None:
        self._launch.end_write()

    @hookimpl(tryfirst=True)
    def on_checkpoint_failed(self) -> None:
        self._launch.end_write()

    @hookimpl(tryfirst=True)
    def on_train_end(self) -> None:
        self._launch.end_training()

    @hookimpl(tryfirst=True)
    def on_error(self, error: Exception) -> None:
        self._launch.fail(error)

    @hookimpl(trylast=True)
    def on_run_end(self) -> None:
        launch = self._launch
        del self._launch  # It refers to the run, which refers to this plugin.
        launch.end()
