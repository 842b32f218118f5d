"""`best.test`, against an evaluation of the best checkpoint in a launch of its own."""

import pytest
import torch
from torch import nn

import hookloop
from hookloop import hookimpl
from hookloop_checkpoint import load
from processes import on_ranks
from support import Regression, plugin, train, whole_weights


class Shifted(Regression):
    """Trains a parameter outside the model too."""

    def __init__(self):
        super().__init__(test_samples=5)
        self.shift = nn.Parameter(torch.zeros(()))

    @hookimpl
    def build_optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), self.shift], lr=0.02, foreach=False)

    @hookimpl
    def compute_loss(self, run, model, batch):
        loss = nn.functional.mse_loss(model(batch[0]) + self.shift, batch[1])
        return {"loss": loss, "step": run.step}


def run_with(best, folder, *plugins, others=None, **options):
    declared = {"checkpoint": {"best": best}, **(others or {})}
    sections = {"run": {"dir": folder}, "eval": {"every": 2}, "plugins": declared}
    return train(Shifted(), *plugins, steps=6, sections=sections, **options)


@pytest.mark.parametrize(("mode", "step"), [("min", 2), ("max", 6)])
@pytest.mark.parametrize("others", [{}, {"ema": {"decay": 0.8}}], ids=["plain", "ema"])
def test_the_test_split_gets_the_best_weights_and_the_model_keeps_the_last(mode, step, others):
    run = run_with({"metric": "val/step", "mode": mode, "test": True}, "a", others=others)
    plain = run_with({}, "b", others=others)
    assert torch.equal(whole_weights(run), whole_weights(plain))
    assert run.plugins["task"].shift == plain.plugins["task"].shift
    assert load("a", "best")["step"] == step
    for which, scored in [("best", run), ("last", plain)]:
        alone = hookloop.evaluate("a", load("a", which), task=Shifted())
        assert scored.metrics["test/loss"] == alone["test/loss"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_several_ranks(strategy):
    def work(folder):
        run = run_with({"mode": "max", "test": True}, folder, others={"ema": {}}, strategy=strategy)
        return [run.metrics["test/loss"], *whole_weights(run).tolist()]

    assert on_ranks(2, lambda: work("two")) == [pytest.approx(work("one"), abs=1e-5)] * 2


def test_with_no_finite_score_the_last_weights_are_tested(caplog):
    broken = plugin(derive_metrics=lambda run: {"val/x": torch.nan} if run.split == "val" else {})
    run = run_with({"metric": "val/x", "mode": "max", "test": True}, "a", broken)
    assert run.metrics["test/loss"] == run_with({}, "b").metrics["test/loss"]
    assert "gets the last weights" in caplog.text
