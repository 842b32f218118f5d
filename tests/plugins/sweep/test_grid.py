import json
import os
import re
import shutil
import signal
import statistics
import sys
from pathlib import Path

import pyte
import pytest
import torch

import hookloop
from hookloop._cli.main import main
from hookloop.kit import lock_run_folder, read_config
from hookloop_sweep import _process
from hookloop_sweep._slots import slot_variables
from support import rows
from sweeping import JOB, by_bowl, launches, results, states, sweep


def test_each_trial_is_the_run_that_train_makes_and_the_best_comes_first(capsys):
    assert sweep("optimizer.lr=1e-3,1e-1", "run.seed=0,1", "task.dropout=0.1") == 0
    output = capsys.readouterr().out
    scores = []
    for seed in (0, 1):
        overrides = ["optimizer.lr=1e-1", f"run.seed={seed}", "task.dropout=0.1"]
        alone = rows(hookloop.train("job.yaml", overrides=[*overrides, f"run.dir=alone{seed}"]))
        assert rows(f"runs/job/lr=1e-1_seed={seed}") == alone
        scores.append(min(row["val/loss"] for row in alone if "val/loss" in row))

    assert [float(row["val/loss"]) for row in results().values()][:2] == scores
    table = [line.split() for line in output.splitlines() if line.startswith("  ")]
    assert table[0] == ["#", "lr", "val/loss", "std", "seeds"]
    assert [table[1][:2], table[2][:2]] == [["1", "1e-1"], ["2", "1e-3"]]
    assert float(table[1][2]) == pytest.approx(statistics.mean(scores), rel=1e-4)
    assert float(table[1][3]) == pytest.approx(statistics.stdev(scores), rel=0.05)
    assert "[4/4] lr=1e-1_seed=1 finished" in output

    assert main(["train", "runs/job/best.yaml"]) == 0
    assert rows("runs/best") == rows("alone0")
    assert "sweep-trial" not in read_config("runs/best")["plugins"]


def test_a_terminal_shows_bars_and_keeps_only_the_results(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "100")
    assert sweep("task.x=1,2", "--parallel=2") == 0
    output, screen = capsys.readouterr().out, pyte.Screen(100, 30)
    assert re.search(r"x=2 +0%\|.*\| 0/6", output)
    pyte.Stream(screen).feed(output.replace("\n", "\r\n"))
    assert [line[:8] for line in screen.display[1:3]] == ["[1/2] x=", "[2/2] x="]
    assert not any("%|" in line for line in screen.display)


def test_a_trial_knows_its_sweep_before_it_starts():
    Path("x=2.0@1").write_text("Path('seen').write_text((run.dir / 'trial.json').read_text())")
    values = ["optimizer.betas=[0.8, 0.9],[0.8,0.95]", "task.label='a,b'", "task.x=2"]
    assert sweep(*values) == 0
    first = json.loads(Path("seen").read_text())
    assert first.keys() == {"sweep", "sweep_id", "trial", "options"}
    assert (first["sweep"], first["options"]) == ("job", {"optimizer.betas": [0.8, 0.9]})
    assert read_config(f"runs/job/{first['trial']}")["task"]["label"] == "a,b"

    assert sweep(values[0] + ",[0.5, 0.5]", *values[1:]) == 0
    found = [json.loads(path.read_text()) for path in Path("runs/job").glob("*/trial.json")]
    assert [each["sweep_id"] for each in found] == [first["sweep_id"]] * 3


def test_failures_are_recorded_with_their_causes_and_tried_again(capsys):
    Path("x=1.0@1").write_text("raise KeyError('no such column')")
    Path("x=2.0@3").write_text(f"os.kill(os.getpid(), {signal.SIGKILL})")
    Path("x=3.0@1").write_text("print('last words'); os._exit(7)")
    assert by_bowl("task.x=1,2,3,4") == 1
    causes = {name: row["cause"].partition("\n")[0] for name, row in results().items()}
    assert causes == {
        "x=4": "",
        "x=1": "KeyError: 'no such column'",
        "x=2": "it was ended by SIGKILL, perhaps for lack of memory",
        "x=3": "exit code 7: last words",
    }
    output = capsys.readouterr().out
    assert (
        "x=1 failed: KeyError: 'no such column'\n  Its output is in runs/job/logs/x=1.log" in output
    )
    assert "The best is x=4," in output  # x=2 had a better score when it died.
    assert "Traceback" in Path("runs/job/logs/x=1.log").read_text()

    launches()
    assert by_bowl("task.x=1,2,3,4") == 0
    assert launches() == [("x=1", 0), ("x=2", 0), ("x=3", 0)]
    assert rows("runs/job/earlier/1/x=2")[-1]["step"] == 2


