"""A batch size that rises over the first steps."""

import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import hookloop
from hookloop import ConfigError
from hookloop._data.ramp import Ramp
from killing import assert_resumes_after_a_kill
from processes import on_ranks
from support import plugin, train, weights, whole_weights

INPUTS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))
RAMP = {"start_batch_size": 1, "batch_size": 9, "ramp_steps": 8}
SIZES = [[1, 2, 3, 4, 5, 5], [7, 8, 5], [9, 9, 2]]
COSINE = {"optimizer": {"use": "sgd", "lr": 0.05}, "schedule": "cosine"}


def task_of(data=DATA):
    return hookloop.Task(model=lambda: nn.Linear(3, 1), train=data, loss=nn.MSELoss())


def plain_loop():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for sizes in SIZES:
        for inputs, targets in zip(*(each.split(sizes) for each in DATA.tensors), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
    return weights(model)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2, "workers": 1}])
def test_it_matches_a_plain_loop(options, caplog):
    run = train(task_of(), epochs=3, shuffle=False, sections=COSINE, **RAMP, **options)
    assert run.step == run.total_steps == 12
    torch.testing.assert_close(weights(run), plain_loop(), atol=1e-5, rtol=0)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks_too(strategy):
    options = {"epochs": 3, "shuffle": False, "strategy": strategy, "micro_batch_size": 2, **RAMP}
    for found in on_ranks(2, lambda: whole_weights(train(task_of(), sections=COSINE, **options))):
        torch.testing.assert_close(found, plain_loop(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_the_total_is_the_number_of_steps_that_follow(seed, caplog):
    draw = random.Random(seed).randint
    options = {"start_batch_size": draw(1, 5), "batch_size": draw(5, 11), "ramp_steps": draw(1, 20)}
    options |= {"epochs": draw(1, 5), "drop_last": seed % 2 == 0}
    samplers = [plugin(build_sampler=lambda: range(13))] * (seed % 3 == 0)
    run = train(task_of(), *samplers, sections=COSINE, **options)
    assert run.step == run.total_steps
    assert "WARNING" not in caplog.text


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(DATA.__getitem__, range(worker.id, 20, 2) if worker else range(20))


def sizes_of(task, *plugins, **options):
    sizes = []
    note = plugin(on_batch_start=lambda batch: sizes.append(len(batch[0])))
    train(task, note, *plugins, **RAMP, **options)
    return sizes


def test_streams_and_rollouts_follow_it():
    assert sizes_of(task_of(Stream()), epochs=3) == [size for each in SIZES for size in each]
    assert sizes_of(task_of(Stream()), steps=5, workers=2) == [1, 2, 3, 4, 5]
    rollouts = plugin(build_rollout=lambda size: DATA[:size])
    assert sizes_of(task_of(None), rollouts, steps=10) == [*range(1, 10), 9]


def test_a_spawned_worker_can_be_sent_the_ramp():
    ramp = pickle.loads(pickle.dumps(Ramp(1, 9, 8, lambda: 3)))
    assert ramp.size_at(ramp.steps_done()) == 4


@pytest.mark.parametrize(("data", "workers"), [(DATA, 0), (Stream(), 0), (Stream(), 2)])
def test_a_kill_changes_no_bit(data, workers):
    def launch(folder, *plugins):
        checkpoint = {"every": 7, "background": False}
        sections = {**COSINE, "run": {"dir": folder}, "plugins": {"checkpoint": checkpoint}}
        length = {"epochs": 3} if data is DATA else {"steps": 12}
        return train(task_of(data), *plugins, sections=sections, workers=workers, **length, **RAMP)

    assert_resumes_after_a_kill(launch, step=9)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"ramp_steps": 3}, "go together"),
        (DATA, {**RAMP, "start_batch_size": 10}, "can only rise"),
        (DATA, {**RAMP, "batch_size": 21, "drop_last": True}, "too short"),
        (DataLoader(DATA), RAMP, "loader of your own"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(data, options, message):
    with pytest.raises(ConfigError, match=message):
        train(task_of(data), epochs=1, **options)
