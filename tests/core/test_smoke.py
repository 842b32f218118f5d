"""`hookloop train --smoke`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch import nn

from hookloop._cli.main import main
from hookloop._cli.model_summary import model_summary

JOB = """
import os
from pathlib import Path

import attrs
import torch

from hookloop import hookimpl
from hookloop.testing import TinyTask


def note(line):
    with open("notes", "a") as file:
        print(line, file=file)


@attrs.define
class Job(TinyTask):
    fault: str = ""

    def reach(self, place):
        if place == self.fault:
            raise RuntimeError(f"planted in {place}")

    @hookimpl
    def on_step_end(self, run):
        note(f"rank {run.rank} step {run.step}")

    @hookimpl
    def on_eval_batch_end(self, run, batch):
        self.reach(run.split)
        note(f"{run.split} {len(batch[0])}")

    @hookimpl
    def on_epoch_end(self):
        self.reach("on_epoch_end")

    @hookimpl
    def on_train_end(self):
        self.reach("on_train_end")
        if "HOOKLOOP_SMOKE" not in os.environ:
            note("sent")

    def state_dict(self):
        return {"unsavable": (n for n in ())} if self.fault == "state_dict" else {}

    def load_state_dict(self, state):
        self.reach("load_state_dict")
        note("resumed")


class Tracker:
    observer = True

    @hookimpl
    def on_run_end(self):
        note("sent")


class Bucket:
    @hookimpl
    def save_checkpoint(self):
        note("sent")
"""
CONFIG = """
task: {use: job.py:Job, samples: 1000, val_samples: 1000, test_samples: 1000}
train: {steps: 100000, batch_size: 32, device: cpu}
schedule: {use: cosine, warmup_steps: 1000}
plugins:
  checkpoint: {best: {metric: val/loss}}
  telemetry: {otlp: false}
  tracker: {use: job.py:Tracker}
"""


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    Path("job.py").write_text(JOB)
    Path("job.yaml").write_text(CONFIG)
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))


def smoke(*overrides):
    return main(["train", "job.yaml", "--smoke", *overrides])


def notes():
    return Path("notes").read_text().splitlines()


@pytest.mark.parametrize(
    "storage", [[], ["plugins.checkpoint=false", "plugins.s3.use=job.py:Bucket"]]
)
def test_it_covers_the_job_sends_nothing_and_leaves_nothing(capsys, storage):
    assert smoke(*storage) == 0
    steps = [f"rank 0 step {step}" for step in (1, 2, 3, 4)]
    assert notes() == [*steps[:2], "resumed", *steps[2:], *["val 32"] * 2, *["test 32"] * 2]
    printed = capsys.readouterr()
    assert "passed: 4 steps, a save and a resume, and a little of val, test." in printed.out
    assert "anywhere: telemetry, tracker" in printed.out
    assert "warning" not in printed.err
    assert not Path("runs").exists()
    assert not list(Path("scratch").glob("hookloop*"))
    assert "HOOKLOOP_SMOKE" not in os.environ


@pytest.mark.parametrize(
    "place", ["val", "test", "on_epoch_end", "on_train_end", "load_state_dict"]
)
def test_it_meets_a_failure_that_would_come_late(place):
    with pytest.raises(RuntimeError, match=f"planted in {place}"):
        smoke(f"task.fault={place}")


def test_it_finds_a_misspelt_metric(capsys):
    assert smoke("plugins.checkpoint.best.metric=val/mean_loss") == 2
    assert "validation gave no 'val/mean_loss'" in capsys.readouterr().err


def test_state_that_cannot_be_saved_is_a_fault_only_in_a_job_that_saves(capsys):
    assert smoke("task.fault=state_dict", "plugins.checkpoint=false") == 0
    assert "could not be resumed" in capsys.readouterr().out
    with pytest.raises(TypeError, match="unsavable"):
        smoke("task.fault=state_dict")


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_shorter_job_is_resumed_too(steps):
    assert smoke(f"train.steps={steps}", "schedule.warmup_steps=0", "eval.every=epoch") == 0
    assert notes().count("resumed") == 1
    assert notes()[-1] == "test 32"


def test_it_runs_on_several_ranks():
    command = [sys.executable, "-m", "hookloop", "train", "job.yaml", "--smoke", "--nproc", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The smoke test passed") == done.stdout.count("Total") == 1
    assert {"rank 0 step 4", "rank 1 step 4"} <= set(notes())
    assert notes().count("resumed") == 2
    assert not Path("runs").exists()


def test_the_summary_counts_tied_and_frozen_parameters():
    model = nn.ModuleDict({"table": nn.Embedding(100, 16), "head": nn.Linear(16, 100)})
    model.head.weight = model.table.weight.requires_grad_(False)
    assert [" ".join(line.split()) for line in model_summary(model, [])][1:4] == [
        "table Embedding 1,600 0 6.2 KiB",
        "head Linear 100 100 400 B",
        "Total ModuleDict 1,700 100 6.6 KiB",
    ]


GAN = """
from algorithms import Gan
from hookloop import hookimpl


class Late(Gan):
    @hookimpl
    def train_step(self, run):
        run.update("generator" if run.step == 30 else "critic")
"""


@pytest.mark.parametrize(
    ("task", "steps", "untried"), [("algorithms:Gan", 5, False), ("gan.py:Late", 20, True)]
)
def test_it_waits_for_each_named_optimizer(task, steps, untried, capsys):
    Path("gan.py").write_text(GAN)
    Path("job.yaml").write_text(f"task: {{use: '{task}'}}\ntrain: {{steps: 99}}\n")
    assert smoke("plugins.checkpoint={}") == 0
    printed = capsys.readouterr().out
    assert f"passed: {steps} steps" in printed
    assert ("1 of the optimizers had no update" in printed) == untried
