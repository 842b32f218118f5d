"""Checkpoints that are written in the background."""

import time

from hookloop_telemetry._spans import Span, SpanRecorder, describe


class BackgroundWrite:
    """Owns the times and the outcome of one write. Any thread may call `begin` and `end`."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.ending: tuple[int, str, str | None] | None = None

    def begin(self) -> None:
        """Moves the start to now, for a write that has waited in a queue."""
        self.span.start = time.perf_counter_ns()

    def end(self, error: BaseException | None = None) -> None:
        """The checkpoint is durable, or has failed with `error`. Only the first call counts."""
        if self.ending is None:
            self.ending = time.perf_counter_ns(), *describe(error)


class WriteQueue:
    """Owns the writes under way, until the loop's thread finishes their spans."""

    def __init__(self, spans: SpanRecorder) -> None:
        self.writes: list[BackgroundWrite] = []
        self._spans = spans

    def collect(self, *, unfinished_too: bool = False) -> int:
        """Finishes the spans of the writes that are over, and returns the latest end, or 0."""
        latest = 0
        for write in list(self.writes):
            ending = write.ending
            if ending is None and unfinished_too:
                ending = time.perf_counter_ns(), "interrupted", None
            if ending is not None:
                self.writes.remove(write)
                self._spans.finish(write.span, *ending)
                latest = max(latest, ending[0])
        return latest
