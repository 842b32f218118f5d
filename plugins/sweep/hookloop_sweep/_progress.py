"""Shows how a sweep is going: bars on a terminal, and plain lines in a log."""

import logging
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from tqdm import tqdm

from hookloop.kit import LogStream, printable
from hookloop_sweep._names import spelt
from hookloop_sweep._record import Record, Trial
from hookloop_sweep._results import duration, figure, first_line

logger = logging.getLogger("hookloop.sweep")

_ENDED = ("finished", "pruned", "skipped", "failed")
_LOG_SECONDS = 60.0
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_ENDLESS = "{desc} step {n_fmt} [{elapsed}{postfix}]"


def _width() -> int:
    """It leaves room for the `^C` that a terminal echoes, which would else start a new line."""
    return min(shutil.get_terminal_size().columns - 5, 120)


class Progress:
    """Owns standard output while trials run. Their own output goes to their logs."""

    def __init__(self, record: Record, total: int) -> None:
        self._record, self._total = record, total
        self._lines = LogStream(sys.stdout)
        self._is_live = sys.stdout.isatty()
        self._bars: dict[int, tqdm[NoReturn]] = {}
        """By slot, and at -1 the bar of the whole sweep."""
        self._positions: dict[Trial, str] = {}
        """How far each trial is whose process still runs."""
        self._shown_at = time.monotonic()
        if self._is_live:
            self._add_bar(-1, "trials", self._count_ended(), total)

    def _add_bar(self, slot: int, label: str, done: int, total: int | None) -> None:
        self._bars[slot] = tqdm(
            desc=label,
            initial=done,
            total=total,
            position=slot + 1,
            leave=False,
            ncols=_width(),
            smoothing=0,
            bar_format=_BAR if total else _ENDLESS,
            file=sys.stdout,
        )

    def _count_ended(self) -> int:
        return sum(t.state in _ENDED and t not in self._positions for t in self._record.listed)

    def started(self, trial: Trial, slot: int) -> None:
        self._positions[trial] = f"{trial.name} is starting"
        if not self._is_live:
            self._say(f"{self._label(trial)} has started")

    def advanced(self, trial: Trial, slot: int, step: int, total: int | None) -> None:
        values = [*trial.curve.values()][-1:]
        latest = [f"{self._record.metric} {figure(value)}" for value in values]
        position = f"{trial.name} is at step {step}" + (f" of {total}" if total else "")
        self._positions[trial] = ", ".join([position, *latest])
        if self._is_live:
            with suppress(OSError):
                if slot not in self._bars:
                    self._add_bar(slot, trial.name[:40], step, total)
                bar = self._bars[slot]
                bar.n, bar.total, bar.bar_format = step, total, _BAR if total else _ENDLESS
                bar.set_postfix_str(printable("".join(latest)), refresh=False)

    def ended(self, trial: Trial, slot: int) -> None:
        self._positions.pop(trial, None)
        if (bar := self._bars.pop(slot, None)) is not None:
            bar.close()
        if trial.state == "failed":
            outcome = f"failed: {first_line(trial.cause)}"
        else:
            outcome = f"{trial.state} after {duration(trial.seconds)}"
            if (score := self._record.score_of(trial)) is not None:
                outcome += f", {self._record.metric} {figure(score)}"
        if self._is_live:
            self._bars[-1].n = self._count_ended()
        self._say(f"[{self._count_ended()}/{self._total}] {self._label(trial)} {outcome}")

    def _label(self, trial: Trial) -> str:
        is_grid = self._record.search == "grid"
        return trial.name if is_grid else f"{trial.name} ({spelt(trial.setting)})"

    def tick(self) -> None:
        if time.monotonic() - self._shown_at < (0.5 if self._is_live else _LOG_SECONDS):
            return
        self._shown_at = time.monotonic()
        with suppress(OSError):
            for bar in self._bars.values():
                bar.ncols = _width()
                bar.refresh()
        for position in () if self._is_live else self._positions.values():
            self._say(position)

    def stopping(self, number: signal.Signals) -> None:
        again = " Press Ctrl-C again to end them now." if number == signal.SIGINT else ""
        self._say(f"Got {number.name}. The running trials finish their step and pause.{again}")

    def warn(self, message: str) -> None:
        with suppress(OSError), tqdm.external_write_mode():
            logger.warning("%s", printable(message))

    def _say(self, line: str) -> None:
        """A terminal that has been closed, or a pipe that nobody reads, must not end the sweep."""
        with suppress(OSError), tqdm.external_write_mode():
            self._lines.write(f"{printable(line)}\n")

    def close(self) -> None:
        for bar in reversed(self._bars.values()):
            with suppress(OSError):
                bar.close()
