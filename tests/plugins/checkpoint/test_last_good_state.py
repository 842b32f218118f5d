"""Neither a failure nor non-finite weights cost a run its last sound checkpoint."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import processes
import support
from hookloop import ConfigError, hookimpl
from hookloop._cli.main import main
from hookloop_checkpoint import Best, Checkpoint, load
from hookloop_checkpoint._format import read_sums, write_file, write_sums


def fails_after(step, hook="on_step_start"):
    def fail(run):
        if run.step == step:
            raise ZeroDivisionError

    return support.plugin(**{hook: fail})


def writes(value, step, name="0.weight"):
    def write(run):
        if run.step == step:
            run.model.state_dict()[name].view(-1)[0] = value

    return support.plugin(on_step_end=write)


def train(*plugins, task=None, steps=6, **options):
    return support.train(task, Checkpoint(**options), *plugins, steps=steps, log_every=1)


def saved(folder="runs/run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def test_a_save_after_a_failure_displaces_only_another_such_save(capsys):
    for step in (4, 5):
        with pytest.raises(ZeroDivisionError):
            train(fails_after(step), every=3, keep=1)
        assert saved() == [3, step]
    assert main(["checkpoints", "runs/run"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].endswith("ok, after a failure, last")
    train(every=3, keep=1)
    assert saved() == [6]


def test_nor_does_it_replace_the_regular_checkpoint_of_its_own_step():
    def train_in_epochs_of_two_steps(*plugins):
        return train(*plugins, task=support.Regression(samples=8), every=2, keep=1)

    with pytest.raises(ZeroDivisionError):
        train_in_epochs_of_two_steps(fails_after(2))  # The next epoch has begun by then.
    assert not load("runs/run")["loop"]["progress"]["epoch_started"]


def test_nor_the_best_regular_one():
    task = support.scored_by(
        lambda run, model, batch: model(batch[0]).mean() if model.training else torch.tensor(
            {2: 2.0, 4: 3.0, 6: 1.0}[run.step]
        )
    )  # fmt: skip
    failing = fails_after(6, "on_metrics")
    type(failing).observer = True
    with pytest.raises(ZeroDivisionError):
        support.train(
            task,
            Checkpoint(every=4, keep=1, best=Best()),
            failing,
            steps=9,
            sections={"eval": {"every": 2}},
        )
    assert saved() == [2, 4, 6]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_a_failure_leaves_non_finite_are_not_saved(value, caplog):
    with pytest.raises(ZeroDivisionError):
        train(writes(value, 4), fails_after(4, "on_step_end"), every=3, keep=1)
    assert saved() == [3]
    assert "these weights are not finite: 0.weight" in caplog.text


@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
def test_a_regular_save_of_a_nan_is_marked_and_never_resumed_from(job, name, caplog):
    job.train(writes(math.nan, 3, name), every=2, keep=1, pause_at=3)
    assert job.saved() == [2, 3]
    assert f"at step 3 these weights are not finite: {name}." in caplog.text
    assert load(job.dir)["step"] == 2
    assert load(job.dir, 3)["model"][name].isnan().any()
    assert job.ends_as_if_unbroken(every=2, keep=1) == 2
    assert (job.dir / "checkpoints/set-aside/step-00000003-nonfinite-1").is_dir()


def test_with_no_finite_checkpoint_the_run_starts_again(job):
    job.train(writes(math.inf, 1), pause_at=1)
    with pytest.raises(ConfigError, match="has finite weights"):
        load(job.dir)
    assert job.ends_as_if_unbroken() == 0


def test_a_checkpoint_whose_manifest_does_not_say_is_looked_into(job):
    job.train(writes(math.nan, 3), every=2, pause_at=3)
    for folder in map(job.folder, (2, 3)):
        fields = json.loads((folder / "checkpoint.json").read_text())
        del fields["nonfinite"], fields["after_failure"]
        digest = write_file(folder / "checkpoint.json", [json.dumps(fields).encode()])
        sums = read_sums(folder / "SHA256SUMS") | {"checkpoint.json": digest}
        write_sums(folder / "SHA256SUMS", sums)
    assert job.ends_as_if_unbroken() == 2


def test_a_nan_in_one_ranks_shard_marks_the_checkpoint():
    def spoil(run):
        if run.step == 3:
            if run.rank == 1:
                run.model[0].weight.detach().to_local().fill_(math.nan)
            run.pause("the test")

    def launch(*plugins):
        starts = []
        note = support.plugin(on_train_start=lambda run: starts.append(run.step))
        support.train(None, Checkpoint(every=2, keep=1), note, *plugins, steps=5, strategy="fsdp")
        return starts

    both = processes.on_ranks(2, lambda: launch(support.plugin(on_step_end=spoil)) + launch())
    assert both == [[0, 2], [0, 2]]


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("unset", torch.tensor(math.nan))
        self.register_buffer("later", torch.zeros(2))
        self.banned = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        self.pruned = nn.Parameter(torch.zeros(2), requires_grad=False)


def test_values_that_are_meant_to_be_non_finite_resume(caplog):
    methods = {"build_model": hookimpl(lambda self: Masked())}
    task, starts = type("MaskedTask", (support.Regression,), methods)(), []
    note = support.plugin(on_train_start=lambda run: starts.append(run.step))
    masks = writes(-math.inf, 1, "later"), writes(-math.inf, 1, "pruned")
    with pytest.raises(ZeroDivisionError):
        train(note, *masks, fails_after(3, "on_step_end"), task=task, every=2)
    train(note, task=task)
    train(note, task=task, steps=7)
    assert starts == [0, 3, 6]
    assert "finite" not in caplog.text


@pytest.mark.parametrize("name", ["$/hour", "$dict", "$float", "$tensor"])
def test_no_metrics_name_affects_what_is_kept(name):
    def compute_loss(run, model, batch):
        if not model.training:
            return torch.tensor(abs(run.step - 2.0))
        run.log(name, 0.5)
        return model(batch[0]).mean()

    plugin = Checkpoint(keep=1, best=Best())
    support.train(support.scored_by(compute_loss), plugin, steps=4, sections={"eval": {"every": 1}})
    assert saved() == [2, 4]
    assert load("runs/run", "best")["step"] == 2


def test_the_check_of_all_weights_reads_from_the_device_once():
    def reads_in_checks(waits):
        support.train(None, Checkpoint(), steps=1, device="stand_in")
        return sum("_finite.py" in str(wait) for wait in waits)

    assert processes.on_stand_in(reads_in_checks) == [2]  # when training starts, and at the save
