"""Kills and resumes leave one run, and a branch makes another. This logic serves every tracker."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import hookloop
import hookloop_checkpoint
from hookloop._cli.main import main
from hookloop.kit import read_warnings
from support import plugin
from tracked import before_step, curves, killed_after, launch, send, wait_until

FAULT = """
from hookloop import hookimpl
from support import Regression

class Faulty(Regression):
    @hookimpl
    def compute_loss(self): return 1 / 0
"""


def pause_after(step):
    return plugin(on_step_end=lambda run: run.pause("for now") if run.step == step else None)


def test_kills_leave_one_run_in_which_each_step_shows_once(server):
    def has_step_7():
        runs = server.own_runs()
        return runs and len(server.curves(runs[0]).get("train/loss", ())) == 7

    # The server is ahead of the checkpoint at the first kill, and behind it at the second.
    killed_after(7, "mlflow", before_step(7, lambda _: wait_until(has_step_7)), live=True)
    wait_until(lambda: server.own_runs()[0]["status"] == "KILLED")
    killed_after(10, "mlflow")
    launch("mlflow", live=True)

    (run,) = server.own_runs()
    assert (run["status"], run["tags"]["hookloop.ending"]) == ("FINISHED", "finished")
    assert server.curves(run) == curves("run")
    assert read_warnings("run") == []


def test_a_step_that_comes_out_otherwise_after_a_kill_still_shows_once(server):
    killed_after(2, "mlflow", plugin(on_step_end=lambda run: run.log("perf/speed", 1)))
    send("mlflow", "run")
    assert server.own_runs()[0]["tags"]["hookloop.ending"] == "killed"
    launch("mlflow", plugin(on_step_end=lambda run: run.log("perf/speed", 2)))  # from step 0
    send("mlflow", "run")
    (run,) = server.own_runs()
    expected = [(step, "1.0" if step <= 2 else "2.0") for step in range(1, 13)]
    assert server.curves(run)["perf/speed"] == expected


def test_a_row_that_a_later_launch_completes_is_completed_and_a_longer_run_stays_one(server):
    with pytest.raises(ZeroDivisionError):
        launch("mlflow", plugin(on_train_end=lambda: 1 / 0))
    send("mlflow", "run")
    assert "test/loss" not in server.own_runs()[0]["metrics"]
    launch("mlflow")
    send("mlflow", "run")
    tested = curves("run")["test/loss"]
    launch("mlflow", overrides=["train.steps=14"])
    send("mlflow", "run")

    (run,) = server.own_runs()
    assert server.curves(run) == curves("run") | {"test/loss": tested + curves("run")["test/loss"]}
    assert (run["params"]["train.steps"], run["tags"]["hookloop.now.train.steps"]) == ("12", "14")


def test_a_rollback_starts_a_run_that_names_its_parent_even_if_neither_was_sent(server):
    def text(words):
        return plugin(on_step_end=lambda run: run.hook.on_media(name="t", kind="text", value=words))

    launch("mlflow", pause_after(6), text("old"))
    before = curves("run")
    assert main(["rollback", "run", "4"]) == 0
    killed_after(5, "mlflow", text("new"))
    launch("mlflow", text("new"), overrides=["train.log_every=2"])
    assert send("mlflow", "run") == 0

    parent, child = server.own_runs()
    assert (server.curves(parent), parent["status"]) == (before, "KILLED")
    assert (server.curves(child), child["status"]) == (curves("run"), "FINISHED")
    assert child["tags"]["hookloop.parent"] == parent["run_id"]
    assert child["tags"]["hookloop.origin"] == "after a rollback to step 4"
    assert [run["params"]["train.log_every"] for run in (parent, child)] == ["1", "2"]
    texts = [server.file(run, f"media/t/0000000{n}.txt") for run in (parent, child) for n in (4, 5)]
    assert texts == [b"old", b"old", b"old", b"new"]


@pytest.mark.parametrize("change", ["optimizer.lr=0.5", "train.steps=10"])
def test_changed_maths_start_one_new_run_and_so_does_going_back(server, change):
    changed = {"overrides": [change], "accept_changes": True}
    launch("mlflow", pause_after(4))
    with pytest.raises(hookloop.ConfigError, match="accept-changes"):
        launch("mlflow", overrides=[change])
    killed_after(6, "mlflow", **changed)
    killed_after(7, "mlflow", **changed)  # The checkpoint still has the old maths.
    branch = curves("run")
    launch("mlflow")
    send("mlflow", "run")

    first, second, *third = server.own_runs()
    key = change.partition("=")[0]
    assert second["tags"]["hookloop.origin"] == f"after a change of {key} at step 4"
    assert second["tags"]["hookloop.parent"] == first["run_id"]
    if key == "train.steps":  # To lengthen a run changes no maths.
        assert (third, server.curves(second)) == ([], curves("run"))
    else:
        assert [server.curves(run) for run in (second, *third)] == [branch, curves("run")]


def test_a_copy_of_the_folder_branches_and_a_moved_folder_carries_on(server):
    launch("mlflow", pause_after(4))
    shutil.copytree("run", "copy")
    shutil.copytree("run", "outdated")
    launch("mlflow", folder="copy", overrides=["train.steps=6"], accept_changes=True)
    Path("run").rename("moved")
    launch("mlflow", pause_after(1))  # Another run takes its place.
    launch("mlflow", folder="moved")
    send("mlflow", "moved", "copy", "outdated")

    original, copy = server.own_runs()
    assert (server.curves(original), server.curves(copy)) == (curves("moved"), curves("copy"))
    assert copy["tags"]["hookloop.parent"] == original["run_id"]
    assert copy["tags"]["hookloop.origin"].startswith("in a copy of ")
    assert (original["run_name"], original["status"]) == ("moved", "FINISHED")


def test_a_run_that_loses_its_disk_stays_one_until_its_prefix_is_rolled_back(server):
    prefix = Path("prefix").absolute()
    remote = {"overrides": [f"plugins.checkpoint.remote={prefix}"]}

    def lose_disk_after(step, *, uploaded):
        def is_uploaded():
            with suppress(hookloop.ConfigError):
                return hookloop_checkpoint.load(prefix, uploaded)

        wait = before_step(step, lambda _: uploaded and wait_until(is_uploaded))
        killed_after(step, "mlflow", wait, **remote)
        send("mlflow", "run")
        shutil.rmtree("run")

    lose_disk_after(2, uploaded=None)
    lose_disk_after(6, uploaded=4)
    lose_disk_after(8, uploaded=8)  # The logs that went up with it do not say that it has.
    (run,) = server.own_runs()
    assert [step for step, _ in server.curves(run)["train/loss"]] == [*range(1, 9)]

    assert main(["rollback", str(prefix), "4"]) == 0
    lose_disk_after(5, uploaded=None)
    launch("mlflow", **remote)
    send("mlflow", "run")
    parent, child = server.own_runs()
    assert child["tags"]["hookloop.parent"] == parent["run_id"] == run["run_id"]
    assert (server.curves(child), child["status"]) == (curves("run"), "FINISHED")


def test_launches_without_the_plugin_are_filled_in(server):
    off = ["plugins.mlflow=false"]
    launch("mlflow", pause_after(2), overrides=off)
    send("mlflow", "run")
    assert server.own_runs()[0]["tags"]["hookloop.ending"] == "unfinished"
    launch("mlflow", pause_after(5))
    launch("mlflow", overrides=off)
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert (server.curves(run), run["status"]) == (curves("run"), "FINISHED")


def test_rehearsals_and_evaluations_send_nothing(server, monkeypatch):
    def refuse(*_):
        raise AssertionError("it is tracked")

    launch("mlflow", overrides=["train.steps=3"])
    Path("fault.py").write_text(FAULT)
    faulty = ["plugins.debug=true", "task.use=fault.py:Faulty"]
    with pytest.raises(ZeroDivisionError):
        launch("mlflow", overrides=faulty, folder="failed")
    monkeypatch.setattr("hookloop.tracking._plugin.Journal", refuse)
    monkeypatch.setattr("hookloop_checkpoint._verify_resume._FRESH_START", "fork")
    job = ["run/config.yaml", "plugins.mlflow.live=true"]
    assert main(["train", *job, "--smoke"]) == 0
    assert main(["verify-resume", *job, "--stop", "1"]) == 0
    hookloop.evaluate(job[0], hookloop_checkpoint.load("run"), overrides=job[1:])
    assert main(["replay", "failed", "plugins.mlflow.live=true"]) == 0
    assert server.own_runs() == []
