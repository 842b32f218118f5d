"""A server that is slow or down, a sender that dies, and the command that sends afterwards."""

import json
import os
import signal
from pathlib import Path

import pytest

from hookloop.kit import read_warnings
from processes import free_port, in_a_process
from support import plugin
from tracked import before_step, curves, launch, send, showing_media, wait_until


def warnings():
    return [warning["message"] for warning in read_warnings("run")]


def sender_of(run):
    return run.plugins["mlflow"]._launch.sender._process


def test_an_outage_leaves_no_gap_and_all_checkpoints_go_up_as_they_are_saved(server):
    def is_uploaded():
        return "hookloop.checkpoint.step-00000004" in server.own_runs()[0]["tags"]

    def recover(_run):
        wait_until(server.has_met_fault)
        server.set_fault("")
        wait_until(lambda: server.own_runs() and is_uploaded())

    server.set_fault("refuse")
    options = {"live": True, "checkpoints": "all", "overrides": ["plugins.checkpoint.keep=1"]}
    launch("mlflow", before_step(6, recover), **options)
    (run,) = server.own_runs()
    assert (server.curves(run), run["status"]) == (curves("run"), "FINISHED")
    assert {"step-00000004", "step-00000012"} <= {
        n.split("/")[1] for n in server.files(run, "checkpoints")
    }
    (warning,) = warnings()
    assert warning.startswith("mlflow: cannot send: ")


def test_a_server_that_hangs_is_left_at_the_timeout_and_the_same_command_sends_the_rest(server):
    senders = []

    def wait(run):
        senders.append(sender_of(run))
        wait_until(server.has_met_fault)

    server.set_fault("hang")
    assert launch("mlflow", before_step(6, wait), live=True, timeout=0.1).finished
    assert senders[0].returncode == -signal.SIGKILL
    assert warnings() == [
        "mlflow: not all of the run was sent within its timeout of 0.1 s. "
        f"Send the rest with: hookloop send-mlflow {Path('run').absolute()}"
    ]

    server.set_fault("")
    assert launch("mlflow", live=True).ending == "already_finished"
    (run,) = server.own_runs()
    assert (server.curves(run), run["status"]) == (curves("run"), "FINISHED")
    server.set_fault("refuse")
    launch("mlflow", live=True)
    assert not server.has_met_fault()


def test_a_server_that_is_gone_is_not_waited_for_and_its_password_is_not_logged(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    assert launch("mlflow", live=True).finished
    cause, advice = warnings()
    assert "Connection refused" in cause
    assert advice.startswith("mlflow: not all of the run was sent. ")
    assert [f for f in Path("run").rglob("*") if f.is_file() and b"secret" in f.read_bytes()] == []


def test_a_sender_that_died_is_replaced_and_a_signal_to_every_process_ends_only_the_job(server):
    def kill_sender(run):
        sender_of(run).kill()
        sender_of(run).wait()

    def signal_all(run):
        wait_until(lambda: server.own_runs()[0]["status"] == "RUNNING")
        os.kill(sender_of(run).pid, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)

    pause = before_step(2, lambda run: run.pause("for now"))
    launch("mlflow", before_step(0, kill_sender), pause, live=True)
    assert server.curves(server.own_runs()[0]) == curves("run")
    outcome = in_a_process(lambda: launch("mlflow", before_step(5, signal_all), live=True))
    (run,) = server.own_runs()
    assert (outcome.code, run["tags"]["hookloop.ending"]) == (128 + signal.SIGTERM, "signalled")
    assert server.curves(run) == curves("run")
    (warning,) = warnings()
    assert "the process that sends the run has died" in warning


def test_lost_answers_double_nothing_and_refused_files_hold_up_no_metric(server):
    launch("mlflow", showing_media())
    for fault in ("lose answers", "lose answers", "refuse files"):
        server.set_fault(fault)
        assert send("mlflow", "run") == 1
    (run,) = server.own_runs()
    assert (server.curves(run), run["status"], server.files(run)) == (curves("run"), "FINISHED", [])
    server.set_fault("")
    assert send("mlflow", "run") == 0
    assert (server.curves(run), len(server.files(run))) == (curves("run"), 11)


def test_the_command_sends_a_job_that_is_still_running(server):
    seen = []

    def look(_run):
        assert send("mlflow", "run") == 0
        (run,) = server.own_runs()
        seen.append((run["status"], server.curves(run) == curves("run")))

    look(launch("mlflow", before_step(3, look), before_step(8, look)))
    assert seen == [("RUNNING", True), ("RUNNING", True), ("FINISHED", True)]


def test_the_command_sends_a_long_log_with_a_damaged_line_to_another_experiment(server, capsys):
    launch("mlflow", overrides=["train.steps=1"])
    lines = [json.dumps({"step": step, "loss": 1 / step}) for step in range(1, 1202)]
    lines[600] = "\0\0"
    Path("run/metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 12')
    name = os.environ["MLFLOW_EXPERIMENT_NAME"] + "-other"
    assert send("mlflow", "run", "--experiment", name, "--name", "mine") == 0
    (run,) = server.runs(name)
    points = [(step, repr(1 / step)) for step in range(1, 1202) if step != 601]
    assert (run["run_name"], server.curves(run)) == ("mine", {"loss": points})


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1, "runs": [{}]}', '{"format": 2}'])
def test_damaged_records_are_named_and_end_no_training(server, content, capsys):
    launch("mlflow", plugin(on_step_end=lambda run: run.pause("for now")))
    Path("run/mlflow/runs.json").write_text(content)
    assert send("mlflow", "run") == send("mlflow", "nowhere") == 2
    assert "runs.json" in capsys.readouterr().err
    assert launch("mlflow").finished
    assert "runs.json" in warnings()[0]
    assert not Path("nowhere").exists()
