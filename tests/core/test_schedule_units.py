"""Schedules that count epochs, and a warm-up that is a share of the run."""

import os
import signal

import pytest
import torch
from torch.optim import lr_scheduler

import hookloop
from algorithms import BATCH, Algorithm
from hookloop import ConfigError, hookimpl
from processes import in_a_process, on_ranks
from support import plugin, rows, train, weights

EPOCH = 5
TORCH = "torch.optim.lr_scheduler:"
STEP_LR = {"use": f"{TORCH}StepLR", "step_size": 1, "gamma": 0.7}


def scheduled(schedule, *plugins, folder="run", task=None, **options):
    sections = {
        "run": {"dir": folder},
        "optimizer": {"use": "sgd", "lr": 0.1},
        "schedule": schedule,
        "plugins": {"checkpoint": {"every": 1, "keep": 1, "background": False}},
    }
    options = {"batch_size": BATCH, "log_every": 1} | options
    return train(task or Algorithm(), *plugins, sections=sections, **options)


def rates(run):
    return [row["train/lr"] for row in rows(run)]


def rates_of_a_script(make_scheduler, epochs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler, found = make_scheduler(optimizer), []
    for _ in range(epochs):
        found += [optimizer.param_groups[0]["lr"]] * EPOCH
        optimizer.step()
        scheduler.step()
    return found


def step_lr(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.7)


@pytest.mark.parametrize("length", [{"epochs": 4}, {"steps": 18}])
@pytest.mark.parametrize(
    ("schedule", "of_a_script"),
    [
        (STEP_LR, step_lr),
        ({"use": "cosine"}, lambda each: lr_scheduler.CosineAnnealingLR(each, 4)),
        ({"warmup_steps": 2}, lambda each: lr_scheduler.LinearLR(each, 0.5, 1, 1)),
        (
            {"use": f"{TORCH}OneCycleLR", "max_lr": 0.1},
            lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=4),
        ),
    ],
)
def test_the_rates_are_those_of_a_script(schedule, of_a_script, length, caplog):
    run = scheduled(schedule | {"interval": "epoch"}, **length)
    assert rates(run) == pytest.approx(rates_of_a_script(of_a_script, 4)[: length.get("steps")])
    assert "WARNING" not in caplog.text


def test_it_holds_for_a_plugins_scheduler_and_on_two_ranks(caplog):
    def job(folder):
        own = plugin(build_scheduler=step_lr)
        return rates(scheduled({"interval": "epoch"}, own, folder=folder, epochs=3))

    assert job("one") == on_ranks(2, lambda: job("two"))[0] == rates_of_a_script(step_lr, 3)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("schedule", [STEP_LR, {"use": "linear", "warmup_ratio": 0.5}])
@pytest.mark.parametrize(("event", "step"), [("on_gradients", 7), ("on_epoch_start", 10)])
def test_a_kill_changes_no_bit(schedule, event, step):
    def launch(folder, *plugins):
        return scheduled(schedule | {"interval": "epoch"}, *plugins, folder=folder, epochs=3)

    kill = plugin(**{event: lambda run: run.step == step and os.kill(os.getpid(), signal.SIGKILL)})
    assert in_a_process(lambda: launch("run", kill)).code == -signal.SIGKILL
    resumed, whole = launch("run"), launch("whole")
    assert torch.equal(weights(resumed), weights(whole))
    assert rows(resumed) == rows(whole)


@pytest.mark.parametrize("schedule", [STEP_LR, {"use": "cosine"}])
@pytest.mark.parametrize("first", [7, 10])
def test_a_longer_run_has_the_rates_of_one_that_always_was(schedule, first):
    schedule = schedule | {"interval": "epoch"}
    scheduled(schedule, steps=first)
    longer, whole = scheduled(schedule, steps=20), scheduled(schedule, folder="whole", steps=20)
    assert rates(longer)[first:] == rates(whole)[first:]