def test_a_setting_that_lacks_a_seed_or_has_only_nans_is_never_the_best(capsys):
    Path("x=0.0@1").write_text("1 / 0")
    assert by_bowl("task.label=broken,nan,late-nan", "run.seed=0,5") == 1
    table = [line.split() for line in capsys.readouterr().out.splitlines() if line[:2] == "  "]
    assert table[1:4] == [
        ["1", "late-nan", "1.5000", "0.35", "2/2", "ended", "at", "NaN"],
        ["broken", "1.6667", "1/2", "failed"],
        ["nan", "NaN", "2/2", "ended", "at", "NaN"],
    ]


def test_another_metric_scores_the_same_trials_again(capsys):
    assert sweep("task.x=1,3", "sweep.metric=val/bwol", "sweep.mode=max") == 2
    assert "no trial has logged 'val/bwol'. Did you mean 'val/bowl'?" in capsys.readouterr().err
    launches()
    for options, best in [
        (["sweep.mode=max"], ("x=3", 4 + 1 / 2)),
        (["sweep.mode=max", "sweep.score=last"], ("x=3", 4 + 1 / 6)),
        (["sweep.mode=min"], ("x=1", 1 / 6)),
    ]:
        assert sweep("task.x=1,3", "sweep.metric=val/bowl", *options) == 0
        name, row = next(iter(results().items()))
        assert (name, float(row["val/bowl"])) == pytest.approx(best)
    assert launches() == []


def test_a_task_with_no_validation_is_run_and_not_ranked(caplog):
    assert sweep("run.seed=0,1", "task.val_samples=0", "eval.every=null") == 0
    assert "no trial has logged 'val/loss'" in caplog.text
    assert set(states().values()) == {"finished"}
    assert not Path("runs/job/best.yaml").exists()


def test_an_edit_to_the_config_does_not_reach_the_trials_that_are_waiting():
    Path("x=1.0@1").write_text(f"Path('job.yaml').write_text({JOB.replace('6', '2')!r})")
    assert sweep("task.x=1,2") == 0
    assert rows("runs/job/x=2")[-1]["step"] == 6


def test_after_a_single_run_of_the_config_the_sweep_takes_a_folder_beside_it(capsys):
    hookloop.train("job.yaml")
    before = sorted(os.listdir("runs/job"))
    assert sweep("sweep.options={task.x: [1]}") == 0
    assert "A grid of 1 trial in runs/job-trials." in capsys.readouterr().out
    assert sorted(os.listdir("runs/job")) == before
    shutil.rmtree("runs/job")
    assert sweep("sweep.options={task.x: [1]}") == 0
    assert launches() == [("job", 0), ("x=1", 0)]


def test_any_other_folder_of_a_single_run_or_of_a_running_sweep_is_refused(capsys):
    hookloop.train("job.yaml", overrides=["run.dir=mount"])
    assert sweep("task.x=1,2", "run.dir=mount") == 2
    assert "holds a single run. Give the sweep another folder" in capsys.readouterr().err
    os.mkdir("busy")
    with lock_run_folder("busy"):
        assert sweep("task.x=1,2", "run.dir=busy") == 2
    assert "in use by another job" in capsys.readouterr().err


def test_parallel_trials_run_at_once_each_with_its_own_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr("hookloop._launch.devices._best_type", lambda _: "cpu")
    os.mkfifo("meeting")  # Opening it waits for the other end.
    note = "(run.dir / 'device').write_text(os.environ['CUDA_VISIBLE_DEVICES']); "
    note += "signal.alarm(120); open('meeting', {!r}).close(); signal.alarm(0)"
    Path("x=1.0@1").write_text(note.format("r"))
    Path("x=2.0@1").write_text(note.format("w"))
    assert sweep("task.x=1,2,3", "train.device=auto", "--parallel=2") == 0
    assert [Path(f"runs/job/x={x}/device").read_text() for x in (1, 2)] == ["5", "7"]


@pytest.mark.parametrize(
    ("devices", "parallel", "ranks", "device", "shares"),
    [
        (4, 2, 2, "cuda", ["0,1", "2,3"]),
        (3, 2, 2, "auto", ["0,1", "0,1"]),
        (2, 3, 1, "auto", ["0", "1", "0"]),
        (0, 2, 1, "auto", [None, None]),
        (4, 2, 1, "cpu", [None, None]),
        (4, 2, 1, "cuda:3", [None, None]),
    ],
)
def test_devices_and_cores_are_shared_out(
    devices, parallel, ranks, device, shares, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    slots = slot_variables(parallel, ranks, device)
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots] == shares
    assert {int(slot["OMP_NUM_THREADS"]) * parallel * ranks for slot in slots} == {12}
    assert ("will share a device" in caplog.text) == (0 < devices < parallel * ranks)


def test_a_trial_of_two_ranks_in_new_interpreters(real_spawn, monkeypatch):
    monkeypatch.setattr(_process, "spawn", real_spawn)
    Path("job.yaml").write_text(JOB.replace("sweeping:Bowl", "hookloop.testing:TinyTask"))
    assert sweep("sweep.options={run.seed: [3]}", "sweep.prune=median", "--nproc=2") == 0
    assert json.loads(Path("runs/job/seed=3/environment.json").read_text())["world_size"] == 2
    assert states() == {"seed=3": "finished"}
