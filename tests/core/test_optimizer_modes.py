"""Optimizers with `train()` and `eval()`, which score other weights than they train from."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hookloop
from algorithms import BATCH, DATA, STEPS, Algorithm, steps
from hookloop import hookimpl
from hookloop_checkpoint import load
from hookloop_checkpoint._commands import export
from processes import in_a_process, on_ranks
from support import plugin, rows, train, weights, whole_weights


class Averaging(torch.optim.Optimizer):
    """Schedule-free SGD. It trains at a point between the iterate and the iterates' mean."""

    def __init__(self, params, lr=0.2):
        super().__init__(params, {"lr": lr, "count": 0})
        self.is_training = False

    def train(self):
        self._move(0.1, training=True)

    def eval(self):
        self._move(1 - 1 / 0.9, training=False)

    @torch.no_grad()
    def _move(self, share, training):
        if training != self.is_training:
            self.is_training = training
            for parameter, state in self.state.items():
                parameter.lerp_(state["iterate"], share)

    @torch.no_grad()
    def step(self):
        assert self.is_training
        for group in self.param_groups:
            group["count"] += 1
            share = 1 / group["count"]
            for p in group["params"]:
                iterate = self.state[p].setdefault("iterate", p.detach().clone())
                p.lerp_(iterate, share).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
                iterate.sub_(p.grad, alpha=group["lr"])


class Averaged(Algorithm):
    @hookimpl
    def build_dataset(self, split):
        return DATA

    @hookimpl
    def build_optimizer(self, model):
        return Averaging(model.parameters())


def plain_loop(length=STEPS):
    torch.manual_seed(0)
    model = (task := Averaged()).build_model()
    optimizer = task.build_optimizer(model)
    optimizer.train()
    for _, batch in list(steps())[:length]:
        optimizer.zero_grad()
        task.compute_loss(model, batch).backward()
        optimizer.step()
    optimizer.eval()
    return model


def loss_of(model):
    return pytest.approx(Averaged().compute_loss(model, DATA[:]).item(), abs=1e-6)


def launch(folder, *plugins, every=3, task=None, **options):
    saving = {"every": every, "keep": "all", "best": {}, "background": False}
    sections = {"run": {"dir": folder}, "eval": {"every": every}, "plugins": {"checkpoint": saving}}
    options = {"steps": STEPS, "batch_size": BATCH, "shuffle": False} | options
    return train(task or Averaged(), *plugins, sections=sections, **options)


def undisturbed():
    return train(Averaged(), steps=STEPS, batch_size=BATCH, shuffle=False)


def test_the_weights_of_eval_mode_are_scored_and_returned(caplog):
    at_end = []
    run = launch("run", plugin(on_train_end=lambda run: at_end.append(weights(run))))
    scores = {row["step"]: row["val/loss"] for row in rows(run) if "val/loss" in row}
    assert scores == {step: loss_of(plain_loop(step)) for step in (3, 6, 9, 10)}
    assert run.metrics["test/loss"] == scores[10]
    torch.testing.assert_close(weights(run), weights(plain_loop()), atol=1e-6, rtol=0)
    assert torch.equal(at_end[0], weights(run))
    assert not list(run.dir.glob("checkpoints/*/final"))
    assert "WARNING" not in caplog.text
    assert torch.equal(weights(launch("run")), weights(run))


def test_validating_and_saving_change_no_bit():
    assert torch.equal(weights(launch("run", every=1)), weights(undisturbed()))


@pytest.mark.parametrize("which", ["best", "last", 6])
def test_what_is_loaded_evaluated_and_exported_is_what_was_scored(which):
    seen = {}
    note = plugin(on_eval_start=lambda run: seen.update({run.step: weights(run)}))
    scores = {row["step"]: row.get("val/loss") for row in rows(launch("run", note))}
    state = load("run", which)
    export(["run", "--checkpoint", str(which), "-o", "weights.safetensors"])
    model = Averaged().build_model()
    model.load_state_dict(load_file("weights.safetensors"))
    assert torch.equal(weights(model), seen[state["step"]])
    assert hookloop.evaluate("run", state, task=Averaged())["val/loss"] == scores[state["step"]]


def test_the_best_checkpoint_is_tested_with_the_weights_that_were_validated():
    sections = {"eval": {"every": 1}, "plugins": {"checkpoint": {"best": {"test": True}}}}

    def climb(run):
        for parameter in run.model.parameters() if run.step >= 2 else ():
            parameter.grad.mul_(-10)

    run = train(
        Averaged(), plugin(on_gradients=climb), sections=sections, steps=4, batch_size=len(DATA)
    )
    assert run.metrics["test/loss"] == rows(run)[1]["val/loss"] < run.metrics["val/loss"]


def test_weights_that_on_train_end_sets_are_still_the_final_ones():
    clear = plugin(on_train_end=lambda run: [nn.init.zeros_(p) for p in run.model.parameters()])
    run = launch("run", clear)
    assert hookloop.evaluate("run", load("run"), task=Averaged())["val/loss"] == loss_of(run.model)
    assert not weights(launch("run", clear)).any()


def test_a_kill_and_a_longer_run_change_no_bit():
    kill = plugin(on_gradients=lambda run: run.step == 4 and os.kill(os.getpid(), signal.SIGKILL))
    assert in_a_process(lambda: launch("run", kill, steps=7)).code == -signal.SIGKILL
    launch("run", steps=7)
    assert torch.equal(weights(launch("run")), weights(undisturbed()))


@pytest.mark.parametrize(
    ("to_eval", "to_train"), [("on_eval_start", "on_eval_end"), ("on_epoch_end", "on_epoch_start")]
)
def test_a_task_may_still_switch_by_itself(to_eval, to_train):
    own = {
        to_eval: lambda run: run.optimizers and run.optimizers[0].eval(),
        to_train: lambda run: run.optimizers and run.optimizers[0].train(),
    }
    run = launch("run", plugin(**own), every=5)
    torch.testing.assert_close(load("run")["model"], plain_loop().state_dict(), atol=1e-6, rtol=0)
    scores = hookloop.evaluate("run", load("run", 5), task=Averaged(), plugins=[plugin(**own)])
    assert scores["val/loss"] == loss_of(plain_loop(5))
    launch("paused", plugin(**own), every=5, steps=5)
    resumed = launch("paused", plugin(**own), every=5)
    torch.testing.assert_close(weights(resumed), weights(run), atol=1e-6, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks(strategy):
    def job():
        options = {"micro_batch_size": 2, "strategy": strategy, "shard": ["Linear"]}
        launch("run", steps=4, **options)
        return whole_weights(launch("run", **options)), whole_weights(launch("whole", **options))

    (resumed, whole), _ = on_ranks(2, job)
    assert torch.equal(resumed, whole)
    torch.testing.assert_close(whole, weights(plain_loop()), atol=1e-5, rtol=0)
    assert torch.equal(torch.cat([w.flatten() for w in load("run")["model"].values()]), whole)


def test_a_wrapper_that_is_no_optimizer_is_switched_and_scheduled():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self):
            self.inner.step()

    def build_optimizer():
        return Wrapper((yield))

    options = {"sections": {"schedule": "linear"}, "steps": STEPS}
    wrapped = train(Averaged(), plugin(build_optimizer=build_optimizer), **options)
    assert torch.equal(weights(wrapped), weights(train(Averaged(), **options)))