def test_another_interval_is_changed_maths_and_lays_the_schedule_out_anew():
    scheduled(STEP_LR, steps=7)
    overrides = ["schedule.interval=epoch", "train.steps=15"]
    with pytest.raises(ConfigError, match=r'schedule.interval: .* -> "epoch"   \(maths\)'):
        hookloop.train("run", task=Algorithm(), overrides=overrides)
    run = hookloop.train("run", task=Algorithm(), overrides=overrides, accept_changes=True)
    assert rates(run)[7:] == rates_of_a_script(step_lr, 3)[7:]


def test_to_spell_out_the_default_interval_changes_nothing():
    scheduled(STEP_LR, steps=2)
    assert scheduled(STEP_LR | {"interval": "step"}, steps=3).step == 3
    assert scheduled(STEP_LR, steps=4).step == 4


def halving(step, total_steps, interval: int = 1):
    return 0.5 ** (step // interval)


def test_a_schedule_keeps_an_option_of_its_own_by_that_name():
    run = scheduled({"use": f"{__file__}:halving", "interval": 2}, steps=4)
    assert rates(run) == [0.1, 0.1, 0.05, 0.05]


@pytest.mark.parametrize(
    ("schedule", "warns"),
    [
        (STEP_LR, True),
        (STEP_LR | {"interval": "step"}, False),
        (STEP_LR | {"step_size": 30}, False),
        ({"use": f"{TORCH}CosineAnnealingLR", "T_max": 3}, True),
        ({"use": f"{TORCH}CosineAnnealingLR", "T_max": 135}, False),
        ({"use": f"{TORCH}MultiStepLR", "milestones": [1, 2]}, True),
        ({"use": f"{TORCH}MultiStepLR", "milestones": [45, 90]}, False),
    ],
)
def test_numbers_that_were_meant_for_epochs_get_a_warning(schedule, warns, caplog):
    scheduled(schedule, plugin(on_step_end=lambda run: run.stop("seen")), epochs=3, batch_size=1)
    assert ("set schedule.interval to epoch" in caplog.text) == warns


@pytest.mark.parametrize("use", ["constant", "cosine", "wsd"])
@pytest.mark.parametrize(("ratio", "steps"), [(0.28, 7), (0.1, 3)])
def test_a_share_of_the_run_is_so_many_steps(use, ratio, steps):
    def rates_with(**warmup):
        sections = {"run": {"dir": next(iter(warmup))}, "schedule": {"use": use, **warmup}}
        return rates(train(sections=sections, steps=25, log_every=1))

    assert rates_with(warmup_ratio=ratio) == rates_with(warmup_steps=steps)


class Stream(Algorithm):
    @hookimpl
    def build_dataset(self, split):
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(Algorithm().build_dataset("train"))

        return Endless() if split == "train" else None


def test_a_stream_needs_no_length_for_a_schedule_over_its_epochs():
    run = scheduled({"use": "linear", "interval": "epoch"}, task=Stream(), epochs=2)
    assert rates(run) == [0.1] * EPOCH + [0.05] * EPOCH


@pytest.mark.parametrize(
    ("schedule", "length", "message"),
    [
        ({"warmup_ratio": 0.1}, {"epochs": 1}, "Set train.steps"),
        ({"use": "cosine", "interval": "epoch"}, {"steps": 5}, "Set train.epochs"),
        ({"warmup_steps": 100, "interval": "epoch"}, {"epochs": 3}, "this counts epochs"),
        ({"warmup_ratio": 0.1, "warmup_steps": 2}, {"steps": 5}, "Leave one out"),
        ({"warmup_ratio": 10}, {"steps": 5}, "warmup_ratio"),
        ({"interval": "batch"}, {"steps": 5}, "schedule.interval.*epoch"),
    ],
)
def test_mistakes_are_named(schedule, length, message):
    with pytest.raises(ConfigError, match=message):
        scheduled(schedule, task=Stream(), **length)
