"""A parameter group with an optimizer of its own: Muon for the matrices, AdamW for the rest."""

import os
import signal

import pytest
import torch
from torch import nn

import hookloop
from algorithms import BATCH, CLIP, STEPS, Algorithm, steps
from hookloop import ConfigError, hookimpl
from processes import in_a_process, on_ranks
from support import plugin, rows, train, weights, whole_weights

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")

MUON = {"use": "muon", "ndim": 2, "lr": 0.02}


class InDoubles(Algorithm):
    """Muon rounds to bf16, where float32's last bit would now and then tip a value over."""

    @hookimpl
    def build_model(self):
        return super().build_model().double()

    @hookimpl
    def compute_loss(self, model, batch):
        return super().compute_loss(model, [part.double() for part in batch])


def with_muon(task, *plugins, group=MUON, sections=None, **options):
    optimizer = {"lr": 0.01, "betas": [0.8, 0.9], "groups": {"matrices": group}}
    sections = {"optimizer": optimizer, "schedule": "linear", **(sections or {})}
    options = {"steps": STEPS, "batch_size": BATCH, "clip_norm": CLIP, "shuffle": False} | options
    return train(task, *plugins, sections=sections, **options)


def plain_loop():
    torch.manual_seed(0)
    model = (task := InDoubles()).build_model()
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02),
        torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2], 0.01, (0.8, 0.9)),
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, STEPS) for each in optimizers]
    for _, batch in steps():
        model.zero_grad()
        task.compute_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for each in (*optimizers, *schedulers):
            each.step()
    return weights(model)


@pytest.mark.parametrize("size", [9, 4])
def test_it_matches_a_plain_loop_and_logs_both_rates(size, caplog):
    run = with_muon(InDoubles(), micro_batch_size=size)
    torch.testing.assert_close(weights(run), plain_loop(), atol=1e-5, rtol=0)
    assert run.metrics["train/lr"] == pytest.approx(0.001)
    assert run.metrics["train/lr/matrices"] == pytest.approx(0.002)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks_too_and_across_a_pause(strategy):
    def launch(folder, *plugins):
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}}}
        options = {"micro_batch_size": 2, "strategy": strategy, "shard": ["Linear"]}
        return whole_weights(with_muon(InDoubles(), *plugins, sections=sections, **options))

    def job():
        launch("run", plugin(on_step_end=lambda run: run.step == 4 and run.pause("for the test")))
        return launch("run"), launch("whole")

    (resumed, whole), (other, _) = on_ranks(2, job)
    assert torch.equal(resumed, whole)
    assert torch.equal(resumed, other)
    torch.testing.assert_close(whole, plain_loop(), atol=1e-5, rtol=0)


def test_a_kill_changes_no_bit():
    def launch(folder, *plugins):
        saving = {"checkpoint": {"every": 3, "background": False}}
        sections = {"run": {"dir": folder}, "plugins": saving}
        return with_muon(Algorithm(0.2), *plugins, sections=sections, micro_batch_size=4)

    kill = plugin(on_gradients=lambda run: run.step == 7 and os.kill(os.getpid(), signal.SIGKILL))
    assert in_a_process(lambda: launch("run", kill)).code == -signal.SIGKILL
    resumed, whole = launch("run"), launch("whole")
    assert torch.equal(weights(resumed), weights(whole))
    assert rows(resumed) == rows(whole)
    again = hookloop.train("whole/config.yaml", task=Algorithm(0.2), overrides=["run.dir=again"])
    assert torch.equal(weights(again), weights(whole))


def test_ndim_sees_the_shape_that_a_lazy_module_will_have():
    class Lazy(Algorithm):
        @hookimpl
        def build_model(self):
            return nn.LazyLinear(1)

    _, muon = with_muon(Lazy(), steps=1).optimizers
    assert [p.shape for p in muon.param_groups[0]["params"]] == [(1, 3)]


def test_a_group_may_take_every_parameter():
    run = with_muon(Algorithm(), group={"use": "sgd", "match": "*"}, steps=1)
    assert [type(each) for each in run.optimizers] == [torch.optim.SGD]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (MUON | {"betas": [0.9, 0.9]}, "groups.matrices.*unknown option 'betas'"),
        (MUON | {"lr": -1}, "Muon refuses these options"),
        (MUON | {"ndim": 3}, "no parameter that it matches has ndim 3"),
        ({"use": "muon", "match": "*"}, "Give it the matrices alone"),
        ({"use": "muon"}, "a group needs a pattern"),
    ],
)
def test_mistakes_are_named(group, message):
    with pytest.raises(ConfigError, match=message):
        with_muon(Algorithm(), group=group)
