"""`hookloop checkpoints`, `rollback`, `export` and `eval`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hookloop
import support
from hookloop._cli.main import main
from hookloop_checkpoint import Best, load

# At this rate the loss goes up and down, so the best is not the last.
CONFIG = """
run: {dir: run}
task: {use: support:Regression, test_samples: 3}
train: {steps: 8, batch_size: 4, device: cpu}
eval: {every: 1}
optimizer: {use: adamw, lr: 0.9}
plugins: {checkpoint: {every: 1, keep: 2, best: {metric: val/loss}}}
"""


@pytest.fixture
def losses():
    """Trains `run`, and returns the validation loss of each step."""
    Path("job.yaml").write_text(CONFIG)
    return {row["step"]: row["val/loss"] for row in support.rows(hookloop.train("job.yaml"))}


def test_checkpoints_lists_and_verifies(job, flip, capsys):
    run = job.train(every=1, best=Best())
    assert main(["checkpoints", "run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[0]) for line in lines[1:]] == job.saved()
    assert f"val/loss {run.metrics['val/loss']:.6g}" in lines[-1]
    assert "ok, last" in lines[-1]
    assert sum("best" in line for line in lines) == 1

    flip(job.folder(6) / "state.safetensors")
    before = job.entries()
    assert main(["checkpoints", "run"]) == 1
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].split() == ["6", "damaged"]
    assert "ok, last" in out.splitlines()[-2]
    assert "step-00000006/state.safetensors does not match" in err
    assert job.entries() == before


def test_listing_and_help_do_without_torch(job):
    job.train()
    code = (
        "import sys, hookloop_checkpoint._verify_resume; from hookloop._cli.main import main;"
        "sys.exit(main(['checkpoints', 'run']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("checkpoints nowhere", "nowhere has no checkpoint"),
        ("checkpoints run/config.yaml", "has no checkpoint"),
        ("rollback nowhere 1", "nowhere has no checkpoint"),
        ("rollback run 5", "no step 5. Choose from: 4, 6."),
        ("export nowhere", "nowhere does not exist"),
        ("export run --checkpoint best", "has a score"),
        ("export run/checkpoints/step-00000004 --checkpoint 6", "name its run's folder"),
        ("export run -o run/config.yaml", "exists. Replace it with --force"),
        ("eval run --checkpoint 5", "no step 5"),
    ],
)
def test_mistakes(job, capsys, argv, message):
    job.train(every=4)
    assert main(argv.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("nowhere").exists()


def test_rollback_loses_nothing_and_acts_once(job):
    job.train(every=2)
    later = load(job.dir, 6)["model"]
    assert main(["rollback", "run", "2"]) == 0
    assert job.saved() == [2]
    aside = job.dir / "checkpoints/set-aside/step-00000006-rolled-back-1"
    torch.testing.assert_close(load(aside)["model"], later, rtol=0, atol=0)
    job.train(pause_at=3)
    assert [row["step"] for row in support.rows(job.dir)] == [1, 2, 3]
    assert job.ends_as_if_unbroken() == 3


def test_rollback_refuses_a_damaged_step_and_a_running_job(job, flip, capsys):
    codes = []
    meddle = support.plugin(on_train_end=lambda: codes.append(main(["rollback", "run", "2"])))
    job.train(meddle, every=2)
    assert codes == [2]
    assert "in use by a job" in capsys.readouterr().err
    flip(job.folder(2) / "state.json")
    assert main(["rollback", "run", "2"]) == 1
    assert job.saved() == [2, 4, 6]


def tied_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].weight = model[0].weight
    model.register_buffer("empty", torch.zeros(0, 2))
    return model


class Tied(support.Regression):
    def __init__(self, compiled):
        super().__init__()
        self.compiled = compiled

    @hookloop.hookimpl
    def build_model(self):
        model = tied_model()
        if self.compiled:
            model[3] = torch.compile(model[3], backend="eager")
            model = torch.compile(model, backend="eager")
        return model


@pytest.mark.parametrize("compiled", [False, True])
def test_an_export_loads_strictly_and_starts_a_new_run(job, compiled):
    with torch.compiler.set_stance("force_eager"):  # the names are as they are when compiled
        trained = support.weights(job.train(task=Tied(compiled)))
        assert main(["export", "run"]) == 0
        plain = tied_model()
        plain.load_state_dict(load_file("run/model.safetensors"))
        assert torch.equal(support.weights(plain), trained)

        first = []
        note = support.plugin(on_train_start=lambda run: first.append(support.weights(run)))
        job.dir = Path("new")
        job.train(note, task=Tied(compiled), init_from=Path("run/model.safetensors"))
        assert torch.equal(first[0], trained)


def test_export_says_what_it_must_leave_out(job, caplog):
    def build_model():
        model = yield
        model.register_buffer("graph", torch.eye(2).to_sparse())
        return model

    job.train(support.plugin(build_model=build_model), task=support.Regression())
    assert main(["export", "run", "-o", "out/weights"]) == 0
    assert "cannot hold graph" in caplog.text
    assert sorted(load_file("out/weights")) == ["0.bias", "0.weight", "3.bias", "3.weight"]
    assert os.listdir("out") == ["weights"]


def test_eval_scores_the_last_the_best_or_a_chosen_checkpoint(losses, capsys):
    def score(arguments):
        assert main(["eval", *arguments.split()]) == 0
        figures = json.loads(capsys.readouterr().out)
        return figures.get("step"), figures["val/loss"]

    best = min(losses, key=losses.get)
    assert best != 8
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert score("run") == (8, losses[8])
    assert score("run --checkpoint best") == (best, losses[best])
    assert score("run/checkpoints/step-00000007") == (7, losses[7])
    assert score("run --checkpoint 7 eval.batch_size=1") == (7, pytest.approx(losses[7]))
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == before

    assert main(["export", "run", "--checkpoint", "best", "-o", "best.safetensors"]) == 0
    capsys.readouterr()
    assert main(["eval", "best.safetensors"]) == 2
    assert score("best.safetensors --config job.yaml") == (None, losses[best])


def test_python_can_score_a_checkpoint_too(losses, flip):
    flip(Path("run/checkpoints/step-00000008/state.json"))
    assert hookloop.evaluate("job.yaml", load("run"))["val/loss"] == losses[7]
