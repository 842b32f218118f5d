"""What an evaluation covers, when it happens, and what it can report besides a loss."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import hookloop
import hookloop_checkpoint
from processes import on_ranks
from support import Regression, plugin, rows, scored_by, train, weights

NUMBERS = torch.arange(20.0)[:, None]


class Dealt(IterableDataset):
    """Deals the numbers to the ranks in turn, and a rank's to its workers."""

    def __iter__(self):
        dist, worker = torch.distributed, get_worker_info()
        mine = (
            NUMBERS[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else NUMBERS
        )
        return iter(mine[worker.id :: worker.num_workers] if worker else mine)


def scored_samples(data, options, **train_options):
    seen = {}

    def compute_loss(run, batch):
        run.collect("numbers", batch[:, 0])
        return (yield)

    def on_eval_end(run, split):
        seen[split] = sorted(run.collected["numbers"].tolist())

    task = hookloop.Task(
        model=nn.Linear(1, 1), train=NUMBERS, val={"a": data}, test=data,
        loss=lambda model, batch: model(batch).mean(),
    )  # fmt: skip
    watcher = plugin(compute_loss=compute_loss, on_eval_end=on_eval_end)
    train(task, watcher, steps=1, sections={"eval": options}, **train_options)
    return seen


@pytest.mark.parametrize("data", [NUMBERS, Dealt()], ids=["indexable", "stream"])
def test_a_cap_takes_the_same_first_samples_on_any_ranks(data):
    expected = {"val/a": list(range(7)), "test": list(range(20))}
    assert scored_samples(data, {"max_samples": 7}) == expected
    assert scored_samples(data, {"max_samples": 7}, workers=2) == expected
    assert on_ranks(2, lambda: scored_samples(data, {"max_samples": 7})) == [expected] * 2
    seen = scored_samples(data, {"max_samples": 99, "max_test_samples": 1})
    assert seen == {"val/a": list(range(20)), "test": [0]}


def test_a_capped_loader_ends_with_the_batch_that_reaches_the_cap():
    seen = scored_samples(DataLoader(NUMBERS, batch_size=3), {"max_samples": 7})
    assert seen == {"val/a": list(range(9)), "test": list(range(20))}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_evaluation_without_a_loss_collects_texts_and_uneven_tensors(strategy):
    def compute_loss(run, model, batch):
        output, numbers = model(batch[0]), list(run.batch_indices or [99])
        if run.split == "train":
            return output.mean()
        run.collect("texts", [f"sample {number}" for number in numbers])
        run.collect("listed", [torch.ones(number) for number in numbers])
        run.collect("padded", torch.tensor(numbers)[:, None].repeat(1, numbers[0] + 1))
        run.collect("even", torch.tensor(numbers))
        return {"size": 2.0} if run.split == "val" else None

    def with_penalty():
        return hookloop.add_to_loss((yield), torch.tensor(1.0))

    def work():
        seen = {}
        watcher = plugin(
            on_eval_end=lambda run: seen.update(run.collected), compute_loss=with_penalty
        )
        task, sections = scored_by(compute_loss, test_samples=5), {"eval": {"batch_size": 2}}
        run = train(task, watcher, steps=1, strategy=strategy, sections=sections)
        assert [name for name in run.metrics if name.startswith(("val", "test"))] == ["val/size"]
        assert seen["texts"] == [f"sample {number}" for number in range(5)]
        assert [len(item) for item in seen["listed"]] == [0, 1, 2, 3, 4]
        assert [item.tolist() for item in seen["padded"]] == [[0], [1], [2] * 3, [3] * 3, [4] * 5]
        assert torch.equal(seen["even"], torch.arange(5))

    work()
    on_ranks(2, work)


class Lazy(Regression):
    @hookloop.hookimpl
    def build_model(self):
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.Linear(8, 1))


def six_steps(task, folder, *plugins, at_start, sections=None):
    options = {"run": {"dir": folder}, "eval": {"every": 2, "at_start": at_start}}
    return train(task, *plugins, steps=6, sections=options | (sections or {}))


def test_a_model_with_no_weights_yet_is_not_validated_at_the_start(caplog):
    plain, run = (six_steps(Lazy(), str(flag), at_start=flag) for flag in (False, True))
    assert rows(run) == rows(plain)
    assert caplog.text.count("eval.at_start is passed over") == 1


def test_a_validation_at_the_start_changes_nothing_else():
    task = Regression(dropout=0.5)
    plain, run = (six_steps(task, str(flag), at_start=flag) for flag in (False, True))
    assert torch.equal(weights(run), weights(plain))
    assert rows(run)[1:] == rows(plain)
    assert rows(run)[0].keys() == {"step", "val/loss"}
    assert rows(run)[0]["step"] == 0


@pytest.mark.parametrize("event", ["on_eval_batch_end", "on_eval_end", "on_step_end"])
def test_the_start_is_scored_once_a_run(event):
    saving, steps = {"plugins": {"checkpoint": {}}}, []
    counter = plugin(on_eval_end=lambda run: steps.append(run.step))
    pause = type("Pause", (type(plugin(**{event: lambda run: run.pause("test")})),), {})()
    assert not six_steps(None, "a", counter, pause, at_start=True, sections=saving).finished
    run = six_steps(None, "a", counter, at_start=True, sections=saving)
    assert steps == [0, 2, 4, 6]
    assert rows(run) == rows(six_steps(None, "b", at_start=True))


def test_the_score_at_the_start_is_neither_best_nor_counted_by_early_stop():
    watching = {
        "checkpoint": {"best": {"mode": "max"}},
        "early-stop": {"mode": "max", "patience": 1},
        **{name: {} for name in ("progress", "telemetry", "tensorboard", "throughput", "ema")},
    }
    run = six_steps(None, "a", at_start=True, sections={"plugins": watching})
    assert rows(run)[0]["val/loss"] > rows(run)[1]["val/loss"]
    assert (run.step, hookloop_checkpoint.load("a", "best")["step"]) == (4, 2)
