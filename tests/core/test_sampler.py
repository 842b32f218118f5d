"""An epoch's order from `build_sampler`."""

import math

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)

import hookloop
from hookloop import ConfigError, hookimpl
from killing import assert_resumes_after_a_kill
from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, rows, train, weights, whole_weights

INPUTS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.square().sum(1, keepdim=True))
COSINE = {"optimizer": {"use": "sgd", "lr": 0.05}, "schedule": "cosine"}


@attrs.define
class HardestFirst:
    """Each epoch has the 13 samples with the largest errors, and so four steps and not five."""

    @hookimpl
    def build_dataset(self, split):
        return DATA if split == "train" else None

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    @hookimpl
    def build_sampler(self, run):
        return self.order(run.model)

    @torch.no_grad()
    def order(self, model):
        return (model(INPUTS) - DATA.tensors[1]).abs().flatten().topk(13).indices

    @hookimpl
    def compute_loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def plain_loop(self):
        torch.manual_seed(0)
        model = self.build_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        for _ in range(3):
            for batch in DataLoader(DATA, 4, sampler=self.order(model).tolist()):
                optimizer.zero_grad()
                self.compute_loss(model, batch).backward()
                optimizer.step()
                scheduler.step()
        return weights(model)


def own_cosine(run, optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, run.total_steps)


@pytest.mark.parametrize(
    ("options", "plugins"),
    [
        ({}, []),
        ({"micro_batch_size": 3, "workers": 1}, []),
        ({}, [plugin(build_scheduler=own_cosine)]),
    ],
)
def test_it_matches_a_plain_loop(options, plugins, caplog):
    sections = {"optimizer": COSINE["optimizer"]} if plugins else COSINE
    run = train(HardestFirst(), *plugins, epochs=3, sections=sections, **options)
    assert run.step == run.total_steps == 12
    torch.testing.assert_close(weights(run), HardestFirst().plain_loop(), atol=1e-5, rtol=0)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks_too(strategy):
    options = {"epochs": 3, "sections": COSINE, "strategy": strategy, "micro_batch_size": 1}
    for found in on_ranks(2, lambda: whole_weights(train(HardestFirst(), **options))):
        torch.testing.assert_close(found, HardestFirst().plain_loop(), atol=1e-5, rtol=0)


def saving(folder, every):
    checkpoint = {"every": every, "background": False}
    return {**COSINE, "run": {"dir": folder}, "plugins": {"checkpoint": checkpoint}}


@pytest.mark.parametrize("every", [6, 4], ids=["inside an epoch", "between two"])
def test_a_kill_changes_no_bit(every):
    def launch(folder, *plugins):
        return train(HardestFirst(), *plugins, epochs=3, sections=saving(folder, every))

    assert_resumes_after_a_kill(launch, step=7)


def test_a_resume_with_another_batch_size_counts_by_the_sampler():
    pause = plugin(on_epoch_end=lambda run: run.pause("enough"))
    train(HardestFirst(), pause, epochs=3, sections=saving("run", 100))
    config = {"train": {"device": "cpu", "epochs": 3, "batch_size": 7}, **saving("run", 100)}
    run = hookloop.train(config, task=HardestFirst(), accept_changes=True)
    assert run.step == run.total_steps == 4 + 2 + 2


def orders_of(build_sampler, **options):
    orders = []
    note = plugin(
        on_epoch_start=lambda: orders.append([]),
        on_batch_start=lambda run: orders[-1].extend(run.batch_indices),
    )
    train(Regression(), plugin(build_sampler=build_sampler), note, **{"epochs": 2, **options})
    return orders


def test_it_is_asked_once_an_epoch_and_none_is_the_default_order():
    asked = []

    def build_sampler(run):
        asked.append(run.epoch)
        return (index for index in np.array([3, 3, 0])) if run.epoch == 0 else None

    assert orders_of(build_sampler) == [[3, 3, 0], orders_of(lambda: None)[1]]
    assert asked == [0, 1]


def test_torchs_samplers_draw_anew_for_each_epoch():
    def balanced(dataset):
        return WeightedRandomSampler([1.0, 1.0] + [0.0] * (len(dataset) - 2), 48)

    first, second = orders_of(balanced, batch_size=24, drop_last=True)
    assert (len(first), set(first)) == (48, {0, 1})
    assert first != second
    assert orders_of(balanced, batch_size=24, drop_last=True) == [first, second]
    first, second = orders_of(lambda dataset: DistributedSampler(dataset, 1, 0))
    assert first != second


def test_the_first_rate_follows_the_samplers_length():
    sections = {"optimizer": {"lr": 1.0}, "schedule": {"use": "wsd", "decay_steps": 4}}
    short = plugin(build_sampler=lambda: range(8))
    run = train(Regression(), short, epochs=1, log_every=1, sections=sections)
    assert [row["train/lr"] for row in rows(run) if "train/lr" in row] == [0.5, 0.25]


def test_an_early_question_leaves_a_plugins_state_as_it_was():
    @attrs.define
    class Stages:
        stage: int = 0

        @hookimpl
        def on_train_start(self, run):
            assert run.total_steps == 2

        @hookimpl
        def build_sampler(self):
            self.stage += 1
            return [self.stage]

        def state_dict(self):
            return {"stage": self.stage}

        def load_state_dict(self, state):
            self.stage = state["stage"]

    train(Regression(), stages := Stages(), epochs=2)
    assert stages.stage == 2


def test_a_sampler_that_cannot_answer_early_gets_a_warning(caplog):
    known = {}
    late = plugin(
        on_epoch_start=lambda: known.update(order=[1, 2]),
        build_sampler=lambda: known["order"],
        build_scheduler=own_cosine,
    )
    assert train(Regression(), late, epochs=2).total_steps == 2
    assert "has 2 steps by its sampler, but run.total_steps was 10" in caplog.text


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ([0, 20], "index 20 at place 1"),
        ([-1], "index -1 at place 0"),
        ([[0, 1], [2, 3]], r"gave \[0, 1\], which is no index"),
        ([0.0, math.pi], "gave 0.0"),
        (torch.ones(3), "which is no index"),
        ([torch.ones(())], "which is no index"),
        (torch.ones(20, dtype=torch.bool), "which is no index"),
        (5, "returned 5"),
        ([], "0 samples, too few for a step"),
    ],
)
def test_bad_indices_are_refused(sampler, message):
    with pytest.raises(ConfigError, match=message):
        orders_of(lambda: sampler)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize("data", [Streamed(), DataLoader(DATA, 4)])
def test_a_stream_or_a_loader_takes_no_sampler(data):
    task = hookloop.Task(model=nn.Linear(3, 1), train=data, loss=nn.MSELoss())
    with pytest.raises(ConfigError, match="needs an indexable dataset"):
        train(task, plugin(build_sampler=lambda: [0]), steps=1)
    assert train(task, plugin(build_sampler=lambda: None), steps=1).step == 1


def test_ranks_that_disagree_are_refused(capfd):
    outcomes = outcomes_on_ranks(2, lambda: orders_of(lambda dataset: DistributedSampler(dataset)))
    assert all(outcome.code != 0 for outcome in outcomes)
    assert "different orders for epoch 0" in repr(outcomes) + capfd.readouterr().err


def test_a_plain_method_of_that_name_is_no_hook():
    class Older(Regression):
        def build_sampler(self):
            raise AssertionError

    assert train(Older(), epochs=1).step == 5
