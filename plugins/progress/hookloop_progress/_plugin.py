"""The plugin: its options, and the events that it passes to rank 0's report."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import attrs

from hookloop import hookimpl
from hookloop_progress._reporter import ProgressReporter

if TYPE_CHECKING:
    from hookloop import Run


@attrs.define(kw_only=True)
class Progress:
    """Shows how the run is going: a live bar on a terminal, plain lines anywhere else."""

    observer: ClassVar[bool] = True
    joins_smoke_test: ClassVar[bool] = True

    bar: bool = True
    """Draw a live bar where standard output is a terminal. `false` gives plain lines there too."""
    line_seconds: float = attrs.field(default=10.0, validator=attrs.validators.ge(0))
    """The least time between two plain lines. 0 prints every row of metrics."""

    _reporter: ProgressReporter | None = attrs.field(default=None, init=False, repr=False)
    _failure: str | None = attrs.field(default=None, init=False, repr=False)

    @hookimpl(tryfirst=True)  # the task may have text to show from its own on_run_start
    def on_run_start(self, run: Run) -> None:
        self._reporter = ProgressReporter(run, self.line_seconds) if run.rank == 0 else None
        self._failure = None

    @hookimpl(trylast=True)  # what others do to get ready is no part of the run's time
    def on_train_start(self) -> None:
        if self._reporter:
            self._reporter.start_training(bar=self.bar)

    @hookimpl
    def on_step_end(self) -> None:
        if self._reporter:
            self._reporter.end_step()

    @hookimpl
    def on_eval_start(self) -> None:
        if self._reporter:
            self._reporter.start_evaluation()

    @hookimpl
    def on_eval_batch_end(self) -> None:
        if self._reporter:
            self._reporter.end_eval_batch()

    @hookimpl
    def on_eval_end(self, split: str, metrics: Mapping[str, float]) -> None:
        if self._reporter:
            self._reporter.end_evaluation(split, metrics)

    @hookimpl
    def on_metrics(self, metrics: Mapping[str, float]) -> None:
        if self._reporter:
            self._reporter.add_row(metrics)

    @hookimpl
    def on_media(self, name: str, kind: str, value: object) -> None:
        if self._reporter and kind == "text":
            self._reporter.show_text(name, str(value))

    @hookimpl
    def on_train_end(self) -> None:
        if self._reporter:
            self._reporter.show_row()

    @hookimpl
    def on_error(self, error: Exception, phase: str) -> None:
        self._failure = f"failed: {type(error).__name__} ({phase})"

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        reporter, self._reporter = self._reporter, None
        if reporter:
            reporter.close(self._failure or _outcome(run))


def _outcome(run: Run) -> str:
    """How a launch has ended for which `on_error` did not fire."""
    match run.ending:
        case "stopped":
            return f"stopped: {run.stop_reason}"
        case "paused":
            return "paused"
        case "signalled":
            # A second Ctrl-C raises, and unlike the first it has saved nothing.
            raised = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
            return "interrupted" if raised else "paused"
        case "failed":  # as by sys.exit in a hook
            return "interrupted"
        case _:
            return "finished"
