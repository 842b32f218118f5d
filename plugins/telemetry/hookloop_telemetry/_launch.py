"""Tracks one launch on one rank. Each nanosecond is charged to exactly one part of the goodput."""

import math
import platform
import sys
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from typing import Any

from hookloop import Run
from hookloop_telemetry._costs import HookCosts
from hookloop_telemetry._files import (
    Record,
)
from hookloop_telemetry._goodput import IN_A_LAUNCH
from hookloop_telemetry._otlp import OtlpSender
from hookloop_telemetry._spans import Span, SpanRecorder, describe
from hookloop_telemetry._startup import age_of_command
from hookloop_telemetry._steps import StepTimer
from hookloop_telemetry._writer import LaunchWriter

Wrapper = Generator[None, Any, Any]

_MAX_PENDING_STEPS = 1024
_BETWEEN_STEPS = ("on_step_start", "on_step_end", "on_metrics")


class LaunchTracker:
    """Owns one rank's split of a launch's time into parts, and says when to write it out."""

    def __init__(
        self,
        run: Run,
        spans: SpanRecorder,
        steps: StepTimer,
        sample_every: int,
        flush_seconds: float,
    ) -> None:
        self.spans, self.steps, self.costs = spans, steps, HookCosts(run)
        self.parts = dict.fromkeys(IN_A_LAUNCH, 0)
        self.scored = False
        """Whether the evaluation under way has reached its end. A pause cuts it short."""
        self._run = run
        self._part = "startup"
        """The part that the time since `_mark` is charged to, unless a save turns out to own it."""
        self._mark = time.perf_counter_ns() - age_of_command()
        self._counts: tuple[float | None, float | None, int] = None, None, 0
        self._root = self.open("application", self._mark)
        self._training: Span | None = None
        self._first_step: int | None = None
        self._sample_every, self._next_sample, self._is_sample = sample_every, 0, False
        self._last_sample = 0, self._mark
        self._background_write: tuple[Span, Future[Any], list[int]] | None = None
        """The background write's span and future, and a list to which its thread adds the end."""
        self._ending: tuple[str, str | None] | None = None
        self._callers_exception = sys.exception()
        self._writer: LaunchWriter | None = None
        self._sender: OtlpSender | None = None
        self._flush_every, self._flush_at = flush_seconds * 1e9, 0.0

    def open_folder(self, *, otlp: bool) -> None:
        self._writer = LaunchWriter(self._run)
        self.flush()
        if otlp:
            self._sender = OtlpSender(self._writer.files)

    def charge(self, part: str | None = None, until: int | None = None) -> None:
        until = time.perf_counter_ns() if until is None else until
        self.parts[part or self._part] += until - self._mark
        self._mark = until

    def _switch_to(self, part: str) -> None:
        self.charge()
        self._part = part
        self.costs.leave_steps()

    def count(self, totals: Mapping[str, float], samples: str, tokens: str) -> None:
        if samples in totals or tokens in totals:
            self._counts = totals.get(samples), totals.get(tokens), self._run.step

    def _refresh_counts(self) -> None:
        """Reads the run's counters. That can wait for the device, so steps use the last logged."""
        if self._run.world_size == 1 or self._training is None:
            self.count(self._run.counters, "samples", "tokens")

    def open(self, name: str, start: int | None = None, **attributes: object) -> Span:
        start = time.perf_counter_ns() if start is None else start
        return self.spans.open(name, start, self._position() | attributes)

    def _position(self) -> Record:
        samples, tokens, at = self._counts
        known = {name: n for name, n in (("samples", samples), ("tokens", tokens)) if n is not None}
        counts = {name: int(n) for name, n in known.items() if math.isfinite(n)}
        return {"step": self._run.step, **counts} | ({"counted_at": at} if counts else {})

    def around(self, span: Span) -> Wrapper:
        """Closes `span` when the wrapped hook ends, however it does."""
        try:
            result = yield
        except BaseException as error:
            self.spans.close(span, time.perf_counter_ns(), *describe(error))
            raise
        self.spans.close(span, time.perf_counter_ns())
        return result

    def set_up(self, name: str, **attributes: object) -> Wrapper:
        span = self.open(name, None, **attributes)
        self.flush()  # loading is where a job is most often killed for want of memory
        return (yield from self.around(span))

    # Training

    def begin_training(self) -> None:
        self._refresh_counts()
        for loading in self.spans.stack[1:]:  # core restores the state after the hook returns
            loading.attributes = self._position()
            self.spans.close(loading, time.perf_counter_ns())
        self._first_step = self._run.step
        self._training = self.open("training")
        self.flush()

    def begin_step(self) -> None:
        if self.steps.count >= self._next_sample:
            self._begin_sample()
        elif self.costs.timing is not None:
            self.costs.begin_other_step()
        self.steps.begin()

    def _begin_sample(self) -> None:
        self.charge()
        self._part, self._is_sample, count = "steps", True, self.steps.count
        # At first every step is sampled, so that a short run has samples and a slow start has
        # little weight.
        weight = min(self._sample_every, 1 + count // 10)
        (earlier, since), self._last_sample = self._last_sample, (count, self._mark)
        self._next_sample = count + weight
        self.costs.begin_sample(weight, pace=(self._mark - since) / max(1, count - earlier))
        self.steps.begin_sample()

    def end_step(self) -> None:
        edges = self.steps.end()
        end = edges[-1]
        self.parts["steps"] += end - self._mark
        self._mark = end
        if self._is_sample:
            self._is_sample = False
            self.steps.end_sample(edges, self._position())
        if end >= self._flush_at:
            self.flush()
        elif self.steps.count % _MAX_PENDING_STEPS == 0:
            self._aggregate()

    def _aggregate(self) -> None:
        """Adds the pending steps to the statistics, and moves their data wait to its own part."""
        waited = self.steps.aggregate()
        self.parts["steps"] -= waited
        self.parts["data_wait"] += waited

    def end_training(self) -> None:
        self._switch_to("startup")
        self._close_training("ok", None)

    def _close_training(self, outcome: str, error: str | None) -> None:
        if self._training is not None:
            self._training.attributes = self._position()
            self.spans.close(self._training, self._mark, outcome, error)

    # Evaluation

    def evaluate(self, split: str) -> Wrapper:
        before, name = self._part, "test" if split.startswith("test") else "validation"
        self._switch_to("validation")
        self._refresh_counts()
        span, self.scored = self.open(name, self._mark, split=split), False
        try:
            result = yield
        except BaseException as error:
            self.spans.close(span, time.perf_counter_ns(), *describe(error))
            raise
        else:
            self.spans.close(span, time.perf_counter_ns(), "ok" if self.scored else "paused")
        finally:
            self._switch_to(before)
        return result

    def end_eval_batch(self) -> None:
        now = time.perf_counter_ns()
        self.spans.close(self.spans.stack[-1], now)
        if now >= self._flush_at:
            self.flush()

    # Checkpoints

    def save(self) -> Wrapper:
        """Times a save from the last mark, because core gathers the state before the hook fires."""
        before, self._part = self._part, "checkpoint"
        self.costs.leave_steps()
        self._refresh_counts()
        stall = self.open("checkpoint_save", self._mark)
        # The files are written first, so that they never lag behind a checkpoint.
        self.flush(saving=True)
        try:
            result = yield from self.around(stall)
        finally:
            self._switch_to(before)
        if isinstance(result, Future):
            name, ended = "checkpoint_write", []
            span = self.spans.make(
                name, self._root, self._mark, self._position(), stored=stall.stored
            )
            result.add_done_callback(lambda _: ended.append(time.perf_counter_ns()))
            self._background_write = span, result, ended
        return result

    def end_write(self) -> None:
        self.costs.leave_steps()
        if self._background_write is None:
            return
        (span, future, ended), self._background_write = self._background_write, None
        end = ended[0] if ended else time.perf_counter_ns()
        if not future.done() or future.cancelled():
            self.spans.finish(span, end, "interrupted")
        else:
            error = future.exception()
            self.spans.finish(span, end, *(describe(error) if error else ("ok", None)))
        # If the write ended after the last mark, the loop has been waiting for it.
        if end > self._mark:
            self.spans.close(self.open("checkpoint_wait", self._mark), end)
            self.charge("checkpoint", end)

    # The end

    def fail(self, error: BaseException) -> None:
        """Closes every span but the root, because the launch may still save a checkpoint."""
        self._ending = describe(error)
        self._unwind(*self._ending)
        self.flush()

    def _unwind(self, outcome: str, error: str | None) -> None:
        if self.steps.edges:
            self.charge("steps", until=max(self._mark, self.steps.edges[1]))
            self.charge("redone")
            place = self._position() | {"step": self._run.step + 1}
            self.steps.abandon(self._mark, place, outcome, error)
        self._switch_to("startup")
        self._close_training(outcome, error)
        for span in self.spans.stack[1:]:
            self.spans.close(span, self._mark, outcome, error)

    def end(self) -> None:
        if self._ending is None:
            in_flight = sys.exception()  # a second Ctrl-C, say, for which on_error does not fire
            if in_flight is not None and in_flight is not self._callers_exception:
                self._ending = describe(in_flight)
            else:
                paused = self._run.ending in ("paused", "signalled")
                self._ending = "paused" if paused else "ok", None
            self._unwind(*self._ending)
        self.end_write()
        self.charge()
        self.costs.stop()
        self.steps.store()  # a receiver may take the root for the end of its trace
        self._root.attributes = self._position()
        self.spans.close(self._root, self._mark, *self._ending)
        try:
            self.flush(self._mark)
            if self._writer is not None:
                self._writer.close()
                self._writer.write_trace()
        finally:
            if self._sender is not None:
                self._sender.close()

    def flush(self, now: int | None = None, *, saving: bool = False) -> None:
        now = time.perf_counter_ns() if now is None else now
        self._flush_at = now + self._flush_every
        if self._writer is None:
            return
        self._aggregate()
        self.steps.store()
        spans, self.spans.unwritten = self.spans.unwritten, []
        self._writer.write(spans, self._summary(now), self.parts if saving else None)

    def _summary(self, now: int) -> Record:
        run, spans = self._run, self.spans
        found = {name: durations.statistics() for name, durations in spans.durations.items()}
        costs, own_work = self.costs.totals(self.steps.count), None
        if run.world_size > 1 and self.steps.count:
            between = sum(cost["ns"] for cost in costs if cost["hook"] in _BETWEEN_STEPS)
            own_work = self.steps.own_work(found) + between / self.steps.count
        still_open = [*spans.stack, *(self._background_write[:1] if self._background_write else ())]
        return {
            "rank": run.rank,
            "world_size": run.world_size,
            "host": platform.node(),
            "start_ns": self._root.start + spans.to_unix,
            "end_ns": now + spans.to_unix,
            "outcome": self._ending[0] if self._ending and not spans.stack else None,
            "first_step": self._first_step,
            "last_step": run.step,
            "parts_ns": self.parts | {self._part: self.parts[self._part] + now - self._mark},
            "durations": {name: figures for name, figures in found.items() if figures},
            "own_work_ns": own_work,
            "costs": costs,
            "open": [spans.record(span) for span in still_open],
        }
