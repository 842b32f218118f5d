"""Runs a sweep's trials, several at a time, and records how each ends."""

import multiprocessing.connection
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_sweep._configs import prepare
from hookloop_sweep._earlier import set_aside
from hookloop_sweep._plan import Outline, Plan
from hookloop_sweep._process import TrialProcess
from hookloop_sweep._progress import Progress
from hookloop_sweep._record import Record, Trial

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_TICK = 0.05
_LONGEST_TMPDIR = 60
"""The path of a socket may have only about 100 bytes."""


@attrs.define(kw_only=True, eq=False)
class Runner:
    """Owns the running trials' processes, and the signals that come while there are any."""

    _outline: Outline
    _plan: Plan
    _record: Record
    _progress: Progress
    _slots: Sequence[Mapping[str, str]]
    """The environment variables of each place in which a trial can run."""
    _flags: Sequence[str]
    """For `hookloop train`."""

    _running: dict[int, tuple[Trial, TrialProcess]] = attrs.field(init=False, factory=dict)
    _signals: list[int] = attrs.field(init=False, factory=list)
    _passed_on: int = attrs.field(init=False, default=0)
    _warned: set[str] = attrs.field(init=False, factory=set)

    def run(self) -> int | None:
        """Returns once no trial is left, or with the number of a signal once all have paused."""
        base = "/tmp" if len(tempfile.gettempdir().encode()) > _LONGEST_TMPDIR else None
        with self._noting_signals(), tempfile.TemporaryDirectory("", "hookloop-", base) as sockets:
            try:
                self._fill_slots(Path(sockets))
                while self._running:
                    self._pass_on_signals()
                    if self._attend_to_trials():
                        self._fill_slots(Path(sockets))
            finally:
                self._pause_the_rest()
        self._record.save()
        return self._signals[0] if self._signals else None

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        with ExitStack() as handlers:
            for number in _SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, lambda got, _: self._signals.append(got))
                    handlers.callback(signal.signal, number, before)
            yield

    def _pass_on_signals(self) -> None:
        for number in self._signals[self._passed_on :]:
            for _, process in self._running.values():
                process.send_signal(number)
            self._passed_on += 1
            if self._passed_on == 1:
                self._progress.stopping(signal.Signals(number))

    def _pause_the_rest(self) -> None:
        """After an error of the sweep's own, no trial is left running. The next command finds
        them recorded as running, as it does after a kill."""
        for _, process in self._running.values():
            process.close()  # No trial may wait for a verdict.
            process.send_signal(signal.SIGTERM)
        while any(process.exit_code() is None for _, process in self._running.values()):
            self._pass_on_signals()
            time.sleep(_TICK)

    def _fill_slots(self, sockets: Path) -> None:
        for slot in range(len(self._slots)):
            while slot not in self._running and not self._signals:
                if (trial := self._plan.next_trial()) is None:
                    return
                self._start(trial, slot, sockets / str(slot))

    def _start(self, trial: Trial, slot: int, address: Path) -> None:
        record = self._record
        try:
            variant = self._outline.variant(trial.options)
        except ConfigError as error:  # Only a sample of a search's settings has been validated.
            trial.state, trial.cause = "failed", str(error)
            record.save()
            self._progress.ended(trial, slot)
            return
        if record.status(trial).get("resumable") is False:
            self._warn_once(
                "checkpoints",
                f"{trial.name} starts again at step 0, since it has saved no checkpoints. With "
                "the checkpoint plugin, an interrupted trial resumes.",
            )
            set_aside(record, trial)
        config = prepare(record, trial, variant)
        trial.state, trial.maths, trial.digest = "running", variant.maths, variant.digest
        record.save()
        process = TrialProcess(
            ["train", str(config), *self._flags],
            self._slots[slot],
            log=record.log(trial),
            address=address,
            metric=record.metric,
            prunes=self._outline.options.prune is not None,
        )
        self._running[slot] = trial, process
        self._progress.started(trial, slot)

    def _attend_to_trials(self) -> bool:
        """Waits a moment for news, and returns whether a trial has ended."""
        before = len(self._running)
        links = [process.socket for _, process in self._running.values() if process.is_linked]
        multiprocessing.connection.wait(links, _TICK)
        for slot, (trial, process) in list(self._running.items()):
            code = process.exit_code()
            for message in process.messages():
                self._hear(trial, slot, process, message)
            if code is not None:
                self._end(trial, slot, code)
        self._progress.tick()
        return len(self._running) < before

    def _hear(self, trial: Trial, slot: int, process: TrialProcess, news: dict[str, Any]) -> None:
        metric = self._record.metric
        if "started" in news:  # The launch has dropped any rows that came after its checkpoint.
            trial.curve = self._record.read_curve(trial, metric)
        if "value" in news:
            trial.curve[news["step"]] = news["value"]
        if "step" in news:
            self._progress.advanced(trial, slot, news["step"], news["total"])
        if "logged" in news and metric.startswith("val/"):
            names = [name for name in news["logged"] if name.startswith("val/")]
            self._warn_once("metric", f"validation gave no '{metric}'. {suggest(metric, names)}")
        if "asks" in news:
            if self._plan.should_prune(trial):
                trial.state = "pruned"
                self._record.save()
            process.answer(pruned=trial.state == "pruned")

    def _end(self, trial: Trial, slot: int, code: int) -> None:
        record, (_, process) = self._record, self._running.pop(slot)
        process.close()
        if code == 0 and record.status(trial).get("finished_at") is not None:
            trial.state = "finished"
        elif code != 0 and not self._signals:
            trial.state, trial.cause = "failed", process.cause_of_failure(record.run_dir(trial))
        elif trial.state != "pruned":
            trial.state = "paused"
        trial.seconds = round(trial.seconds + process.seconds, 1)
        trial.curve = record.read_curve(trial, record.metric)
        self._plan.note_end(trial)
        record.save()
        self._progress.ended(trial, slot)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._progress.warn(message)
