"""Nested spans. Each is counted in its name's statistics; a thinning sample is stored."""

import itertools
import time
from collections import Counter, defaultdict

import attrs

from hookloop_telemetry._durations import DurationStats
from hookloop_telemetry._files import Record

_LONGEST_ERROR = 500


@attrs.define(eq=False)
class Span:
    """A named interval that has begun. `stored` says whether it goes into the log when it ends."""

    name: str
    id: int
    parent: int | None
    start: int
    """On `time.perf_counter_ns`, like every time before it is written."""
    attributes: Record
    stored: bool


def describe(error: BaseException | None, *, paused: bool = False) -> tuple[str, str | None]:
    """The outcome of a span, and the text of the `error` that has ended it, if any has."""
    if error is None:
        return "paused" if paused else "ok", None
    text = f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_ERROR]
    outcome = "error" if isinstance(error, Exception) else "interrupted"
    return outcome, text.encode(errors="backslashreplace").decode()


class SpanRecorder:
    """Owns the stack of open spans, the statistics by name, and the spans still to be written."""

    def __init__(self, keep: int) -> None:
        self.to_unix = time.time_ns() - time.perf_counter_ns()
        """The offset to Unix time. It is read once, so setting the system clock shifts no span."""
        self.stack: list[Span] = []
        self.durations: defaultdict[str, DurationStats] = defaultdict(DurationStats)
        self.unwritten: list[Record] = []
        self._keep = keep
        self._ids = itertools.count(1)
        self._seen: Counter[str] = Counter()
        self._due: Counter[str] = Counter()

    def should_store(self, name: str) -> bool:
        """Whether to store the next span of this name.

        The first `keep` are stored, and later ones at ever longer gaps: of n spans, about keep * (1
        + ln(n / keep)).
        """
        self._seen[name] = seen = self._seen[name] + 1
        if seen < self._due[name]:
            return False
        self._due[name] = seen + 1 + seen // self._keep
        return True

    def make(
        self, name: str, parent: Span | None, start: int, attributes: Record, *, stored: bool
    ) -> Span:
        parent_id = parent.id if parent else None
        return Span(name, next(self._ids), parent_id, start, attributes, stored)

    def innermost(self, *, stored: bool) -> Span | None:
        """With `stored`, the innermost open span that a stored child can name as its parent."""
        return next((span for span in reversed(self.stack) if span.stored or not stored), None)

    def open(self, name: str, start: int, attributes: Record, always_store: bool = False) -> Span:
        parent = self.innermost(stored=always_store)
        stored = parent is None or always_store or (parent.stored and self.should_store(name))
        self.stack.append(self.make(name, parent, start, attributes, stored=stored))
        return self.stack[-1]

    def finish(self, span: Span, end: int, outcome: str = "ok", error: str | None = None) -> None:
        if outcome == "ok":
            self.durations[span.name].add(end - span.start)
        if span.stored or outcome != "ok":
            self.store(span, end, outcome, error)

    def store(self, span: Span, end: int, outcome: str = "ok", error: str | None = None) -> None:
        record = self.record(span) | {"end_ns": end + self.to_unix, "outcome": outcome}
        self.unwritten.append(record | {"error": error} if error else record)

    def record(self, span: Span) -> Record:
        head = {"name": span.name, "id": span.id, "parent": span.parent}
        return head | {"attributes": span.attributes, "start_ns": span.start + self.to_unix}
