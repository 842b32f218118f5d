"""Optimizers that hold another, as the usual SAM does."""

import pytest
import torch

from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, train, weights, whole_weights


class Sam(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside, of whose state its own knows nothing."""

    def __init__(self, parameters, *, assigns=True, shares_state=False):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups, self.assigns = self.base.param_groups, assigns
        if shares_state:
            self.state = self.base.state

    @torch.no_grad()
    def step(self, closure=None):
        before = {p: p.data.clone() for p in self.param_groups[0]["params"]}
        for parameter in before:
            parameter.data += 0.5 * parameter.grad
        torch.enable_grad()(closure)()
        for parameter, kept in before.items():
            if self.assigns:
                parameter.data = kept
            else:
                parameter.data.copy_(kept)
        self.base.step()


def train_sam(folder, *plugins, strategy="ddp", **options):
    sam = plugin(build_optimizer=lambda model: Sam(model.parameters(), **options))
    sections = {
        "run": {"dir": folder},
        "schedule": {"use": "cosine"},
        "plugins": {"checkpoint": {}},
    }
    return train(Regression(), sam, *plugins, steps=6, strategy=strategy, sections=sections)


def paused_and_resumed(**options):
    pause = plugin(on_step_end=lambda run: run.pause("a test") if run.step == 3 else None)
    assert train_sam("paused", pause, **options).step == 3
    return train_sam("paused", pause, **options)


@pytest.mark.parametrize("shares_state", [False, True])
def test_the_inner_optimizer_resumes_and_still_follows_the_schedule(shares_state):
    whole = train_sam("whole", shares_state=shares_state)
    assert torch.equal(weights(paused_and_resumed(shares_state=shares_state)), weights(whole))


def test_on_shards_too():
    options = {"strategy": "fsdp", "assigns": False}
    [whole, resumed], _ = on_ranks(
        2,
        lambda: [
            whole_weights(train_sam("whole", **options)),
            whole_weights(paused_and_resumed(**options)),
        ],
    )
    assert torch.equal(whole, resumed)
    torch.testing.assert_close(whole, weights(train_sam("alone")), atol=1e-5, rtol=0)


def test_an_assignment_that_shards_would_ignore_is_refused():
    outcomes = outcomes_on_ranks(2, lambda: train_sam("run", strategy="fsdp"))
    assert any("Write p.data.copy_(x)" in outcome.trace for outcome in outcomes)


class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.9)
            parameter.grad.clamp_(-0.1, 0.1)
        return super().step(closure)


class Descent(torch.optim.SGD):
    """It stands for an optimizer that is not torch's own."""

    def step(self, closure=None):
        if closure is not None:
            closure()
        super().step()


class Clipping(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.base = Descent(parameters, lr)
        super().__init__(self.base.param_groups, {})

    def step(self, closure=None):
        if closure is not None:
            closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.data.clamp_(-0.1, 0.1)
        return self.base.step(closure)


@pytest.mark.parametrize("cls", [Decaying, Clipping])
def test_an_optimizer_that_hands_its_closure_on_trains_as_with_none(cls):
    built = plugin(build_optimizer=lambda model: cls(model.parameters(), lr=0.1))
    bare = plugin(optimizer_step=lambda run: run.optimizers[0].step())
    expected = train(Regression(), built, bare, steps=5, sections={"run": {"dir": "bare"}})
    assert torch.equal(weights(train(Regression(), built, steps=5)), weights(expected))


def test_lbfgs_inside_a_wrapper_still_gets_new_gradients():
    class Passing(torch.optim.LBFGS):
        def step(self, closure=None):
            return super().step(closure)

    def trained(cls):
        built = plugin(build_optimizer=lambda model: cls(model.parameters(), 0.1, max_iter=3))
        return weights(train(Regression(), built, steps=4, sections={"run": {"dir": cls.__name__}}))

    assert torch.equal(trained(Passing), trained(torch.optim.LBFGS))
