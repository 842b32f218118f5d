"""Data that carries something from epoch to epoch, or changes its length, resumes exactly."""

import functools
import json
import logging
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

import hookloop
from augmenting import JsonStore, pause_after
from processes import on_ranks
from support import plugin, train, whole_weights

GENERATORS = {
    "torch": lambda: torch.Generator().manual_seed(1),
    "numpy": lambda: np.random.default_rng(1),
    "philox": lambda: np.random.Generator(np.random.Philox(1)),
    "legacy": lambda: np.random.RandomState(1),
    "python": lambda: random.Random(1),
}
SIX = list(range(6))


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def launch(folder, data, stop=None, *, val=None, collate=None, sections=None, **options):
    """Returns the run, and each batch that it saw with its split."""
    seen = []

    def loss(model, batch):
        seen.append((model.training, batch.tolist()))
        return model(batch.float()[:, None] / 10).square().mean()

    task = hookloop.Task(
        model=lambda: nn.Linear(1, 1), train=data, val=val, loss=loss, collate=collate
    )
    sections = {"run": {"dir": folder}, "eval": {"every": None if val is None else 2}} | (
        sections or {}
    )
    store = [] if "plugins" in sections else [JsonStore()]
    options = {"epochs": 3, "batch_size": 2} | options
    return train(task, *store, pause_after(stop), sections=sections, **options), seen


def seen_with_stops(folder, make, stops):
    """Each launch gets new objects, as a new process would."""
    return [batch for stop in stops for batch in launch(folder, stop=stop, **make())[1]]


def assert_resumes(make, caplog, steps=9):
    unbroken = seen_with_stops("whole", make, [None])
    assert seen_with_stops("broken", make, [*range(1, steps), None]) == unbroken
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    return [batch for _, batch in unbroken]


class Shuffling:
    __slots__ = ("_generator",)

    def __init__(self, generator):
        self._generator = generator

    def __iter__(self):
        return iter(sorted(SIX, key=lambda _: draw(self._generator)))


class Counting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(SIX, 6))


class InPlace:
    def __init__(self, kept):
        self.kept = kept

    def __iter__(self):
        np.random.shuffle(self.kept)
        return iter(self.kept)


class Lazy:
    def __init__(self):
        self.generator = None

    def __iter__(self):
        self.generator = self.generator or np.random.default_rng(3)
        return iter(self.generator.permutation(6))


class Noise(IterableDataset):
    def __init__(self, generator):
        self.tools = {"noise": [functools.partial(draw, generator)]}

    def __iter__(self):
        return (self.tools["noise"][0]() for _ in SIX)


class Jitter:
    def __init__(self, generator):
        self.generator, self.shift = generator, 0.0

    def set_epoch(self, epoch):
        self.shift = draw(self.generator)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.shift + index + draw(self.generator)


def noisy_collate(generator):
    return lambda samples: torch.tensor(samples) + draw(generator)


def nested(sampler):
    return DataLoader(SIX, batch_sampler=BatchSampler(sampler, 2, drop_last=False))


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_nested_samplers_generator(kind, caplog):
    batches = assert_resumes(lambda: {"data": nested(Shuffling(GENERATORS[kind]()))}, caplog)
    plain = nested(Shuffling(GENERATORS[kind]()))
    assert batches == [batch.tolist() for _ in range(3) for batch in plain]


def torch_generator():
    return GENERATORS["torch"]()


