"""Steps that go past Lightning's wrapper of the optimizer are left alone, and are warned of."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lit import fit, loader, logged, run_it
from processes import on_ranks
from support import plugin, weights


class Unwrapped(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.layer, self.announced = False, nn.Linear(4, 1), 0

    def go_backward(self, batch):
        self.zero_grad()
        self.manual_backward(loss := (self.layer(batch[0]).flatten() - batch[1]).square().mean())
        self.log("last", loss)
        return loss

    def training_step(self, batch):
        self.go_backward(batch)
        self.optimizers(use_pl_optimizer=False).step()
        self.lr_schedulers().step()

    def on_before_optimizer_step(self, optimizer):
        self.announced += 1

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class WithClosure(Unwrapped):
    def training_step(self, batch):
        self.kept.step(lambda: self.go_backward(batch))

    def configure_optimizers(self):
        self.kept = torch.optim.LBFGS(self.parameters(), 0.5, max_iter=2)
        return self.kept


class InTwoHalves(torch.optim.Optimizer):
    """SAM, whose second half steps the optimizer inside."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)

    @torch.no_grad()
    def climb(self):
        self.before = [(p, p.clone()) for p in self.param_groups[0]["params"]]
        for parameter, _ in self.before:
            parameter += 0.1 * parameter.grad

    @torch.no_grad()
    def descend(self):
        for parameter, kept in vars(self).pop("before"):
            parameter.copy_(kept)
        self.inner.step()

    def step(self, closure=None):
        raise NotImplementedError


class Sharp(Unwrapped):
    def training_step(self, batch):
        self.go_backward(batch)
        self.optimizers().optimizer.climb()
        self.go_backward(batch)
        self.optimizers().optimizer.descend()

    def configure_optimizers(self):
        return InTwoHalves(self.parameters())


class Wrapped(Unwrapped):
    def training_step(self, batch):
        self.go_backward([batch[0] + 1, batch[1]])
        self.go_backward(batch)
        self.optimizers().step()


@pytest.mark.parametrize("module", [Unwrapped, WithClosure, Sharp])
def test_they_train_as_in_lightning_with_one_warning(module, caplog):
    ours, theirs = module(), module()
    run_it(ours, train=loader(22, 4))
    trainer = fit(theirs, loader(22, 4))
    assert torch.equal(weights(ours), weights(theirs))
    assert (ours.global_step, ours.announced) == (trainer.global_step, theirs.announced)
    assert caplog.text.count("call the step of what self.optimizers() returns") == 1


def test_a_wrapped_step_has_no_warning_and_shows_the_loss_of_its_own_gradient(caplog):
    run = run_it(Wrapped(), train=loader(22, 4))
    assert run.metrics["train/loss"] == logged(run.model)["last"]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("module", [Unwrapped, Sharp])
def test_two_ranks_resume_and_match_one(module):
    def job():
        pause = plugin(on_step_end=lambda run: run.step == 3 and run.pause("a test"))
        options = {"train": loader(25, 4), "sections": {"plugins": {"checkpoint": {}}}}
        run_it(module(), pause, **options)
        return weights(run_it(module(), **options))

    alone = weights(run_it(module(), train=loader(25, 8), folder="alone"))
    for found in on_ranks(2, job):
        torch.testing.assert_close(found, alone, atol=1e-5, rtol=0)
