"""Tracks one launch on one rank. Each nanosecond is charged to exactly one part of the goodput."""

import math
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hookloop_telemetry._costs import HookCosts
from hookloop_telemetry._files import Record
from hookloop_telemetry._goodput import IN_A_LAUNCH
from hookloop_telemetry._job import Job, Phases
from hookloop_telemetry._otlp import OtlpSender, is_wanted
from hookloop_telemetry._spans import Span, SpanRecorder, describe
from hookloop_telemetry._steps import StepTimer
from hookloop_telemetry._writer import LaunchWriter
from hookloop_telemetry._writes import BackgroundWrite, WriteQueue

_MAX_PENDING_STEPS = 1024
_POSITION = ("step", "samples", "tokens", "counted_at")
_PLACED_BY_THEIR_END = ("application", "checkpoint_load", "training")


class LaunchTracker:
    """Owns one rank's spans and its split of a launch's time into parts, and writes them out.

    A training loop tells it what is happening, from one thread. The options are those of the
    plugin. Times are on `time.perf_counter_ns`, and `start` is that of the span `application`.
    """

    def __init__(
        self,
        job: Job,
        *,
        sample_every: int,
        keep: int,
        synchronize: bool,
        flush_seconds: float,
        start: int | None = None,
    ) -> None:
        self._job = job
        self._spans = SpanRecorder(keep)
        self._steps = StepTimer(job, self._spans, synchronize=synchronize)
        self.phases: Phases = self._steps
        self._costs = HookCosts(job)
        self._writes = WriteQueue(self._spans)
        self._parts = dict.fromkeys(IN_A_LAUNCH, 0)
        self._part = "startup"
        """The part that the time since `_mark` is charged to, unless a save turns out to own it."""
        self._parts_before: dict[Span, str] = {}
        """For each open evaluation, the part to go back to."""
        self._mark = time.perf_counter_ns() if start is None else start
        self._counts: Record = {}
        self._root = self.open("application", start=self._mark)
        self._training: Span | None = None
        self._first_step: int | None = None
        self._sample_every, self._next_sample, self._is_sample = sample_every, 0, False
        self._last_sample = 0, self._mark
        self._ending: tuple[str, str | None] | None = None
        self._writer: LaunchWriter | None = None
        self._sender: OtlpSender | None = None
        self._flush_every, self._flush_at = flush_seconds * 1e9, 0.0

    def open_folder(self, *, otlp: bool | None) -> None:
        """Every rank calls this, once it can broadcast. Until then the spans wait in memory."""
        self._writer = LaunchWriter(self._job)
        self.flush()
        if is_wanted(otlp, explain=self._job.rank == 0):
            self._sender = OtlpSender(self._writer.files)

    def count(self, samples: float | None, tokens: float | None = None) -> None:
        """Gives the run's totals as of this step, which later spans carry unless they are NaN."""
        totals = ("samples", samples), ("tokens", tokens)
        counts = {name: int(n) for name, n in totals if n is not None and math.isfinite(n)}
        self._counts = counts | {"counted_at": self._job.step} if counts else {}

    def _position(self) -> Record:
        return {"step": self._job.step} | self._counts

    def mark(self) -> None:
        """Says that the loop has worked until now. A save, or a wait for one, begins here."""
        self._charge(self._part, time.perf_counter_ns())

    def _charge(self, part: str, until: int) -> None:
        self._parts[part] += until - self._mark
        self._mark = until

    def _switch_to(self, part: str) -> None:
        self.mark()
        self._part = part
        self._costs.leave_steps()

    # Spans

    def open(
        self, name: str, attributes: Mapping[str, object] = {}, *, start: int | None = None
    ) -> Span:
        """Opens a span inside those that are open. The attributes must be JSON's scalars."""
        start = time.perf_counter_ns() if start is None else start
        return self._spans.open(name, start, {**self._position(), **attributes})

    def open_evaluation(self, name: str, attributes: Mapping[str, object] = {}) -> Span:
        """Opens a span whose time goes into the goodput's part for validation and test."""
        before = self._part
        self._switch_to("validation")
        span = self.open(name, attributes, start=self._mark)
        self._parts_before[span] = before
        return span

    def close(
        self,
        span: Span,
        error: BaseException | None = None,
        *,
        paused: bool = False,
        end: int | None = None,
    ) -> None:
        """Closes `span` and whatever is open inside it. Closing it again does nothing."""
        end = time.perf_counter_ns() if end is None else end
        self._close(span, end, *describe(error, paused=paused))
        if end >= self._flush_at:
            self.flush()

    def _close(self, span: Span, end: int, outcome: str, error: str | None) -> None:
        while span in self._spans.stack:
            inner = self._spans.stack.pop()
            if inner.name in _PLACED_BY_THEIR_END:
                own = {key: each for key, each in inner.attributes.items() if key not in _POSITION}
                inner.attributes = self._position() | own
            self._spans.finish(inner, end, outcome, error)
            if inner in self._parts_before:
                self._switch_to(self._parts_before.pop(inner))

    @contextmanager
    def closing(self, span: Span) -> Iterator[Span]:
        """Closes `span` when the block ends, however it does."""
        try:
            yield span
        except BaseException as error:
            self.close(span, error)
            raise
        self.close(span)

    # Training

    def begin_training(self) -> None:
        """Call it once, after any checkpoint is restored."""
        self._first_step = self._job.step
        self._training = self.open("training")
        self.flush()

    def begin_step(self) -> None:
        if self._steps.count >= self._next_sample:
            self._begin_sample()
        elif self._costs.timing is not None:
            self._costs.begin_other_step()
        self._steps.begin()

    def _begin_sample(self) -> None:
        self.mark()
        self._part, self._is_sample, count = "steps", True, self._steps.count
        # At first every step is sampled, so that a short run has samples and a slow start has
        # little weight.
        weight = min(self._sample_every, 1 + count // 10)
        (earlier, since), self._last_sample = self._last_sample, (count, self._mark)
        self._next_sample = count + weight
        self._costs.begin_sample(weight, pace=(self._mark - since) / max(1, count - earlier))
        self._steps.begin_sample()

    def end_step(self) -> None:
        """Call it once the job's `step` counts this step."""
        edges = self._steps.end()
        end = edges[-1]
        self._parts["steps"] += end - self._mark
        self._mark = end
        if self._is_sample:
            self._is_sample = False
            self._steps.end_sample(edges, self._position())
        if end >= self._flush_at:
            self.flush()
        elif self._steps.count % _MAX_PENDING_STEPS == 0:
            self._move_to_data_wait(self._steps.aggregate())

    def leave_steps(self) -> None:
        """Says that rare work begins, as at an epoch's end, so that its hooks are timed in full.

        A step under way is forgotten, but for its time: the data has ended before it could.
        """
        if self._steps.edges:
            waited = self._steps.drop()
            self.mark()
            self._move_to_data_wait(waited)
        self._costs.leave_steps()

    def _move_to_data_wait(self, waited: int) -> None:
        self._parts["steps"] -= waited
        self._parts["data_wait"] += waited

    def end_training(self) -> None:
        self._switch_to("startup")
        if self._training is not None:
            self._close(self._training, self._mark, "ok", None)

    # Checkpoints

    @contextmanager
    def saving(self, *, always_store: bool = False) -> Iterator[Span]:
        """Times the loop's stall for a save, from the last `mark` or the last step's end."""
        before, self._part = self._part, "checkpoint"
        self._costs.leave_steps()
        stall = self._spans.open("checkpoint_save", self._mark, self._position(), always_store)
        # The files are written first, so that they never lag behind a checkpoint.
        self._flush(time.perf_counter_ns(), saving=True)
        try:
            with self.closing(stall):
                yield stall
        finally:
            self._switch_to(before)

    def begin_write(self, stall: Span) -> BackgroundWrite:
        """Says that the save `stall` goes on in the background."""
        now, attributes = time.perf_counter_ns(), dict(stall.attributes)
        span = self._spans.make(
            "checkpoint_write", self._root, now, attributes, stored=stall.stored
        )
        self._writes.writes.append(write := BackgroundWrite(span))
        return write

    def end_writes(self) -> None:
        """Says that the loop has waited for all writes. One that has not ended is interrupted."""
        self._costs.leave_steps()
        # If a write ended after the last mark, the loop has been waiting for it.
        if (end := self._writes.collect(unfinished_too=True)) > self._mark:
            self._close(self.open("checkpoint_wait", start=self._mark), end, "ok", None)
            self._charge("checkpoint", end)

    # The end

    def fail(self, error: BaseException) -> None:
        """Closes every span but the root, because the launch may still save a checkpoint."""
        self._unwind(*describe(error))
        self.flush()

    def _unwind(self, outcome: str, error: str | None) -> None:
        self._ending = outcome, error
        if self._steps.edges:
            self._charge("steps", max(self._mark, self._steps.edges[1]))
            self._charge("redone", time.perf_counter_ns())
            place = self._position() | {"step": self._job.step + 1}
            self._steps.abandon(self._mark, place, outcome, error)
        self._switch_to("startup")
        self._parts_before.clear()
        for span in self._spans.stack[1:2]:
            self._close(span, self._mark, outcome, error)

    def end(self, error: BaseException | None = None, *, paused: bool = False) -> None:
        """Closes every span and the files. After `fail`, the outcome is that failure's."""
        ending = self._ending or describe(error, paused=paused)
        if self._ending is None:
            self._unwind(*ending)
        self.end_writes()
        self.mark()
        self._costs.stop()
        self._steps.stop_sampling()
        self._steps.store()  # a receiver may take the root for the end of its trace
        self._close(self._root, self._mark, *ending)
        try:
            self._flush(self._mark)
            if self._writer is not None:
                self._writer.close()
                self._writer.write_trace()
        finally:
            if self._sender is not None:
                self._sender.close()

    def flush(self) -> None:
        """Brings the files up to date, so that the open spans are known even after SIGKILL."""
        self._flush(time.perf_counter_ns())

    def _flush(self, now: int, *, saving: bool = False) -> None:
        self._flush_at = now + self._flush_every
        if self._writer is None:
            return
        self._move_to_data_wait(self._steps.aggregate())
        self._steps.store()
        self._writes.collect()
        spans, self._spans.unwritten = self._spans.unwritten, []
        self._writer.write(spans, self._summary(now), self._parts if saving else None)

    def _summary(self, now: int) -> Record:
        job, spans, steps = self._job, self._spans, self._steps
        found = {name: durations.statistics() for name, durations in spans.durations.items()}
        costs, own_work = self._costs.totals(steps.count), None
        if job.world_size > 1 and steps.count:
            between = sum(cost["ns"] for cost in costs if cost["hook"] in job.hooks_between_steps)
            own_work = steps.own_work(found) + between / steps.count
        still_open = [*spans.stack, *(write.span for write in self._writes.writes)]
        return {
            "rank": job.rank,
            "world_size": job.world_size,
            "host": platform.node(),
            "start_ns": self._root.start + spans.to_unix,
            "end_ns": now + spans.to_unix,
            "outcome": self._ending[0] if self._ending and not spans.stack else None,
            "first_step": self._first_step,
            "last_step": job.step,
            "parts_ns": self._parts | {self._part: self._parts[self._part] + now - self._mark},
            "durations": {name: figures for name, figures in found.items() if figures},
            "own_work_ns": own_work,
            "costs": costs,
            "open": [spans.record(span) for span in still_open],
        }
