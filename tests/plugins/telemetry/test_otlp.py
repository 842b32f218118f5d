import os
import signal
import socket
import subprocess
import sys

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from hookloop import ConfigError
from hookloop_telemetry import Telemetry, _otlp
from processes import in_a_process
from support import Regression, plugin, train, weights
from watching import plain, receiving


@pytest.fixture
def receiver(monkeypatch):
    with receiving(monkeypatch) as server:
        yield server


def test_every_stored_span_arrives_as_the_variables_ask(receiver, written, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "digits")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=speech")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-experiment=7")

    def fail(run):
        if run.step == 19:
            raise ValueError("no good")

    # More spans at once than the SDK's queue holds.
    options = {"steps": 20, "batch_size": 60, "micro_batch_size": 1}
    with pytest.raises(ValueError, match="no good"):
        train(Regression(samples=60), Telemetry(), plugin(on_gradients=fail), **options)
    stored = written.spans()
    assert receiver.spans.qsize() == len(stored) > 2048
    sent = receiver.receive(len(stored))
    ids = {None: b""} | {ours["id"]: span.span_id for ours, span in zip(stored, sent, strict=True)}
    for ours, span in zip(stored, sent, strict=True):
        assert (span.name, span.parent_span_id) == (ours["name"], ids[ours["parent"]])
        assert span.start_time_unix_nano == ours["start_ns"]
        assert span.end_time_unix_nano == ours["end_ns"]
        assert plain(span.attributes)["hookloop.step"] == ours["attributes"]["step"]
    assert len({span.trace_id for span in sent}) == 1
    assert sent[0].status == Status(code=Status.STATUS_CODE_OK)
    assert sent[-1].status == Status(code=Status.STATUS_CODE_ERROR, message="ValueError: no good")
    path, headers, resource = receiver.seen
    assert (path, headers["x-experiment"]) == ("/v1/traces", "7")
    assert (resource["service.name"], resource["team"]) == ("digits", "speech")
    assert "OTLP" not in caplog.text


def test_after_sigkill_the_open_spans_arrive_as_killed(receiver, written):
    killer = plugin(on_step_end=lambda: os.kill(os.getpid(), signal.SIGKILL))
    job = in_a_process(lambda: train(None, Telemetry(flush_seconds=0), killer, steps=2))
    assert job.code == -signal.SIGKILL
    last = receiver.receive(len(written.spans()) + 2)[-2:]
    outcomes = [(span.name, plain(span.attributes)["hookloop.outcome"]) for span in last]
    assert outcomes == [("training", "killed"), ("application", "killed")]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_receiver_that_is_down_costs_one_bounded_wait(monkeypatch, caplog, written, hangs):
    waits, communicate = [], subprocess.Popen.communicate

    def spy(process, *arguments, timeout):
        waits.append((process, timeout))
        return communicate(process, *arguments, timeout=timeout)

    expected = weights(train(Regression(dropout=0.5), steps=5))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if hangs:
            ours.listen()
        endpoint = f"http://127.0.0.1:{ours.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        monkeypatch.setattr(subprocess.Popen, "communicate", spy)
        run = train(Regression(dropout=0.5), Telemetry(flush_seconds=0), steps=5)
    [(sender, timeout)] = [wait for wait in waits if wait[0].args[0] == sys.executable]
    assert timeout < 2
    assert sender.returncode == -signal.SIGKILL
    assert weights(run).equal(expected)
    assert written.outcomes() == {}
    assert "not all spans reached the OTLP receiver" in caplog.text


@pytest.mark.parametrize(
    ("option", "variables"),
    [
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "", "OTEL_SERVICE_NAME": "digits"}),
        (False, {}),
        (True, {"OTEL_SDK_DISABLED": "TRUE"}),
        (None, {"OTEL_TRACES_EXPORTER": "none"}),
    ],
)
def test_no_sender_starts_unless_configured(receiver, monkeypatch, option, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delattr(_otlp.OtlpSender, "__init__")  # so that making one is a TypeError
    assert train(None, Telemetry(otlp=option), steps=1).finished


def test_an_obstacle_is_an_error_if_the_config_asks_and_else_a_warning(
    receiver, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="the OTLP protocol is 'http/json'"):
        train(steps=1, sections={"plugins": {"telemetry": {"otlp": True}}})
    assert train(None, Telemetry(), steps=1).finished
    assert "ask for spans, but none is sent" in caplog.text
