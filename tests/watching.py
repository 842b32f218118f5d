"""For tests of telemetry: a clock, a reader of the files, the report, and an OTLP receiver."""

import json
import os
import queue
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import support
from hookloop._cli.main import main
from hookloop_telemetry import _otlp
from processes import PATIENCE

EPOCH = 1_700_000_000 * 10**9


def forget_the_developers_receiver(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


class Clock:
    """It moves only when told to."""

    def __init__(self, monkeypatch):
        self.ns = 0
        monkeypatch.setattr(time, "perf_counter_ns", lambda: self.ns)
        monkeypatch.setattr(time, "perf_counter", lambda: self.ns / 1e9)
        monkeypatch.setattr(time, "time_ns", lambda: EPOCH + self.ns)

    def spend(self, seconds):
        self.ns += round(seconds * 1e9)

    def taking(self, **seconds):
        """A plugin that makes each hook that long: a number, or a function of the run."""

        def slow(length):
            def wrapper(run):
                self.spend(length(run) if callable(length) else length)
                return (yield)

            return wrapper

        return support.plugin(**{hook: slow(length) for hook, length in seconds.items()})

    def interval(self, span):
        return (span["start_ns"] - EPOCH) / 1e9, (span["end_ns"] - EPOCH) / 1e9


class Written:
    """The plugin's files, read as a user would."""

    def folder(self, launch=1):
        return Path(f"runs/run/telemetry/launch-{launch}")

    def spans(self, name=None, *, launch=1, rank=0):
        lines = (self.folder(launch) / f"rank-{rank}.jsonl").read_text().splitlines()
        return [span for span in map(json.loads, lines) if name in (None, span["name"])]

    def summary(self, *, launch=1, rank=0):
        return json.loads((self.folder(launch) / f"rank-{rank}.json").read_text())

    def outcomes(self, **which):
        """Of each span that did not end well, once it is sure that all are closed and nested."""
        spans = {span["id"]: span for span in self.spans(**which)}
        assert [span["name"] for span in spans.values() if not span["parent"]] == ["application"]
        for span in spans.values():
            parent = spans[span["parent"] or span["id"]]
            assert parent["start_ns"] <= span["start_ns"] <= span["end_ns"] <= parent["end_ns"]
        return {span["name"]: span["outcome"] for span in spans.values() if span["outcome"] != "ok"}


def report(capsys, *arguments, code=0):
    """Runs `hookloop report`, and returns the lines that it printed, with single spaces."""
    capsys.readouterr()
    assert main(["report", *(arguments or ["runs/run"])]) == code
    return [" ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines()]


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.seen = self.path, self.headers, plain(group.resource.attributes)
            for span in group.scope_spans[0].spans:
                self.server.spans.put(span)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = queue.Queue()
        server.receive = lambda count: [server.spans.get(timeout=PATIENCE) for _ in range(count)]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(_otlp, "SHUTDOWN_SECONDS", PATIENCE)  # the machine may be busy
        try:
            yield server
        finally:
            server.shutdown()
