"""A module on several ranks, against one rank with as large a step."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

import hookloop
from hookloop_lightning import LightningTask
from lit import Classifier, Gan, fit, loader, logged, run_it, samples
from processes import on_ranks, outcomes_on_ranks
from support import plugin, weights, whole_weights


def job(module, size, *plugins, folder="run", count=25, sections=(), **options):
    """With 25 samples in steps of 8, the last step has one, so that a rank gets padding."""
    data = {"train": loader(count, size, shuffle=True)}
    if module is not Gan:
        data |= {"val": loader(101, size + 1, seed=1), "test": loader(1, size, seed=2)}
    run = run_it(
        module(), *plugins, folder=folder, train_options=options, sections=sections, **data
    )
    metrics = {name: x for name, x in run.metrics.items() if "grad_norm" not in name}
    return whole_weights(run), metrics, logged(run.model)


class Stateless(Classifier):
    """Its loss does not follow the number of its calls, which depends on the batch's size."""

    def training_step(self, batch, batch_idx):
        self.calls = 0
        return super().training_step(batch, batch_idx)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch)[0])
        self.log("everyone", self.all_gather(batch[1]).numel() * 1.0)


def assert_alike(found, alone):
    torch.testing.assert_close(found[0], alone[0], atol=1e-5, rtol=0)
    assert found[1] == pytest.approx(alone[1], abs=1e-5)
    assert found[2] == pytest.approx(alone[2], abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("module", "accumulate"), [(Classifier, 1), (Stateless, 3), (Gan, 1)])
def test_two_ranks_match_one_with_twice_the_batch(module, accumulate, strategy):
    options = {"accumulate": accumulate, "strategy": strategy}
    options["shard"] = ["Sequential"] if module is Stateless else []
    first, second = on_ranks(2, lambda: job(module, 4, **options))
    alone = job(module, 8, folder="alone", **options)
    assert torch.equal(first[0], second[0])
    assert_alike(first, alone)
    assert_alike(second, alone)
    assert module is Gan or first[1]["val/seen"] == 101


def test_three_ranks_share_a_short_step_and_survive_a_kill():
    def launch(*plugins, folder="run"):
        sections = {"plugins": {"checkpoint": {"every": 1, "background": False}}}
        return job(Classifier, 3, *plugins, folder=folder, count=23, sections=sections)

    kill = plugin(on_gradients=lambda run: run.step == 5 and os.kill(os.getpid(), signal.SIGKILL))
    outcomes_on_ranks(3, lambda: launch(kill))
    (resumed, whole), *_ = on_ranks(3, lambda: (launch(), launch(folder="whole")))
    assert torch.equal(resumed[0], whole[0])
    assert resumed[1:] == whole[1:]
    assert_alike(resumed, job(Classifier, 9, folder="alone", count=23))


class Numbers(IterableDataset):
    """Rank 0 has seven batches of one number, and rank 1 has three."""

    def __iter__(self):
        return iter(torch.arange(10.0).split([7, 3])[int(os.environ["RANK"])])


class Noting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.zeros(())), []
        self.register_buffer("batches", torch.zeros(()), persistent=False)

    def prepare_data(self):
        with Path("prepared").open("a") as file:
            print(self.global_rank, file=file)

    def training_step(self, batch):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        self.seen += batch.tolist()
        return (self.weight - batch).square().mean()

    def on_train_batch_end(self, *_):
        self.batches += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_every_kind_of_loader_gives_each_sample_once():
    numbers = torch.arange(10.0)

    def loaders():
        rank = int(os.environ["RANK"])
        yield DataLoader(numbers, 3, shuffle=True)
        yield DataLoader(numbers[:9], 2, sampler=DistributedSampler(numbers[:9], 2, rank))
        yield DataLoader(numbers, batch_sampler=[[0, 1, 2], [3], [4, 5, 6, 7], [8], [9]])
        yield DataLoader(numbers, batch_sampler=[[[0, 1], [2], [3, 4]], [[5, 6, 7, 8, 9]]][rank])
        yield DataLoader(Numbers(), 1)
        yield {"low": DataLoader(numbers[:5], 2, True), "high": DataLoader(numbers[5:], 2, True)}
        yield {"all": DataLoader(numbers, 2, sampler=DistributedSampler(numbers, 2, rank))}
        yield DataLoader(numbers, 2, True, generator=torch.Generator().manual_seed(rank))
        yield DataLoader(numbers, 2, sampler=torch.arange(10).roll(3 * rank).tolist())
        yield DataLoader(numbers, 2, sampler=SubsetRandomSampler(range(rank, 10, 2)))
        yield DataLoader(numbers.split([7, 3])[rank], 2, shuffle=True)

    def seen():
        found = []
        for number, train in enumerate(loaders()):
            run = run_it(Noting(), train=train, train_options={"epochs": 1}, folder=str(number))
            found.append((run.model.seen, int(run.model.batches), run.counters["samples"]))
        return found, run.model.trainer.num_devices

    (first, devices), (second, _) = on_ranks(2, seen)
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        assert sorted(one[0] + other[0]) == list(range(9 if number == 1 else 10)), number
        assert one[1] == other[1]  # Every rank has fired the hooks of as many batches.
    assert [samples for _, _, samples in first] == [10, 9, 10, 10, 10, 5, *[10] * 5]
    assert (Path("prepared").read_text().split(), devices) == (["0"] * 11, 2)


