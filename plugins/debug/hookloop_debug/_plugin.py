"""The plugin: its options and hooks. The two hooks of every step read nothing from the device."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs
from attrs.validators import ge, gt, le, optional

from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import is_out_of_memory
from hookloop_debug import _memory
from hookloop_debug._data import DebugHookSpecs
from hookloop_debug._fields import Fields
from hookloop_debug._incident_writer import IncidentWriter
from hookloop_debug._reports import ReportWriter
from hookloop_debug._spikes import STRIDE, SpikeDetectors
from hookloop_debug._step_recorder import StepRecorder

_NO_MATHS = {"maths": False}


def _check_interval(_plugin: object, _field: object, steps: int | None) -> None:
    if steps is not None and steps < 1:
        raise ValueError(f"must be 1 or more, not {steps}. Write null to switch it off.")


@attrs.define(kw_only=True, eq=False)
class Debug:
    """Reports on data, gradients, spikes and memory, and keeps a step that fails for replay."""

    batches: int = attrs.field(default=3, validator=ge(0), metadata=_NO_MATHS)
    """Describe this many of each launch's first training batches."""
    samples: int = attrs.field(default=2, validator=ge(0), metadata=_NO_MATHS)
    """Show this many samples of each of them."""
    fields: Fields = attrs.field(factory=Fields, metadata=_NO_MATHS)
    """Which of a batch's fields is what, by patterns such as `*_len`, or `1` for a tuple's second
    item. A pattern matches a field's whole name (`audio.len`) or its last part, in any case."""
    sample_rate: int | None = attrs.field(
        default=None, validator=optional(ge(1)), metadata=_NO_MATHS
    )
    """Audio samples in a second, to report a batch's audio in seconds."""
    ignore_index: int = attrs.field(default=-100, metadata=_NO_MATHS)
    """The label that stands for none."""
    gradient_steps: int = attrs.field(default=3, validator=ge(0), metadata=_NO_MATHS)
    """Describe the gradients of this many of the run's first steps."""
    gradients_every: int | None = attrs.field(
        default=500, validator=_check_interval, metadata=_NO_MATHS
    )
    """Steps between later descriptions, or null for none. A spike or a non-finite step adds one."""
    spike_window: int = attrs.field(default=100, validator=[ge(STRIDE), le(10_000)])
    """The steps with which a loss and a gradient norm are compared."""
    spike_threshold: float = attrs.field(default=8.0, validator=gt(0))
    """A spike is this many interquartile ranges above the window's median."""
    skip_spikes: bool = False
    """Do not apply an update that has a spike. This changes the training."""
    keep_incidents: int = attrs.field(default=3, validator=ge(0), metadata=_NO_MATHS)
    """The failed steps to keep for `hookloop replay`, each with a copy of the weights."""
    verbose: bool = attrs.field(default=False, metadata=_NO_MATHS)
    """Print every report. Default: only the first few. The files in `debug/` always have all."""

    _spike_detectors: SpikeDetectors = attrs.field(init=False, repr=False)
    _recorder: StepRecorder = attrs.field(init=False, repr=False)
    _reports: ReportWriter = attrs.field(init=False, repr=False)
    _incident_writer: IncidentWriter = attrs.field(init=False, repr=False)
    _training: bool = attrs.field(init=False, default=False, repr=False)

    @property
    def observer(self) -> bool:
        return not self.skip_spikes

    @hookimpl
    def add_hookspecs(self) -> object:
        return DebugHookSpecs

    @hookimpl
    def on_run_start(self) -> None:
        self._spike_detectors = SpikeDetectors(self.spike_window, self.spike_threshold)

    @hookimpl(trylast=True)
    def on_train_start(self, run: Run) -> None:
        self._recorder = StepRecorder(run.model, replayable=self.keep_incidents > 0)
        self._reports = ReportWriter(run, self)
        self._incident_writer = IncidentWriter(run, self._recorder, self)
        self._training = True

    @hookimpl(trylast=True)  # to see the batch that the forward pass will
    def on_batch_start(self, run: Run, batch: Any, update: str | None) -> None:
        self._recorder.add(run, batch, update)
        if self._reports.batches_due and self._recorder.earlier_updates == 0:
            self._reports.add_batch(batch)

    @hookimpl
    def on_retry(self, split: str) -> None:
        if split == "train":
            self._recorder.forget_batches()
            if self._recorder.earlier_updates == 0:
                self._reports.forget_batches()

    @hookimpl(tryfirst=True)
    def on_gradients(self, run: Run, update: str | None) -> None:
        """Core has read the loss and the norm, and every rank has the same two numbers."""
        loss, norm = run.loss, run.grad_norm
        self._recorder.end_batches(run, update)
        due = self._reports.gradients_are_due(update)
        overflow = False
        if loss is None or norm is None:
            pass  # no sample had any weight
        elif math.isfinite(loss + norm):
            if spikes := self._spike_detectors.of(update).detect(loss, norm):
                self._reports.add_spikes(update, spikes, self._recorder.batches)
                due = True
        elif math.isfinite(loss) and run.loss_scale > 1:
            overflow = True
        else:
            self._reports.add_gradients(update, overflow=False)
            self._reports.flush()
            self._incident_writer.note_nonfinite(
                f"the loss is {loss:.6g} and the gradient's norm {norm:.6g}"
            )
            return
        if due:
            self._reports.add_gradients(update, overflow=overflow)

    @hookimpl
    def on_metrics(self) -> None:
        self._reports.flush()

    @hookimpl(tryfirst=True)
    def on_error(self, run: Run, error: Exception, phase: str, batch: Any) -> None:
        if self._training:
            with suppress(RuntimeError):  # the device may no longer answer
                self._reports.flush(alone=True)
        in_step = self._training and self._recorder.step == run.step and phase != "data"
        if is_out_of_memory(error):
            if in_step and self._recorder.batches:
                # The recorded batch still has any fields that the task has popped.
                batch = self._recorder.batches[-1][0]
            _memory.report(run, error, phase, batch, self.fields)
        if in_step and not isinstance(error, ConfigError):
            self._incident_writer.note_error(error, phase)

    @hookimpl
    def on_run_end(self) -> None:
        if self._training:
            reports, self._training = self._reports, False
            del (
                self._recorder,
                self._reports,
                self._incident_writer,
                # These hold on to the model and to some batches.
            )
            reports.close()

    def state_dict(self) -> dict[str, Any]:
        return self._spike_detectors.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._spike_detectors = SpikeDetectors(self.spike_window, self.spike_threshold, state)
