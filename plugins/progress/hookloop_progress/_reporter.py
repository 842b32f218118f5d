"""What is shown of one launch, and when."""

import os
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from hookloop_progress._screen import Screen
from hookloop_progress._speed import SpeedEstimator
from hookloop_progress._text import SEPARATOR, details, duration, headline, main_counters, named

if TYPE_CHECKING:
    from hookloop import Run
    from hookloop_progress._bar import Bar

_SECONDS_PER_FRAME = 0.25
_POOLED = {"val/loss", "test/loss"}


class ProgressReporter:
    """Owns the latest metrics on rank 0, and decides when to print a line or redraw the bar."""

    def __init__(self, run: "Run", line_seconds: float) -> None:
        self._run = run
        self._line_seconds = line_seconds
        self._screen = Screen()
        self._bar: Bar | None = None
        self._speed: SpeedEstimator | None = None
        """None until training starts, which under `hookloop.evaluate` it never does."""
        self._row: Mapping[str, float] = {}
        self._row_shown = True
        self._scores: set[str] = set()
        """The names of the metrics that evaluations print."""
        self._line_due = self._frame_due = 0.0
        self._drawn_step = self._validated_step = -1
        self._eval_batches = 0

    def start_training(self, *, bar: bool) -> None:
        run = self._run
        self._speed = SpeedEstimator(run.step, run.counters.get("tokens", 0))
        ranks = f", {run.world_size} ranks" if run.world_size > 1 else ""
        self._print_line(f"training on {run.device}{ranks}")
        if bar and self._screen.is_terminal and os.environ.get("TERM") != "dumb":
            from hookloop_progress._bar import Bar

            self._bar = Bar(self._screen)
            self._draw()

    def end_step(self) -> None:
        assert self._speed is not None
        self._speed.end_step(self._run.step)
        if self._bar is not None and monotonic() >= self._frame_due:
            self._draw()

    def add_row(self, row: Mapping[str, float]) -> None:
        # No split has announced these: they are pooled over named sets, or a plugin's own.
        unseen = {name: row[name] for name in sorted(row.keys() & (_POOLED - self._scores))}
        if unseen:
            self._print_line(*named(unseen))
        if self._speed is None or "epoch" not in row:  # late metrics, such as the test split's
            return
        step = self._run.step
        self._row, self._row_shown = {**self._speed.rates(step, row), **row}, False
        if step == self._drawn_step:  # the next frame may be a long step away
            self._draw()
        if step == self._validated_step or (self._bar is None and monotonic() >= self._line_due):
            self.show_row()

    def show_row(self) -> None:
        if not self._row_shown:
            self._print_line(*headline(self._row), *self._eta(), *details(self._row))
            self._row_shown, self._line_due = True, monotonic() + self._line_seconds

    def start_evaluation(self) -> None:
        self._eval_batches = 0
        self._draw()

    def end_eval_batch(self) -> None:
        self._eval_batches += 1
        if monotonic() >= self._frame_due:
            self._draw()

    def end_evaluation(self, split: str, metrics: Mapping[str, float]) -> None:
        self._validated_step = self._run.step
        self._scores.update(metrics)
        self._print_line(*named(metrics) or [f"{split} has no metrics"])

    def show_text(self, name: str, text: str) -> None:
        # The margin keeps a model's text from passing for a line of the log.
        quoted = [f"  > {line}" for line in text.removesuffix("\n").split("\n")]
        self._screen.print(f"{self._position()}{SEPARATOR}{name}:", *quoted)

    def close(self, outcome: str) -> None:
        self._screen.close()
        if self._speed is None:
            return
        fields = [outcome, f"{duration(self._speed.elapsed())} elapsed"]
        if self._run.finished:  # else the latest metrics are those of an earlier step
            fields += main_counters(self._row)
            fields += named({n: v for n, v in self._run.metrics.items() if n.endswith("/loss")})
        self._print_line(*fields)

    def _print_line(self, *fields: str) -> None:
        self._screen.print(SEPARATOR.join((self._position(), *fields)))

    def _position(self) -> str:
        run = self._run
        return f"step {run.step}/{run.total_steps}" if run.total_steps else f"step {run.step}"

    def _eta(self) -> list[str]:
        run, speed = self._run, self._speed
        steps_left = (run.total_steps or 0) - run.step
        if speed is None or not speed.seconds_per_step or steps_left <= 0 or run.stop_reason:
            return []
        return [f"ETA {duration(steps_left * speed.seconds_per_step)}"]

    def _draw(self) -> None:
        if self._bar is None:
            return
        run, status, row = self._run, [self._position(), *self._eta()], self._row
        if run.split == "train":
            row = {**row, "epoch": run.epoch}
        else:
            status.append(f"{run.split} batch {self._eval_batches + 1}")
        share_done = run.step / run.total_steps if run.total_steps else None
        self._bar.draw(share_done, status, headline(row))
        self._drawn_step, self._frame_due = run.step, monotonic() + _SECONDS_PER_FRAME