def test_ranks_that_cannot_be_kept_from_the_same_samples_are_told(caplog):
    def warned():
        generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
        run_it(Noting(), train={"all": DataLoader(torch.arange(6.0), 2, True, generator=generator)})
        return caplog.text.count("the ranks draw the same samples from a CombinedLoader")

    assert on_ranks(2, warned) == [1, 0]


def test_padding_has_no_part_in_a_gradient_that_the_module_makes_by_itself():
    class Direct(Gan):
        def training_step(self, batch):
            (optimizer := self.optimizers()[1]).zero_grad()
            self.critic(batch[0]).square().mean().backward()
            optimizer.step()

    first, _ = on_ranks(2, lambda: weights(run_it(Direct(), train=loader(9, 4))))
    alone = run_it(Direct(), train=loader(9, 8), folder="alone")
    torch.testing.assert_close(first, weights(alone), atol=1e-5, rtol=0)


class Contrastive(Classifier):
    def training_step(self, batch):
        own = self.body(batch[0])
        everyones = self.all_gather(own, sync_grads=True).reshape(-1, own.shape[1])
        return (own @ everyones.T).logsumexp(1).mean()

    def on_train_epoch_end(self):
        pass


def test_gradients_go_back_through_all_gather():
    def trained(size, folder):
        return weights(run_it(Contrastive(), train=loader(21, size), folder=folder))

    first, _ = on_ranks(2, lambda: trained(4, "run"))
    torch.testing.assert_close(first, trained(8, "alone"), atol=1e-5, rtol=0)


def test_a_sharded_run_starts_from_a_ckpt_exports_one_and_predicts():
    class Plain(Contrastive):
        def training_step(self, batch):
            return self.loss(batch)[0]

    saver = pl.callbacks.ModelCheckpoint("saved", save_top_k=-1)
    fit(theirs := Plain(), loader(16, 8), callbacks=[saver], enable_checkpointing=True)

    def sharded():
        options = {"ckpt_path": "saved/epoch=0-step=2.ckpt", "train_options": {"strategy": "fsdp"}}
        run = run_it(Plain(), train=loader(16, 4), **options)
        run.model.trainer.save_checkpoint("out.ckpt")
        task, state = LightningTask(Plain(), predict=loader(7, 2)), {"model": theirs.state_dict()}
        return torch.stack(list(hookloop.predict({"train": {"device": "cpu"}}, state, task=task)))

    predictions, _ = on_ranks(2, sharded)
    exported = Plain.load_from_checkpoint("out.ckpt")
    torch.testing.assert_close(weights(exported), weights(theirs), atol=1e-5, rtol=0)
    torch.testing.assert_close(predictions, theirs(samples(7).tensors[0]).detach())


def test_a_cap_on_validation_ends_all_ranks_together():
    def capped():
        val = [loader(20, 2), loader(20, 2)]
        sections = {"eval": {"max_samples": 9}}
        return run_it(Classifier(), train=loader(8, 2), val=val, sections=sections).metrics

    first, _ = on_ranks(2, capped)
    assert [first[f"val/seen/dataloader_idx_{index}"] for index in (0, 1)] == [12, 4]
