"""The next batch is on its way before the host waits, wherever that changes no result."""

import attrs
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hookloop import Task, hookimpl
from processes import on_stand_in
from support import plugin, rows, train, weights

DEVICE = "stand_in"


class Numbers(Dataset):
    """It draws, so that a load under another seed would show."""

    def __init__(self, on_load=lambda index: 1.0):
        self.on_load = on_load

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(1) + index * self.on_load(index)


class Streamed(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return (self.numbers[index] for index in range(len(self.numbers)))


def task_of(data, loss=lambda model, batch: model(batch).tanh().mean()):
    return Task(model=lambda: nn.Linear(1, 1), train=data, loss=loss)


def fit(task, *plugins, device=DEVICE, **options):
    options = {"epochs": 1, "batch_size": 2, "shuffle": False, "log_every": 99, **options}
    return train(task, *plugins, device=device, **options)


def sent_before_each_read(waits, task, *plugins, **options):
    """For each of the first four steps, the batches that were on the device by its read."""
    copies, kernel = [], torch.Tensor.to

    def spy(tensor, *args, **kwargs):
        if kwargs.get("non_blocking") and tensor.is_cpu:
            assert tensor.is_pinned()
            copies.append(sum("a read" in wait for wait in waits))
        return kernel(tensor, *args, **kwargs)

    waits.clear()
    torch.Tensor.to = spy  # This process ends with the test.
    try:
        fit(task, *plugins, **options)
    finally:
        torch.Tensor.to = kernel
    return [sum(reads <= step for reads in copies) for step in range(4)]


def test_the_next_batch_is_pinned_and_sent_before_the_read():
    def count(waits):
        steering = plugin(on_step_end=lambda: None)
        return {
            "no workers": sent_before_each_read(waits, task_of(Numbers())),
            "workers": sent_before_each_read(waits, task_of(Numbers()), steering, workers=1),
            "stream": sent_before_each_read(waits, task_of(Streamed(Numbers()))),
            "loader": sent_before_each_read(waits, task_of(DataLoader(Numbers(), 2)), steering),
            "may change": sent_before_each_read(waits, task_of(Numbers()), steering),
        }

    (found,) = on_stand_in(count)
    assert found.pop("may change") == [1, 2, 3, 4]
    assert found == {name: [2, 3, 4, 5] for name in found}


@attrs.define
class SeesTheRun:
    @hookimpl
    def build_dataset(self, run, split):
        return Numbers(lambda index: run.step / 9) if split == "train" else None

    @hookimpl
    def build_model(self):
        return nn.Linear(1, 1)

    @hookimpl
    def compute_loss(self, model, batch):
        return model(batch).tanh().mean()


def curriculum(hook):
    data = Numbers()
    change = {hook: lambda run: setattr(data, "on_load", lambda _, scale=run.step / 9: scale)}
    return task_of(data), plugin(**change)


def labelled_by_the_model():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    data = Numbers(lambda index: model.bias.item())
    return (Task(model=model, train=data, loss=lambda model, batch: model(batch).square().mean()),)


class Jittering(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [torch.rand(()).item() / 9 if self.last_epoch else 0.1]


def test_the_result_is_that_of_the_cpu_which_loads_nothing_early():
    cases = {
        "plain": lambda: (task_of(Numbers()),),
        "stream": lambda: (task_of(Streamed(Numbers())),),
        "sees the run": lambda: (SeesTheRun(),),
        "sees the model": labelled_by_the_model,
        "changed in a step": lambda: curriculum("on_step_start"),
        "changed at a row": lambda: curriculum("on_metrics"),
        "a later draw": lambda: (
            task_of(Numbers()),
            plugin(build_scheduler=lambda optimizer: Jittering(optimizer)),
        ),
    }

    def compare(_waits):
        for name, case in cases.items():
            options = {"epochs": 2, "log_every": 2, "sections": {"optimizer": {"lr": 0.1}}}
            found, expected = (weights(fit(*case(), device=d, **options)) for d in (DEVICE, "cpu"))
            assert torch.equal(found, expected), name

    on_stand_in(compare)


@attrs.define
class SavesItsDatasCount(SeesTheRun):
    counts: dict = attrs.field(factory=lambda: {"loaded": 0}, init=False)

    def count(self, index):
        self.counts["loaded"] += 1
        return self.counts["loaded"] / 9

    @hookimpl
    def build_dataset(self, split):
        return Numbers(self.count) if split == "train" else None

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts.update(state)


def test_a_checkpoint_is_not_a_batch_ahead():
    def launch(task, folder, pause_at=None):
        pause = plugin(on_step_end=lambda run: run.step == pause_at and run.pause("a test"))
        type(pause).observer = True
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}}}
        return weights(fit(task(), pause, sections=sections))

    def compare(_waits):
        for name, task in {"plain": lambda: task_of(Numbers()), "own": SavesItsDatasCount}.items():
            launch(task, f"resumed-{name}", pause_at=3)
            assert torch.equal(launch(task, f"resumed-{name}"), launch(task, f"straight-{name}"))

    on_stand_in(compare)


def test_a_sample_that_cannot_be_loaded_fails_its_own_step():
    def fail(_waits):
        seen = []
        listener = plugin(on_error=lambda run, phase: seen.append((run.step, phase)))
        with pytest.raises(ZeroDivisionError):
            fit(task_of(Numbers(lambda index: 1 / (index - 6))), listener, log_every=1)
        return seen

    assert on_stand_in(fail) == [[(3, "data")]]
    assert rows("runs/run")[-1]["step"] == 3


def test_a_batch_of_views_and_objects_arrives_whole():
    def collate(samples):
        values = torch.stack(samples)
        packed = nn.utils.rnn.pack_sequence(list(values))
        return {"wide": values.expand(-1, 3), "packed": packed, "names": ["a", "b"]}

    def loss(model, batch):
        assert batch["packed"].batch_sizes.is_cpu
        assert batch["names"] == ["a", "b"]
        assert torch.equal(batch["wide"][:, 2], batch["packed"].data)
        return model(batch["wide"][:, :1]).mean()

    task = attrs.evolve(task_of(Numbers(), loss), collate=collate)
    assert on_stand_in(lambda _waits: fit(task).step) == [6]


def test_a_step_that_runs_out_of_memory_is_loaded_again_in_smaller_batches():
    def compare(_waits):
        for data in (torch.arange(12.0)[:, None], Streamed(torch.arange(12.0)[:, None])):

            def loss(run, model, batch):
                if len(batch) > (4, 2, 1)[run.step]:
                    raise torch.OutOfMemoryError
                return model(batch).tanh().mean()

            shrunk = fit(task_of(data, loss), batch_size=4, micro_batch_size="auto")
            assert shrunk.counters["samples"] == 12
            torch.testing.assert_close(weights(shrunk), weights(fit(task_of(data), batch_size=4)))

    on_stand_in(compare)
