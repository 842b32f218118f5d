"""Follows one rank's log of spans, and sends each through the OpenTelemetry SDK.

It ends when its input has a line or is closed, with 0 if everything was delivered.
"""

import importlib
import logging
import os
import secrets
import select
import signal
import sys
from collections.abc import Iterator, Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from hookloop_telemetry._files import RankFiles, Record, parse
from hookloop_telemetry._otlp import SHUTDOWN_SECONDS, transport

_POLL_SECONDS = 0.5
_BURST = 512


class _SpanIds(IdGenerator):
    """Gives the SDK our own span ids: a child ends first, and must already name its parent."""

    def __init__(self) -> None:
        self.trace_id = secrets.randbits(128)
        self.base = secrets.randbits(31) << 32
        self.next = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.base + self.next


class _CountingExporter(SpanExporter):
    """Wraps the SDK's OTLP exporter, and owns the count of spans that were delivered."""

    def __init__(self) -> None:
        module = f"opentelemetry.exporter.otlp.proto.{transport()}.trace_exporter"
        self._inner: SpanExporter = importlib.import_module(module).OTLPSpanExporter()
        self.delivered = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._inner.export(spans)
        self.delivered += len(spans) * (result is SpanExportResult.SUCCESS)
        return result


def _follow(files: RankFiles) -> Iterator[Record]:
    offset, is_over = 0, False
    while not is_over:
        is_over = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
        if is_over:  # after SIGKILL there is nobody to end this process
            signal.setitimer(signal.ITIMER_REAL, 4 * SHUTDOWN_SECONDS)
        with files.log.open("rb") as log:
            log.seek(offset)
            for line in log:
                if line.endswith(b"\n"):
                    offset += len(line)
                    yield from filter(None, [parse(line, files.log)])
    yield from files.open_spans("killed")


def send(files: RankFiles) -> bool:
    facts: dict[str, str | int] = {
        "service.name": "hookloop",
        "host.name": os.uname().nodename,
        "hookloop.run": str(files.folder.parent.parent),
        "hookloop.launch": int(files.folder.name.removeprefix("launch-")),
        "hookloop.rank": files.rank,
    }
    resource = Resource.create(facts).merge(OTELResourceDetector().detect())  # the user's win
    ids, exporter, sent = _SpanIds(), _CountingExporter(), 0
    provider = TracerProvider(resource=resource, id_generator=ids, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("hookloop")
    verdict = provider.sampler.should_sample(None, ids.trace_id, "application")
    if verdict.decision is not Decision.RECORD_AND_SAMPLE:
        return True

    for record in _follow(files):
        context, ids.next = None, record["id"]
        if record["parent"] is not None:
            flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            parent = trace.SpanContext(ids.trace_id, ids.base + record["parent"], False, flags)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        outcome = record["outcome"]
        named = {f"hookloop.{name}": value for name, value in record["attributes"].items()}
        span = tracer.start_span(record["name"], context, start_time=record["start_ns"])
        span.set_attributes(named | {"hookloop.outcome": outcome})
        if outcome in ("ok", "paused"):
            span.set_status(trace.StatusCode.OK)
        else:
            span.set_status(trace.StatusCode.ERROR, record.get("error", outcome))
        span.end(record["end_ns"])
        sent += 1
        if sent % _BURST == 0:  # the SDK drops what its queue cannot hold, while the log can wait
            provider.force_flush()
    provider.shutdown()
    return exporter.delivered == sent


if __name__ == "__main__":
    rank_files = RankFiles(Path(sys.argv[1]), int(sys.argv[2]))
    # A receiver that is down for a month must not fill the disk with the SDK's complaints.
    error_log = rank_files.log.with_suffix(".otlp.log")
    logging.basicConfig(handlers=[RotatingFileHandler(error_log, maxBytes=1 << 18, backupCount=1)])
    sys.exit(0 if send(rank_files) else 1)
