"""`train.micro_batch_size: auto` where one rank alone runs out, against the plain loop."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import IterableDataset

from hookloop import ConfigError
from processes import on_ranks
from scarcity import Scarcity
from support import plugin, train, whole_weights
from tagging import SGD, Tagging, in_steps, plain_loop

PLACES = "fetch", "midway", "forward", "backward"


def fit(folder, *plugins, task=None, sections=None, **options):
    options = {"epochs": 2, "batch_size": 10, "shuffle": False, "shard": ["Block"]} | options
    sections = SGD | {"run": {"dir": folder}} | (sections or {})
    return train(task or Tagging(), *plugins, micro_batch_size="auto", sections=sections, **options)


def expected(epochs=2):
    task = Tagging()
    model, loss = plain_loop(task, in_steps(task.data("train"), 10) * epochs)
    return whole_weights(model), loss


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_rank_runs_out_in_training_and_in_evaluation(strategy):
    def job():
        found = []
        for place in PLACES:
            scarcity = Scarcity(2, place, lambda run: run.rank == 1 and run.step >= 1)
            run = fit(place, scarcity, strategy=strategy)
            found.append((whole_weights(run), dict(run.metrics), scarcity.retries))
        return found

    weights, loss = expected()
    for rank, outcomes in enumerate(on_ranks(2, job)):
        for place, (found, metrics, retries) in zip(PLACES, outcomes, strict=True):
            torch.testing.assert_close(found, weights)
            assert metrics["val/loss"] == pytest.approx(loss, rel=1e-5)
            assert (metrics["count/samples"], metrics["train/micro_batch_size"]) == (42, 2)
            splits = [(1, "train")] + [(6, "val")] * (place != "backward")
            all_retries = [(*split, size) for split in splits for size in (3, 2)]
            assert retries == (all_retries if rank == 1 or strategy == "fsdp" else [])


def test_a_rank_that_retries_alone_says_so(capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # hookloop then shows its own messages.
    on_ranks(2, lambda: fit("run", Scarcity(3, when=lambda run: run.rank == 1), epochs=1).step)
    assert capfd.readouterr().err.count("rank 1 is out of memory at step 1, with 5 samples") == 1


def test_under_fsdp_a_padding_batch_runs_out_and_shrinks_too():
    def job():
        # The third step has one sample, and rank 1 pads with the epoch's first batch of five.
        scarcity = Scarcity(2, when=lambda run: (run.rank, run.step) == (1, 2))
        return whole_weights(fit("run", scarcity, strategy="fsdp")), scarcity.retries

    for found, retries in on_ranks(2, job):
        torch.testing.assert_close(found, expected()[0])
        assert retries == [(2, "train", 3)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_streams_of_unequal_length(strategy):
    samples = Tagging().data("train")
    parts = samples[:13], samples[13:]

    class Part(IterableDataset):
        def __iter__(self):
            return iter(parts[torch.distributed.get_rank()])

    class Streaming(Tagging):
        def data(self, split):
            return Part() if split == "train" else None

    def job():
        scarcity = Scarcity(2, "backward", lambda run: (run.rank, run.step) == (0, 2))
        run = fit("run", scarcity, task=Streaming(), strategy=strategy)
        return whole_weights(run), run.metrics["train/micro_batch_size"]

    steps = [parts[0][at : at + 5] + parts[1][at : at + 5] for at in (0, 5, 10)]
    for found, size in on_ranks(2, job):
        torch.testing.assert_close(found, whole_weights(plain_loop(Tagging(), steps * 2)[0]))
        assert size == 2


class FailingOperation(TorchDispatchMode):
    """Fails operation number `at` of those that make a tensor, wherever in the passes that is."""

    def __init__(self, at):
        super().__init__()
        self.left = at

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        if operation.namespace == "aten" and not operation.is_view:
            self.left -= not operation._schema.is_mutable
            if self.left == 0:
                self.left = -1
                raise torch.OutOfMemoryError("planted")
        return operation(*arguments, **options or {})


def failing_at(at):
    mode = FailingOperation(at)

    def inside(run):
        if run.rank == 0 or run.step != 1:
            return (yield)
        with mode:
            return (yield)

    return plugin(compute_loss=inside, backward=inside)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_any_allocation_in_the_passes_may_fail(strategy):
    def job():
        found = []
        for at in range(1, 1000, 7):
            run = fit(f"at-{at}", failing_at(at), strategy=strategy, epochs=1)
            if run.metrics["train/micro_batch_size"] == 5:
                break
            found.append(whole_weights(run))
        return found

    for outcomes in on_ranks(2, job):
        assert len(outcomes) >= 4
        for found in outcomes:
            torch.testing.assert_close(found, expected(epochs=1)[0])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_rank_resumes_with_its_size(strategy):
    def job():
        def launch(folder, *plugins):
            scarcity = Scarcity(2, when=lambda run: run.rank == 1)
            saving = {"plugins": {"checkpoint": {}}}
            run = fit(folder, scarcity, *plugins, strategy=strategy, sections=saving)
            return whole_weights(run), [each for each in scarcity.retries if each[1] == "train"]

        launch("resumed", plugin(on_step_end=lambda run: run.step == 2 and run.pause("a test")))
        return launch("straight")[0], *launch("resumed")

    for straight, resumed, retries in on_ranks(2, job):
        assert torch.equal(straight, resumed)
        assert retries == []


def test_passes_with_other_collectives_are_refused():
    def job():
        wraps = plugin(parallelize=lambda model: DistributedDataParallel(model))
        with pytest.raises(ConfigError, match="the wrapper that parallelize has returned"):
            fit("wrapped", wraps)
        normed = plugin(parallelize=lambda model: nn.Sequential(model, nn.SyncBatchNorm(3)))
        with pytest.raises(ConfigError, match="as they do in a SyncBatchNorm"):
            fit("normed", normed)

    on_ranks(2, job)
