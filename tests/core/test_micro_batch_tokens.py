"""Batches that are sized in tokens."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import hookloop
from hookloop import ConfigError, Mean, hookimpl
from processes import on_ranks
from support import plugin, rows, train, weights, whole_weights

SGD = {"optimizer": {"use": "sgd", "lr": 0.1}}


class Sequences(list):
    def sample_lengths(self, indices):
        return [len(self[index]) for index in indices]


def sequences(seed=0, count=23):
    draws = random.Random(seed)
    lengths = [1 + int(draws.lognormvariate(1.5, 0.9)) for _ in range(count)]
    return Sequences(torch.arange(1.0, n + 1) / (n + i) for i, n in enumerate(lengths))


class Padded:
    def __init__(self, data, val=None, dropout=0.0):
        self.data, self.dropout = {"train": data, "val": val, "predict": val}, dropout

    @hookimpl
    def build_dataset(self, split):
        return self.data.get(split)

    @hookimpl
    def build_collate(self):
        return lambda samples: pad_sequence(samples, batch_first=True)

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Dropout(self.dropout), nn.Linear(4, 1))

    @hookimpl
    def compute_loss(self, model, batch):
        tokens = batch[batch > 0][:, None]
        return Mean((model(tokens) - tokens**2).square().mean(), len(tokens))

    @hookimpl
    def predict_batch(self, batch):
        return (batch > 0).sum(1)


def watched(task, **options):
    """The run, and each step's batches as their indices and shapes."""
    steps = []
    watch = plugin(
        on_step_start=lambda: steps.append([]),
        on_batch_start=lambda run, batch: steps[-1].append((run.batch_indices, batch.shape)),
    )
    return train(task, watch, **options), steps


@pytest.mark.parametrize("seed", range(4))
def test_steps_keep_their_samples_and_batches_keep_the_limits(seed):
    data, limit, most = sequences(seed), 10 + 9 * seed, [None, 3][seed % 2]
    options = {"epochs": 2, "batch_size": 10, "workers": int(seed == 3)}
    whole, expected = watched(Padded(data, data), sections=SGD | {"run": {"dir": "a"}}, **options)
    cut, steps = watched(
        Padded(data, data), sections=SGD, micro_batch_tokens=limit, micro_batch_size=most, **options
    )
    for batches, [(indices, _)] in zip(steps, expected, strict=True):
        order = [index for each, _ in batches for index in each]
        assert sorted(order) == sorted(indices)
        assert data.sample_lengths(order) == sorted(data.sample_lengths(order), reverse=True)
        assert all(n == 1 or (n * width <= limit and n <= (most or n)) for _, (n, width) in batches)
        assert all((n + 1) * width > limit or n == most for _, (n, width) in batches[:-1])
    torch.testing.assert_close(weights(cut), weights(whole))
    assert cut.metrics["val/loss"] == pytest.approx(whole.metrics["val/loss"], rel=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_with_unequal_numbers_of_batches_train_as_one_does(strategy):
    data, options = sequences(1, 21), {"epochs": 2, "batch_size": 10, "micro_batch_tokens": 14}
    alone = train(Padded(data, data), sections=SGD | {"run": {"dir": "a"}}, **options)

    def on_a_rank():
        run, steps = watched(Padded(data, data), sections=SGD, strategy=strategy, **options)
        own = [sum(indices is not None for indices, _ in batches) for batches in steps]
        return whole_weights(run), run.metrics["val/loss"], own

    first, second = on_ranks(2, on_a_rank)
    assert first[2][:2] != second[2][:2]
    assert (first[2][2], second[2][2]) == (1, 0)  # The epoch's last step has one sample.
    torch.testing.assert_close(first[0], weights(alone))
    assert first[1] == pytest.approx(alone.metrics["val/loss"], rel=1e-5)


def test_it_resumes_exactly():
    def launch(folder, *plugins):
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}}}
        options = {"epochs": 2, "batch_size": 6, "micro_batch_tokens": 16, "log_every": 1}
        return train(Padded(sequences(), dropout=0.5), *plugins, sections=sections, **options)

    launch("broken", plugin(on_step_end=lambda run: run.step == 5 and run.pause("the test")))
    resumed, unbroken = launch("broken"), launch("unbroken")
    assert torch.equal(weights(resumed), weights(unbroken))
    assert [row["train/loss"] for row in rows(resumed)] == [r["train/loss"] for r in rows(unbroken)]


def test_an_evaluation_keeps_its_order_and_gives_each_batch_its_own_draws():
    data, seen = sequences(), []
    watch = plugin(
        on_eval_batch_start=lambda run, batch: seen.append(
            (run.batch_indices, run.batch_seed, batch)
        )
    )
    options = {"steps": 1, "batch_size": 8, "micro_batch_tokens": 20}
    run = train(Padded(data, data), watch, **options)
    assert [index for indices, _, _ in seen for index in indices] == list(range(23))
    assert len({seed for _, seed, _ in seen}) == len(seen) > 3
    assert all(len(batch) == 1 or batch.numel() <= 20 for _, _, batch in seen)
    state = {"model": run.model.state_dict()}
    predicted = hookloop.predict({"train": options}, state, task=Padded(data, data))
    assert list(predicted) == data.sample_lengths(range(23))


class Halves(Sequences):
    def sample_lengths(self, indices):
        return [0.5] * len(indices)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Padded(list(sequences())), {}, "sample_lengths.*train.micro_batch_size"),
        (Padded(DataLoader(sequences())), {}, "needs the lengths of the 'train' samples"),
        (Padded(sequences(), list(sequences())), {}, "'val' samples.*eval.batch_size"),
        (Padded(Halves(sequences())), {}, "one whole number for each"),
        (Padded(sequences()), {"micro_batch_size": "auto"}, "Choose one of the two"),
    ],
)
def test_what_it_cannot_size_is_refused(task, options, message):
    with pytest.raises(ConfigError, match=message):
        train(task, steps=1, micro_batch_tokens=16, **options)
