"""A task that goes backward and steps from inside `compute_loss`."""

import os
import signal
from functools import partial

import pytest
import torch
from torch import nn

from hookloop import ConfigError, hookimpl
from killing import assert_resumes_after_a_kill
from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, rows, weights, whole_weights
from support import train as train_tiny

BATCH, STEPS = 6, 7
DATA = torch.randn(19, 3, generator=torch.Generator().manual_seed(0))  # The last step has one.
train = partial(train_tiny, steps=STEPS, batch_size=BATCH, shuffle=False)


class Duel:
    """A critic that steps each time, and a generator that adds up three steps' gradients."""

    manual_optimization = True

    @hookimpl
    def build_dataset(self, split):
        return DATA if split == "train" else None

    @hookimpl
    def build_model(self):
        return nn.ModuleDict({"generator": nn.Linear(3, 3), "critic": nn.Linear(3, 1)})

    @hookimpl
    def build_optimizer(self, model):
        return {name: torch.optim.SGD(p.parameters(), 0.1, 0.9) for name, p in model.items()}

    @hookimpl
    def compute_loss(self, run, model, batch):
        self.play(model, batch, run.step, run.backward, run.apply_gradients)

    def play(self, model, batch, step, backward, apply):
        generator, critic = model["generator"], model["critic"]
        fake = generator(batch)
        critic.zero_grad()
        backward((critic(fake.detach()).tanh() - critic(batch).tanh()).mean())
        nn.utils.clip_grad_norm_(critic.parameters(), 0.3)
        apply("critic")
        backward(-critic(fake).tanh().mean())
        if step % 3 == 2:
            apply("generator")
            generator.zero_grad()

    def plain_loop(self):
        torch.manual_seed(0)
        optimizers = self.build_optimizer(model := self.build_model())
        for step, batch in enumerate([*DATA.split(BATCH) * 2][:STEPS]):
            self.play(model, batch, step, torch.Tensor.backward, lambda n: optimizers[n].step())
        return weights(model)


def test_on_one_rank_it_is_the_plain_loop_bit_for_bit(caplog):
    updates = []
    run = train(Duel(), plugin(on_gradients=lambda update: updates.append(update)), log_every=1)
    assert torch.equal(weights(run), Duel().plain_loop())
    assert updates == ["critic", "critic", "critic", "generator"] * 2 + ["critic"]
    assert ["train/generator/loss" in row for row in rows(run)][:3] == [False, False, True]
    assert run.counters["samples"] == 19 + 18
    assert "WARNING" not in caplog.text


class PlainBackward(Regression):
    manual_optimization = True

    @hookimpl
    def compute_loss(self, run, model, batch):
        if run.split == "train":
            model.zero_grad()
            nn.functional.mse_loss(model(batch[0]).flatten(), batch[1].flatten()).backward()
            run.apply_gradients()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_uneven_ranks_match_the_plain_loop(strategy):
    def job():
        sums = plugin(on_gradients=lambda run: run.all_reduce(1) and None)
        run = train(Duel(), sums, strategy=strategy, batch_size=BATCH)
        return whole_weights(run), run.metrics["train/critic/loss"]

    (first, loss), (second, _) = on_ranks(2, job)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, Duel().plain_loop(), atol=1e-6, rtol=0)
    alone = train(Duel(), sections={"run": {"dir": "alone"}})
    assert loss == pytest.approx(alone.metrics["train/critic/loss"], abs=1e-6)


def test_a_gradient_from_loss_backward_is_averaged_too():
    first, second = on_ranks(2, lambda: weights(train(PlainBackward(), batch_size=5)))
    assert torch.equal(first, second)
    alone = train(PlainBackward(), batch_size=5, sections={"run": {"dir": "alone"}})
    torch.testing.assert_close(first, weights(alone), atol=1e-5, rtol=0)
    assert "train/loss" not in alone.metrics  # Core has not been shown it.


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near(precision):
    class Gentle(Duel):  # Its gradients are small enough for fp16's first scale.
        def play(self, model, batch, step, backward, apply):
            super().play(model, batch, step, lambda loss: backward(loss.float() / 4), apply)

    run = train(Gentle(), precision=precision, steps=2)
    exact = train(Gentle(), steps=2, sections={"run": {"dir": "exact"}})
    assert "skipped_steps" not in run.counters
    torch.testing.assert_close(weights(run), weights(exact), atol=5e-4, rtol=0)
    gradients = [each.model["generator"].weight.grad for each in (run, exact)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


def launch(folder, *plugins, **options):
    sections = {
        "run": {"dir": folder},
        "plugins": {"checkpoint": {"every": 1, "background": False}},
    }
    return train(Duel(), *plugins, sections=sections, **options)


def test_gradients_that_are_being_added_up_survive_a_kill():
    assert_resumes_after_a_kill(launch, step=4)


def test_sharded_ones_too():
    kill = plugin(on_step_start=lambda run: run.step == 4 and os.kill(os.getpid(), signal.SIGKILL))
    outcomes_on_ranks(2, lambda: launch("run", kill, strategy="fsdp"))
    resumed, _ = on_ranks(2, lambda: whole_weights(launch("run", strategy="fsdp")))
    torch.testing.assert_close(resumed, Duel().plain_loop(), atol=1e-6, rtol=0)


def test_a_nan_is_caught_before_the_update():
    def spoil(run):
        batch = yield
        return batch * torch.nan if run.step == 1 else batch

    with pytest.raises(FloatingPointError, match="step 2, update 'critic'"):
        train(Duel(), plugin(fetch_batch=spoil))
    sections = {"run": {"dir": "skips"}}
    run = train(Duel(), plugin(fetch_batch=spoil), skip_nonfinite=1, sections=sections)
    assert weights(run).isfinite().all()
    assert run.counters["skipped_steps"] == 1


def test_the_calls_are_refused_out_of_place():
    with pytest.raises(RuntimeError, match="manual_optimization: ClassVar = True"):
        train(None, plugin(on_batch_end=lambda run: run.apply_gradients()))
    with pytest.raises(RuntimeError, match="only in a training step's compute_loss"):
        train(Duel(), plugin(on_step_end=lambda run: run.apply_gradients()))
    with pytest.raises(ConfigError, match="no place in manual optimization"):
        train(Duel(), plugin(train_step=lambda: None))
