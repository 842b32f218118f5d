"""The plugin: its option, and the hooks that tell the meter where the time goes."""

import math
from collections.abc import Generator, Mapping
from typing import ClassVar, Literal

import attrs

from hookloop import Run, hookimpl
from hookloop_throughput._meter import ThroughputMeter

_Wrapper = Generator[None, object, object]


def _check_peak(_plugin: object, _field: object, value: object) -> None:
    if value is None or value == "measure":
        return
    # Nothing that trains is slower than this, and no data sheet's count of TFLOP/s is higher.
    if not isinstance(value, int | float) or not 1e4 <= value < math.inf:
        raise ValueError(
            f"must be one device's FLOP/s, or 'measure', not {value!r}. "
            "For 312 TFLOP/s, write 312e12."
        )


@attrs.define(kw_only=True)
class Throughput:
    """Adds speed, MFU, ETA, data wait and peak memory to each row of metrics, under `perf/`."""

    observer: ClassVar[bool] = True

    peak_flops: float | Literal["measure"] | None = attrs.field(default=None, validator=_check_peak)
    """The dense FLOP/s of one device, such as `312e12`, that MFU is a share of. `measure` times a
    matrix product before the first step. Default: from a table of devices, else no MFU."""

    _meter: ThroughputMeter | None = attrs.field(default=None, init=False, repr=False)
    """None outside training, and so all through `hookloop.evaluate`."""

    # The hooks that mark the time run last, and the wrappers are outermost. Other plugins' time is
    # then counted the same wherever this plugin stands in the YAML.

    @hookimpl(trylast=True)
    def on_train_start(self, run: Run) -> None:
        self._meter = ThroughputMeter(run, self.peak_flops)

    @hookimpl(tryfirst=True)
    def on_epoch_start(self) -> None:
        self.on_step_start()

    @hookimpl(tryfirst=True)
    def on_step_start(self) -> None:
        if self._meter:
            self._meter.stopwatch.start()

    @hookimpl
    def on_gradients(self, update: str | None) -> None:
        if self._meter:
            self._meter.note_update(update)

    @hookimpl(trylast=True)
    def on_step_end(self) -> None:
        if self._meter:
            self._meter.end_step()

    @hookimpl(wrapper=True, tryfirst=True)
    def evaluate(self) -> _Wrapper:
        self._mark()
        return (yield from self._leave_out())

    @hookimpl
    def derive_metrics(self, run: Run, metrics: Mapping[str, float]) -> dict[str, float] | None:
        return self._meter.metrics(metrics) if self._meter and run.split == "train" else None

    @hookimpl(trylast=True)
    def on_metrics(self) -> None:
        self._mark()

    @hookimpl(trylast=True)
    def on_epoch_end(self) -> None:
        self._mark()

    @hookimpl(wrapper=True, tryfirst=True)
    def save_checkpoint(self) -> _Wrapper:
        return (yield from self._leave_out())

    @hookimpl(wrapper=True, tryfirst=True)
    def on_checkpoint_saved(self) -> _Wrapper:
        return (yield from self._leave_out())

    @hookimpl(wrapper=True, tryfirst=True)
    def on_checkpoint_failed(self) -> _Wrapper:
        return (yield from self._leave_out())

    @hookimpl
    def on_error(self) -> None:
        self._meter = None  # waiting for a broken device would raise, and spoil the last save

    @hookimpl
    def on_run_end(self) -> None:
        self._meter = None

    def _mark(self) -> None:
        if self._meter:
            self._meter.stopwatch.mark()

    def _leave_out(self) -> _Wrapper:
        if self._meter is None:
            return (yield)
        return (yield from self._meter.stopwatch.leave_out())
