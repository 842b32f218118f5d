"""Rates and groups that plugins set by hand, and what a changed run makes of them."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

import hookloop
from hookloop import ConfigError, hookimpl
from support import Regression, plugin, rows, train, weights

COSINE = "{use: 'torch.optim.lr_scheduler:CosineAnnealingLR', T_max: %d}"


def launch(folder, *plugins, steps=8, pause=None, overrides=(), **more):
    config = {
        "run": {"dir": folder},
        "train": {"steps": steps, "batch_size": 4, "log_every": 1, "device": "cpu"},
        "optimizer": {"use": "sgd", "lr": 0.1},
        "plugins": {"checkpoint": {"background": False}},
    }
    pauser = plugin(on_step_end=lambda run: run.pause("test") if run.step == pause else None)
    plugins = [*plugins, pauser]
    return hookloop.train(config, task=Regression(), plugins=plugins, overrides=overrides, **more)


def rates(run, name="train/lr"):
    return [row[name] for row in rows(run) if name in row]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def halve_after(step):
    def on_step_end(run):
        if run.step == step:
            run.optimizers[0].param_groups[0]["lr"] /= 2

    return plugin(on_step_end=on_step_end)


@pytest.mark.parametrize("pause", [None, 3, 4])
def test_with_no_schedule_a_written_rate_holds_across_a_longer_run(pause, caplog):
    launch("run", halve_after(3), steps=5, pause=pause)
    assert rates(launch("run", halve_after(3), steps=6)) == [0.1] * 3 + [0.05] * 3
    assert not warnings_in(caplog)


def test_a_rate_that_is_a_tensor_may_be_written_in_place():
    def build_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=torch.tensor(0.5))

    config = {"train": {"steps": 4, "log_every": 1}}
    plugins = [plugin(build_optimizer=build_optimizer), halve_after(2)]
    assert rates(hookloop.train(config, task=Regression(), plugins=plugins)) == [
        0.5,
        0.5,
        0.25,
        0.25,
    ]


def test_with_a_schedule_a_written_rate_is_warned_of_once_and_resumes_exactly(caplog):
    whole = launch("whole", halve_after(3), halve_after(5), overrides=["schedule=linear"])
    [warning] = warnings_in(caplog)
    assert "run.lr_scale" in warning
    for pause in (3, None):
        run = launch(
            "run", halve_after(3), halve_after(5), pause=pause, overrides=["schedule=linear"]
        )
    assert rates(run) == rates(whole)


def test_a_new_base_rate_and_lr_scale_are_no_mistakes(caplog):
    def on_step_end(run):
        run.lr_scale = 0.5
        run.optimizers[0].param_groups[0].update(initial_lr=0.2, lr=0.2 * (1 - run.step / 8))

    launch("run", plugin(on_step_end=on_step_end), overrides=["schedule=linear"])
    assert not warnings_in(caplog)


class Unfreeze:
    """Adds the first layer after `step` steps, at a tenth of the rate then."""

    def __init__(self, step=4, **settings):
        self.step, self.settings = step, settings

    @hookimpl(wrapper=True)
    def build_model(self):
        model = yield
        model[0].requires_grad_(False)
        return model

    @hookimpl
    def on_step_end(self, run):
        if run.step == self.step:
            [optimizer] = run.optimizers
            group = {"name": "late", "lr": optimizer.param_groups[0]["lr"] / 10, **self.settings}
            optimizer.add_param_group(
                group | {"params": run.model[0].requires_grad_().parameters()}
            )


@pytest.mark.parametrize("schedule", ["constant", "cosine", COSINE % 8])
@pytest.mark.parametrize("pause", [4, 6])
def test_a_group_added_at_a_tenth_stays_there(schedule, pause, caplog):
    overrides = [f"schedule={schedule}"]
    whole = launch("whole", Unfreeze(), overrides=overrides)
    assert rates(whole, "train/lr/late") == pytest.approx([rate / 10 for rate in rates(whole)[4:]])
    launch("run", Unfreeze(), pause=pause, overrides=overrides)
    assert torch.equal(weights(launch("run", Unfreeze(), overrides=overrides)), weights(whole))
    assert not warnings_in(caplog)


def test_a_group_added_in_the_warm_up_is_asked_for_its_base_rate(caplog):
    overrides = ["schedule.warmup_steps=8"]
    run = launch("said", Unfreeze(2, initial_lr=0.01), overrides=overrides)
    assert (rates(run, "train/lr/late")[-1], warnings_in(caplog)) == (0.01, [])
    launch("unsaid", Unfreeze(2), overrides=overrides)
    assert "initial_lr" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["schedule=cosine"], ["schedule=cosine"]),
        ([f"schedule={COSINE % 8}"], [f"schedule={COSINE % 12}"]),
        (["schedule=cosine"], ["schedule=cosine", "optimizer.weight_decay=0.1"]),
        (["schedule=cosine"], ["schedule=cosine", "optimizer={use: adam, lr: 0.1}"]),
    ],
)
def test_a_longer_or_changed_run_keeps_a_group_that_was_added(before, after):
    launch("run", Unfreeze(), overrides=before)
    run = launch("run", Unfreeze(), steps=12, overrides=after, accept_changes=True)
    expected = [0.1 * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(8, 12)]
    assert rates(run)[8:] == pytest.approx(expected)
    assert rates(run, "train/lr/late")[4:] == pytest.approx([rate / 10 for rate in expected])


def linear(optimizer, total):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)


@pytest.mark.parametrize(
    "make",
    [
        linear,
        lambda optimizer, total: lr_scheduler.MultiplicativeLR(optimizer, lambda _: 1 - 1 / total),
        lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total),
        lambda optimizer, total: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), linear(optimizer, total)], [2]
        ),
    ],
)
def test_a_longer_run_has_the_rates_of_one_that_was_always_as_long(make):
    own = plugin(build_scheduler=lambda run, optimizer: make(optimizer, run.total_steps))
    launch("run", own)
    assert rates(launch("run", own, steps=12))[8:] == rates(launch("long", own, steps=12))[8:]


def test_a_parameter_that_was_appended_to_a_group_comes_back():
    def on_step_end(run):
        if run.step == 2:
            run.optimizers[0].param_groups[0]["params"] += (
                run.model[0].requires_grad_().parameters()
            )

    plugins = Unfreeze(step=None), plugin(on_step_end=on_step_end)
    launch("run", *plugins, pause=4)
    assert torch.equal(weights(launch("run", *plugins)), weights(launch("whole", *plugins)))


class ChoosesItsRate(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.fill_(3)


def test_an_optimizer_with_no_rate_trains_and_takes_no_schedule():
    builder = plugin(build_optimizer=lambda model: ChoosesItsRate(model.parameters()))
    for steps in (2, 3):
        run = train(None, builder, steps=steps, sections={"plugins": {"checkpoint": {}}})
    assert weights(run).unique().tolist() == [3]
    sections = {"run": {"dir": "other"}, "schedule": {"use": "cosine"}}
    with pytest.raises(ConfigError, match="chooses its own rate"):
        train(None, builder, steps=2, sections=sections)
