import errno
import json
import shutil
import signal
from pathlib import Path

import pytest

import hookloop
from hookloop._cli.main import main
from hookloop.kit import lock_run_folder
from hookloop_sweep import report
from hookloop_sweep._record import Record
from processes import in_a_process
from support import rows
from sweeping import by_bowl, launches, results, states, sweep

SAVING = "plugins.checkpoint={every: 2}", "task.dropout=0.1"


def losses(folder):
    return [(row["step"], row["train/loss"], row.get("val/loss")) for row in rows(folder)]


def unbroken(*overrides):
    return losses(hookloop.train("job.yaml", overrides=[*SAVING, "run.dir=alone", *overrides]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_sweep_pauses_its_trial_and_the_same_command_carries_on(number):
    Path("x=2.0@3").write_text(f"signal_the_sweep({number})")
    outcome = in_a_process(lambda: sweep("task.x=1,2,3", *SAVING))
    if number == signal.SIGKILL:
        assert outcome.code == -number
        assert "1 finished, 1 waiting, 1 paused" in report("runs/job")[0]
    else:
        assert outcome.value == 128 + number
        assert states() == {"x=1": "finished", "x=2": "paused", "x=3": "waiting"}
    assert sweep("task.x=1,2,3", *SAVING) == 0
    assert launches() == [("x=1", 0), ("x=2", 0), ("x=2", 3), ("x=3", 0)]
    assert losses("runs/job/x=2") == unbroken()


def test_a_kill_of_everything_loses_only_the_steps_since_the_checkpoint():
    both = "os.kill(os.getppid(), signal.SIGKILL); os.kill(os.getpid(), signal.SIGKILL)"
    Path("x=2.0@3").write_text(both)
    arguments = "task.x=1,2", *SAVING, "plugins.checkpoint.background=false"
    assert in_a_process(lambda: sweep(*arguments)).code == -signal.SIGKILL
    assert sweep(*arguments) == 0
    assert launches() == [("x=1", 0), ("x=2", 0), ("x=2", 2)]
    assert losses("runs/job/x=2") == unbroken()


def test_a_sweep_that_cannot_write_pauses_its_trial_before_it_ends(monkeypatch, capsys):
    def save(record, save=Record.save):
        if record.trials[1].state == "pruned":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(record)

    arguments = "task.x=1,3", *SAVING, "sweep.prune=median", "sweep.startup_trials=1"
    with monkeypatch.context() as patch:
        patch.setattr(Record, "save", save)
        assert by_bowl(*arguments) == 2
    assert "No space left on device" in capsys.readouterr().err
    lock_run_folder("runs/job/x=3").close()
    assert by_bowl(*arguments) == 0
    assert states() == {"x=1": "finished", "x=3": "pruned"}
    assert rows("runs/job/x=3")[-1]["step"] == 2


def test_without_checkpoints_a_paused_trial_starts_again_and_says_so(caplog, capsys):
    Path("x=1.0@3").write_text("run.pause('as max_minutes does')")
    assert sweep("task.x=1,2") == 0
    assert states() == {"x=1": "paused", "x=2": "finished"}
    assert "The sweep is not finished" in capsys.readouterr().out
    assert sweep("task.x=1,2") == 0
    assert launches() == [("x=1", 0), ("x=2", 0), ("x=1", 0)]
    assert "x=1 starts again at step 0" in caplog.text


def test_a_changed_grid_runs_only_what_is_new(capsys):
    assert by_bowl("task.x=1,2") == 0
    launches()
    assert by_bowl("task.x=2.0,3", "run.seed=0,1") == 0
    assert launches() == [("x=3_seed=0", 0), ("x=2.0_seed=1", 0), ("x=3_seed=1", 0)]
    assert list(results()) == ["x=2", "x=2.0_seed=1", "x=3_seed=0", "x=3_seed=1"]
    assert "Done already: 1. Left out, since they have other values: 1." in capsys.readouterr().out

    shutil.move("runs/job", "moved")
    shutil.rmtree("moved/x=1")
    assert by_bowl("task.x=1,2", "run.dir=moved") == 0
    assert launches() == [("x=1", 0)]


def test_fixing_an_option_finds_the_trial_that_had_that_value():
    for values, log_every in [("1,2", 9), ("1", 9), ("2", 9), ("1,2", 9), ("1,2", 1), ("1", 1)]:
        fixed = "sweep.options={task.x: [1]}", f"train.log_every={log_every}"
        assert sweep(*fixed, f"task.n={values}") == 0
        assert list(results()) == [f"x=1_n={n}" for n in values.split(",")]
    assert launches() == [("x=1_n=1", 0), ("x=1_n=2", 0)]


def test_a_trial_whose_sweep_is_killed_while_it_starts_does_not_train(monkeypatch):
    link = {"address": "nobody-listens", "metric": "val/loss", "prunes": False}
    monkeypatch.setenv("HOOKLOOP_SWEEP", json.dumps(link))
    outcome = in_a_process(lambda: main(["train", "job.yaml", "plugins.sweep-trial.optional=true"]))
    assert (outcome.code, launches()) == (128 + signal.SIGTERM, [])


def test_changed_maths_is_refused_and_a_longer_run_goes_on(capsys):
    assert sweep("task.x=1,2", *SAVING) == 0
    launches()
    assert sweep("task.x=1,2", *SAVING, "train.log_every=1") == 0
    assert sweep("task.x=1,2,3", *SAVING, "train.clip_norm=2", "train.steps=5", "eval.every=1") == 2
    error = capsys.readouterr().err
    assert "train.clip_norm: (default) -> 2.0" in error
    assert "train.steps: 6 -> 5" in error
    assert "eval.every: 2 -> 1" in error
    assert launches() == []

    assert sweep("task.x=1,2", *SAVING, "train.steps=8") == 0
    assert launches() == [("x=1", 6), ("x=2", 6)]
    changed = "task.x=1,2,3", *SAVING, "train.steps=8", "train.clip_norm=2"
    assert sweep(*changed, "--accept-changes") == sweep(*changed) == 0
    assert launches() == [("x=3", 0)]


def test_a_decaying_schedule_is_lengthened_only_if_that_is_accepted(capsys):
    arguments = "sweep.options={task.x: [1]}", *SAVING, "schedule=cosine"
    assert sweep(*arguments) == 0
    assert sweep(*arguments, "train.steps=8") == 2
    assert "train.steps: 6 -> 8" in capsys.readouterr().err
    assert sweep(*arguments, "train.steps=8", "--accept-changes") == 0
    assert launches() == [("x=1", 0), ("x=1", 6)]


def test_a_failed_trial_starts_afresh_once_its_config_is_mended():
    Path("x=1.0@5").write_text("1 / 0")
    assert sweep("sweep.options={task.x: [1]}", *SAVING) == 1
    assert sweep("sweep.options={task.x: [1]}", *SAVING, "train.clip_norm=1") == 0
    assert launches() == [("x=1", 0), ("x=1", 0)]
    assert rows("runs/job/earlier/1/x=1")[-1]["step"] == 4


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1}', '{"format": 2}'])
def test_a_record_that_cannot_be_read_is_refused_and_kept(text, capsys):
    Path("runs/job").mkdir(parents=True)
    Path("runs/job/sweep.json").write_text(text)
    assert sweep("task.x=1,2") == 2
    assert "sweep.json" in capsys.readouterr().err
    assert Path("runs/job/sweep.json").read_text() == text


def test_from_an_empty_disk_each_trial_carries_on_from_its_own_remote_prefix():
    arguments = "task.x=1,3,2", *SAVING, "plugins.checkpoint.remote=./bucket"
    arguments += "sweep.prune=median", "sweep.startup_trials=1", "sweep.prune_after=2"
    Path("x=2.0@3").write_text(f"signal_the_sweep({signal.SIGTERM})")
    assert in_a_process(lambda: by_bowl(*arguments)).value == 128 + signal.SIGTERM
    assert sorted(path.name for path in Path("bucket").iterdir()) == ["x=1", "x=2", "x=3"]
    before = json.loads(Path("runs/job/x=2/trial.json").read_text())
    shutil.rmtree("runs")
    launches()

    assert by_bowl(*arguments) == 0
    assert launches() == [("x=3", 4), ("x=2", 3)]
    assert states() == {"x=1": "finished", "x=2": "pruned", "x=3": "pruned"}
    assert [rows(f"runs/job/x={x}")[-1]["step"] for x in (1, 2, 3)] == [6, 4, 4]
    assert json.loads(Path("runs/job/x=2/trial.json").read_text()) == before
    assert "bucket" not in Path("runs/job/best.yaml").read_text()
