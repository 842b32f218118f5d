"""A teacher that is part of the model, and frozen weights that checkpoints leave out."""

import copy
import os
import signal

import attrs
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hookloop
import hookloop_checkpoint
from hookloop import ConfigError, hookimpl
from hookloop._cli.main import main
from processes import in_a_process, on_ranks
from support import plugin, train, weights, whole_weights

INPUTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))


class Pair(nn.Module):
    def __init__(self, shift):
        super().__init__()
        teacher = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
        teacher[0].bias.data += shift
        self.teacher = hookloop.freeze(teacher)
        self.student = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))

    def forward(self, inputs):
        return nn.functional.mse_loss(self.student(inputs), self.teacher(inputs))


@attrs.define
class Distil:
    shift: float = 0.0

    @hookimpl
    def build_dataset(self, split):
        return None if split == "test" else INPUTS

    @hookimpl
    def build_model(self):
        return Pair(self.shift)

    @hookimpl
    def compute_loss(self, model, batch):
        return model(batch)


def launch(folder, *plugins, task=None, checkpoint=(), **options):
    checkpoint = {"every": 2, "background": False, **dict(checkpoint)}
    sections = {"run": {"dir": folder}, "eval": {"every": 2}, "plugins": {"checkpoint": checkpoint}}
    return train(task or Distil(), *plugins, sections=sections, **{"steps": 6, **options})


def saved_in(folder):
    return hookloop_checkpoint.load(folder)["model"].keys() - {"hookloop:left_out"}


def test_a_teacher_stays_in_eval_mode():
    modes = []

    def on_step_start(run):
        run.model.train()
        modes.extend(module.training for module in run.model.teacher.modules())

    run = launch("run", plugin(on_step_start=on_step_start))
    assert set(modes) == {False}
    twin = copy.deepcopy(run.model).requires_grad_().train()
    assert twin.teacher[2].training
    assert not run.model.teacher[2].training


def test_what_is_left_out():
    launch("teacher")
    assert saved_in("teacher") == {f"student.{n}.{k}" for n in "01" for k in ("weight", "bias")}
    launch("all", save_frozen=False)
    assert saved_in("all") == {"student.1.weight", "student.1.bias"}


def unfreeze(run):
    if run.step == 1:
        run.model.teacher[0].weight.requires_grad_()


def move_unseen(run):
    run.model.teacher[0].weight.data.mul_(0.9)


@pytest.mark.parametrize("change", [None, unfreeze, move_unseen])
def test_a_kill_changes_no_bit(change, caplog):
    plugins = [plugin(on_step_end=change)] if change else []

    def kill(run):
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    killed = in_a_process(lambda: launch("run", *plugins, plugin(on_gradients=kill)))
    assert killed.code == -signal.SIGKILL
    assert torch.equal(weights(launch("run", *plugins)), weights(launch("whole", *plugins)))
    assert ("teacher.0.weight" in saved_in("run")) == bool(change)
    assert "teacher.0.bias" not in saved_in("run")
    assert change or "WARNING" not in caplog.text


def test_final_weights_have_what_the_trainings_end_has_changed(caplog):
    run = launch("run", plugin(on_train_end=move_unseen))
    stored = hookloop_checkpoint.load("run")["model"]
    assert torch.equal(stored["teacher.0.weight"], run.model.teacher[0].weight)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_checksums_hold_for_any_ranks(strategy):
    options = {"strategy": strategy, "shard": ["Linear"], "save_frozen": False}
    launch("run", steps=2, **options)
    on_ranks(2, lambda: whole_weights(launch("run", steps=4, **options)))
    assert saved_in("run") == {"student.1.weight", "student.1.bias"}
    torch.testing.assert_close(weights(launch("run")), weights(launch("whole")), atol=1e-5, rtol=0)


def test_every_load_takes_the_same_frozen_weights_and_refuses_others(caplog):
    run, refusal = launch("run"), r"has given others for 'teacher\.0\.bias'\."
    main(["export", "run"])
    assert "7 frozen tensors, such as teacher.0.bias" in caplog.text
    assert torch.equal(load_file("run/model.safetensors")["student.1.bias"], weights(run)[-3:])
    with pytest.raises(ConfigError, match=refusal):
        launch("run", task=Distil(1.0), steps=8)

    config = {"train": {"device": "cpu", "steps": 6}}
    for number, source in enumerate(["run", "run/model.safetensors"]):
        state = hookloop_checkpoint.load(source)
        scores = hookloop.evaluate(config, state, task=Distil())
        assert scores["val/loss"] == pytest.approx(run.metrics["val/loss"])
        with pytest.raises(ConfigError, match=refusal):
            hookloop.evaluate(config, state, task=Distil(1.0))
        still = plugin(on_gradients=lambda run: run.skip_update("only loading"))
        started = launch(f"next{number}", still, checkpoint={"init_from": source}, steps=1)
        assert torch.equal(weights(started), weights(run))
        with pytest.raises(ConfigError, match=refusal):
            launch(f"other{number}", task=Distil(1.0), checkpoint={"init_from": source})


@pytest.mark.parametrize("changes", [False, True])
def test_testing_the_best_checkpoint_names_a_weight_that_has_changed_since(changes, caplog):
    class Tested(Distil):
        @hookimpl
        def build_dataset(self):
            return INPUTS

    def on_step_end(run):
        if changes and run.step > 2:
            move_unseen(run)

    age = plugin(
        on_step_end=on_step_end,
        derive_metrics=lambda run: {"val/age": run.step} if run.split == "val" else None,
    )
    best = {"metric": "val/age", "mode": "min", "test": True}
    launch("run", age, task=Tested(), checkpoint={"best": best})
    assert ("leaves out teacher.0.weight" in caplog.text) == changes
