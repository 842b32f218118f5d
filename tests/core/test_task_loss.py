"""What `Task` passes to a loss function."""

import pickle

import pytest
import torch
from torch import nn

from hookloop import Task, hookimpl
from support import plugin, train


def task_with(loss, kind=Task):
    return kind(model=nn.Linear(2, 1), train=torch.ones(8, 2), loss=loss)


def run_last(model, batch, run):
    run.count("steps_seen", run.step)
    return model(batch).mean()


class AsModule(nn.Module):
    def forward(self, model, batch, run):
        return run_last(model, batch, run)


@pytest.mark.parametrize(
    "loss",
    [
        run_last,
        AsModule(),
        lambda run, net, inputs: run_last(net, inputs, run),
        lambda net, inputs, scale=2, *, run: scale * run_last(net, inputs, run),
    ],
)
def test_a_loss_may_ask_for_run(loss):
    assert train(task_with(loss), steps=4).counters["steps_seen"] == 0 + 1 + 2 + 3


def test_such_a_task_can_be_sent_to_another_process():
    task = pickle.loads(pickle.dumps(task_with(run_last)))
    assert train(task, steps=3).counters["steps_seen"] == 3


def test_a_loss_may_ask_for_the_updates_name():
    names = []

    def loss(model, batch, update):
        names.append(update)
        return model(batch).mean()

    named = plugin(
        build_optimizer=lambda model: {"only": torch.optim.SGD(model.parameters())},
        train_step=lambda run: run.update("only"),
    )
    train(task_with(loss), named, steps=1)
    assert names == ["only"]


def test_parameters_with_a_default_keep_it():
    seen = []

    def loss(model, batch, run=None, update=True, **options):
        seen.append((run, update, options))
        return model(batch).mean()

    train(task_with(loss), steps=1)
    assert seen == [(None, True, {})]
    assert train(task_with(lambda run, update: run(update).mean()), steps=1).step == 1


def test_a_subclass_may_call_the_method_with_two_arguments():
    class Zeroed(Task):
        @hookimpl
        def compute_loss(self, model, batch):
            return 0 * super().compute_loss(model, batch)

    run = train(task_with(lambda model, batch: model(batch).mean(), Zeroed), steps=1)
    assert run.metrics["train/loss"] == 0
