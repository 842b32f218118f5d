"""What an evaluation covers, when it happens, and what it can report besides a loss."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import hookloop
from processes import on_ranks
from support import plugin, train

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