HOLDERS = {
    "weighted": lambda: {
        "data": DataLoader(
            SIX, 2, sampler=WeightedRandomSampler([1] * 6, 6, generator=torch_generator())
        )
    },
    "counting": lambda: {"data": nested(Counting())},
    "list in place": lambda: {"data": nested(InPlace(list(SIX)))},
    "array in place": lambda: {"data": nested(InPlace(np.arange(6)))},
    "made on first use": lambda: {"data": nested(Lazy())},
    "stream": lambda: {"data": Noise(random.Random(1))},
    "loader's dataset": lambda: {"data": DataLoader(Jitter(random.Random(1)), 2)},
    "dataset": lambda: {"data": Jitter(np.random.default_rng(1))},
    "collate": lambda: {"data": SIX, "collate": noisy_collate(torch_generator())},
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_the_state(holder, caplog):
    batches = assert_resumes(HOLDERS[holder], caplog)
    assert batches[:3] != batches[3:6] != batches[6:]


@pytest.mark.parametrize("holder", [name for name in HOLDERS if name != "collate"])
def test_every_evaluation_sees_the_same_batches(holder):
    _, seen = launch("run", SIX, val=HOLDERS[holder]()["data"], epochs=2)
    scored = [batch for training, batch in seen if not training]
    assert scored == scored[:3] * 3


def test_validation_leaves_a_generator_that_it_shares_with_training(caplog):
    def make():
        generator = torch_generator()
        data = DataLoader(SIX, 2, sampler=RandomSampler(SIX, generator=generator))
        return {"data": data, "val": DataLoader(SIX, 6, generator=generator)}

    batches = [batch for batch in assert_resumes(make, caplog) if len(batch) == 2]
    assert batches == [batch for _, batch in launch("alone", make()["data"])[1]]


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize("saves_order", [False, True])
def test_a_state_dict_that_leaves_out_the_generator(as_loader, saves_order, caplog):
    class Shuffled(IterableDataset):
        def __init__(self):
            self.generator, self.state = random.Random(1), {"done": 0}

        def __iter__(self):
            order = self.state.get("order") or self.generator.sample(SIX, 6)
            for done in range(self.state["done"], 6):
                self.state = {"done": done + 1, "order": saves_order and order}
                yield order[done]
            self.state = {"done": 0}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    class Batches:
        def __init__(self):
            self.stream = stream = Shuffled()
            self.state_dict, self.load_state_dict = stream.state_dict, stream.load_state_dict

        def __iter__(self):
            samples = iter(self.stream)
            return (torch.tensor([first, next(samples)]) for first in samples)

    assert_resumes(lambda: {"data": Batches() if as_loader else Shuffled()}, caplog)


def test_a_generator_that_its_task_saves_is_left_to_the_task():
    class Task:
        def __init__(self):
            self.generator = random.Random(1)

        def build_model(self):
            return nn.Linear(1, 1)

        def build_dataset(self, split):
            return DataLoader(SIX, 2, collate_fn=self.stack) if split == "train" else None

        def stack(self, samples):
            return torch.tensor(samples)

        def compute_loss(self, model):
            draws.append(self.generator.random())
            return model.weight.sum()

        def state_dict(self):
            return {"generator": self.generator.getstate()}

        def load_state_dict(self, state):
            self.generator.setstate(state["generator"])

    for name in ("build_model", "build_dataset", "compute_loss"):
        hookloop.hookimpl(getattr(Task, name))
    draws, plain = [], random.Random(1)
    for stop in (2, None):
        train(Task(), JsonStore(), pause_after(stop), epochs=2)
    assert draws == [plain.random() for _ in range(6)]


def test_a_failed_first_step_saves_the_generator_as_the_epoch_found_it():
    def fail(run):
        if run.step == 3:
            raise KeyError

    make = HOLDERS["weighted"]
    task = hookloop.Task(
        model=nn.Linear(1, 1), train=make()["data"], loss=lambda m, _: m.bias.sum()
    )
    with pytest.raises(KeyError):
        train(task, JsonStore(), plugin(on_batch_start=fail), epochs=3, batch_size=2)
    assert launch("runs/run", **make())[1] == launch("whole", **make())[1][3:]


@pytest.mark.parametrize("reseeds", [False, True])
def test_a_generator_of_which_each_worker_has_a_copy_is_named_once(reseeds, caplog):
    class Data(Jitter):
        def __getitem__(self, index):
            if reseeds:
                self.generator.seed(index)
            return super().__getitem__(index)

    launch("run", Data(random.Random(1)), workers=2, epochs=2)
    assert caplog.text.count("a generator of its own (dataset.generator)") == (not reseeds)


class Growing:
    """A dataset, and also a sampler."""

    def __init__(self, sizes=(4, 10, 2, 6)):
        self.sizes, self.epoch = sizes, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.sizes[self.epoch]

    def __getitem__(self, index):
        return range(len(self))[index]


GROWING = {
    "dataset": Growing,
    "loader": lambda: DataLoader(Growing(), 2),
    "sampler": lambda: DataLoader(range(10), 2, sampler=Growing()),
}
COSINE = {"schedule": {"use": "cosine", "min_ratio": 0.1}}


def outcome(run):
    return run.step, run.total_steps, whole_weights(run).tolist()


@pytest.mark.parametrize("kind", GROWING)
def test_a_length_that_follows_the_epoch(kind):
    unbroken, _ = launch("whole", GROWING[kind](), sections=COSINE)
    assert (unbroken.step, unbroken.total_steps) == (2 + 5 + 1, 3 * 2)
    for stop in [*range(1, 8), None]:
        run, _ = launch("broken", GROWING[kind](), stop, sections=COSINE)
        assert run.total_steps == 6
    assert outcome(run) == outcome(unbroken)


@pytest.mark.parametrize("stop", [5, None])
def test_a_longer_run_of_such_data(stop):
    launch("broken", Growing(), stop)
    longer, unbroken = (launch(folder, Growing(), epochs=4)[0] for folder in ("broken", "whole"))
    assert outcome(longer) == outcome(unbroken)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_such_data_on_two_ranks(strategy):
    def job(folder, stop=None):
        sections = COSINE | {"plugins": {"checkpoint": {}}}
        options = {"strategy": strategy, "batch_size": 5, "micro_batch_size": 1}
        return outcome(launch(folder, Growing((2, 13, 8)), stop, sections=sections, **options)[0])

    unbroken = on_ranks(2, lambda: job("whole"))
    on_ranks(2, lambda: job("broken", 3))
    assert on_ranks(2, lambda: job("broken")) == unbroken


def test_a_checkpoint_without_the_later_keys():
    launch("broken", Growing(), 5, sections=COSINE)
    path = Path("broken/state.json")
    state = json.loads(path.read_text())
    del state["loop"]["length"], state["rank"]["data"]["hidden"]
    path.write_text(json.dumps(state))
    resumed, unbroken = (
        launch(name, Growing(), sections=COSINE)[0] for name in ("broken", "whole")
    )
    assert outcome(resumed) == outcome(unbroken)


def test_data_that_has_grown_between_launches_is_counted_from_there_on():
    launch("run", DataLoader(range(4), 2), 3)
    assert launch("run", DataLoader(range(8), 2), 7)[0].total_steps == 2 + 4 + 4
    run, _ = launch("run", DataLoader(range(8), 2))
    assert run.step == run.total_steps == 10


@pytest.mark.parametrize(
    ("sizes", "sections", "steps", "warnings"),
    [
        ((4, 10, 2), COSINE, None, 1),
        ((10, 2, 2), COSINE, 12, 1),
        ((4, 10, 2), COSINE, 5, 0),
        ((4, 10, 2), None, None, 0),
        ((4, 3, 4), COSINE, None, 0),
    ],
)
def test_a_schedule_over_the_wrong_length_is_named_once(sizes, sections, steps, warnings, caplog):
    launch("run", Growing(sizes), sections=sections, steps=steps)
    said = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert ["will not match the run" in message for message in said] == [True] * warnings


def shuffle_in_place(data):
    random.shuffle(data.samples)


def shuffle_into_a_new_list(data):
    data.samples = random.sample(data.samples, 6)


def shuffle_what_was_built(data):
    data.samples = random.sample(data.built, 6)


def shuffle_rows(data):
    data.samples = data.samples[np.random.permutation(6)]


def shuffle_built_rows(data):
    data.samples = data.built[np.random.permutation(6)]


class Reshuffled:
    def __init__(self, shuffle, kind=list):
        self.samples, self._shuffle = kind(SIX), shuffle
        if "built" in shuffle.__name__:
            self.built = self.samples

    def set_epoch(self, epoch):
        self._shuffle(self)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.samples[index]


class ReshuffledStream(IterableDataset):
    def __init__(self):
        self.samples = list(SIX)

    def __iter__(self):
        shuffle_in_place(self)
        return iter(self.samples)


RESHUFFLED = {
    "in place": lambda: Reshuffled(shuffle_in_place),
    "new list": lambda: Reshuffled(shuffle_into_a_new_list),
    "from a list": lambda: Reshuffled(shuffle_what_was_built),
    "from an array": lambda: Reshuffled(shuffle_built_rows, np.array),
    "stream": ReshuffledStream,
}


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("kind", RESHUFFLED)
def test_samples_that_each_epoch_shuffles_further(kind, is_reused, caplog):
    unbroken, data = launch("whole", RESHUFFLED[kind]())[1], RESHUFFLED[kind]()
    seen = []
    for stop in (1, 3, 4, 7, None):
        seen += launch("broken", data if is_reused else RESHUFFLED[kind](), stop)[1]
    assert seen == unbroken
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_array_of_such_samples_is_named_on_a_resume(kind, caplog):
    for stop in (4, None):
        launch("broken", Reshuffled(shuffle_rows, kind), stop)
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "shuffles dataset.samples further" in warning.getMessage()


def test_the_same_dataset_may_be_passed_again_after_its_length_has_changed():
    unbroken, data = launch("whole", Growing(), sections=COSINE)[0], Growing()
    for stop in range(1, 7):
        launch("broken", data, stop, sections=COSINE)
    run, _ = launch("broken", Growing(), sections=COSINE)
    assert outcome(run) == outcome(unbroken)


class LoadsOnFirstUse(IterableDataset):
    def __init__(self):
        self.size, self.samples = 0, None

    def __iter__(self):
        if not self.size:
            self.size, self.samples = 6, list(SIX)
        return iter(self.samples)


class LoadsShards(IterableDataset):
    def __init__(self):
        self.shard, self.samples = 0, torch.arange(6)

    def set_epoch(self, epoch):
        if self.shard != min(epoch, 1):
            self.shard, self.samples = 1, torch.arange(6, 12)

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("stream", [LoadsOnFirstUse, LoadsShards])
def test_a_number_that_says_what_is_loaded_is_not_restored(stream, caplog):
    assert_resumes(lambda: {"data": stream()}, caplog)


@pytest.mark.parametrize("kind", [list, torch.stack])
def test_samples_that_the_data_has_let_go_of_are_freed(kind):
    def load(data):
        data.samples = kind([torch.tensor(n) for n in SIX])

    data = Reshuffled(load)
    load(data)
    first, is_freed = weakref.ref(data.samples[0] if kind is list else data.samples), []
    watcher = plugin(on_train_end=lambda: is_freed.append(first() is None))
    task = hookloop.Task(
        model=lambda: nn.Linear(1, 1), train=data, loss=lambda model, _: model.weight.sum()
    )
    train(task, watcher, epochs=2)
    assert is_freed == [True]
