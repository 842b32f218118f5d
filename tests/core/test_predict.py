"""`hookloop.predict`, against a plain call of the model, and launches that do not train."""

import multiprocessing
import random
import signal
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hookloop
import hookloop_checkpoint
from hookloop import ConfigError, Task, hookimpl, hookspec
from pages import follow
from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, train

INPUTS = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


MODEL = network().eval()
STATE = {"model": MODEL.state_dict()}
EXPECTED = MODEL(INPUTS).detach()


def predict(data=INPUTS, *plugins, model=network, output=None, **train_options):
    config = {"train": {"device": "cpu", "batch_size": 4, **train_options}, "schedule": "cosine"}
    task = Task(model=model, predict=data, **({"output": output} if output else {}))
    return hookloop.predict(config, STATE, task=task, plugins=plugins)


class Endless(IterableDataset):
    read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield INPUTS[0]


def test_the_page_runs():
    follow("docs/evaluation.md")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_sample_comes_once_and_in_order_on_every_rank(strategy):
    def work():
        shuffled = DataLoader(TensorDataset(INPUTS), batch_size=5, shuffle=True, drop_last=True)
        kinds = INPUTS, INPUTS[:1], shuffled
        return [torch.stack([*predict(data, strategy=strategy)]).tolist() for data in kinds]

    for whole, one, loaded in [work(), *on_ranks(3, work)]:
        torch.testing.assert_close(torch.tensor(whole), EXPECTED)
        torch.testing.assert_close(torch.tensor(one), EXPECTED[:1])
        torch.testing.assert_close(torch.tensor(loaded), EXPECTED)


def test_a_mapping_gives_a_dict_for_each_sample():
    def output(model, batch):
        return {"label": model(batch).argmax(1), "text": [f"{row[0]:.3f}" for row in batch]}

    labels = EXPECTED.argmax(1)
    expected = [
        {"label": x, "text": f"{row[0]:.3f}"} for x, row in zip(labels, INPUTS, strict=True)
    ]
    assert list(predict(output=output)) == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda model, batch: model(batch).mean(), "is a scalar"),
        (lambda model, batch: (batch, batch), "is a tuple"),
        (lambda model, batch: model(batch).T, "2 items for a batch of 4"),
        (lambda model, batch: {"a": batch, "b": [1]}, "unequal lengths"),
    ],
)
def test_a_result_without_one_item_a_sample_is_refused(output, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(predict(output=output))


def test_missing_data_and_an_unmarked_hook_are_named():
    with pytest.raises(ConfigError, match="None for 'predict'"):
        list(predict(None))
    unmarked = type("Unmarked", (Regression,), {"predict_batch": lambda self: None})()
    assert train(unmarked, steps=1).finished
    with pytest.raises(ConfigError, match="Mark it with @hookimpl"):
        list(hookloop.predict({}, STATE, task=unmarked))


def test_a_task_trains_beside_a_plugin_with_its_own_hook_of_that_name():
    class Specs:
        @hookspec
        def predict_batch(self, text): ...

    task = Task(model=nn.Linear(4, 1), train=INPUTS, loss=lambda model, x: model(x).mean())
    assert train(task, plugin(add_hookspecs=lambda: Specs), steps=1).finished


def test_the_callers_code_runs_in_the_callers_state():
    model, handler = network(), signal.getsignal(signal.SIGTERM)

    def draws(items):
        torch.manual_seed(5)
        random.seed(5)
        for _ in items:
            assert torch.is_grad_enabled()
            assert model.training
            assert not torch.is_autocast_enabled("cpu")
            assert signal.getsignal(signal.SIGTERM) == handler
            yield torch.rand(()).item(), random.random()
        yield torch.rand(()).item()

    assert [*draws(predict(model=model, precision="bf16"))] == [*draws(range(23))]


def test_little_is_read_ahead_and_a_dropped_iterator_cleans_up():
    data, endings, threads = Endless(), [], threading.active_count()
    ending = plugin(on_run_end=lambda run: endings.append((run.ending, run.dir)))
    for number, _ in enumerate(predict(data, ending)):
        assert data.read <= number + 10 * 4
        if number == 200:
            break
    items = predict(INPUTS, ending, workers=1)
    next(items)
    del items
    assert [(how, folder.exists()) for how, folder in endings] == [("evaluated", False)] * 2
    assert threading.active_count() <= threads + 1  # A queue's feeder thread ends by itself.
    assert not multiprocessing.active_children()


def test_ranks_may_stop_reading_together_but_not_alone():
    assert on_ranks(2, lambda: len(next(predict()))) == [2, 2]

    def unequal():
        items = predict()
        next(items)
        try:
            return items.close() if torch.distributed.get_rank() else list(items)
        except RuntimeError as error:
            return str(error)

    assert "stopped reading" in outcomes_on_ranks(2, unequal)[0].value


class Scaled(Regression):
    """Trains a parameter outside the model, and may have neither training data nor an optimizer."""

    def __init__(self, *, deployed):
        super().__init__()
        self.scale, self.deployed = nn.Parameter(torch.ones(())), deployed

    @hookimpl
    def build_dataset(self, split):
        if self.deployed and split == "train":
            raise FileNotFoundError("train.csv")
        return TensorDataset(INPUTS, INPUTS[:, :1])

    @hookimpl
    def build_optimizer(self, model):
        if self.deployed:
            raise ImportError("no module named 'fancy'")
        return torch.optim.SGD([*model.parameters(), self.scale], lr=0.1)

    @hookimpl
    def compute_loss(self, run, model, batch):
        loss = nn.functional.mse_loss(model(batch[0]) * self.scale, batch[1])
        return {"loss": loss, "total": float(run.total_steps)}

    @hookimpl
    def predict_batch(self, model, batch):
        return model(batch[0]) * self.scale


@pytest.mark.parametrize("deployed", [False, True])
def test_the_average_and_outside_parameters_are_restored_with_no_length(deployed):
    plugins = {"checkpoint": {}, "ema": {"decay": 0.9}}
    run = train(Scaled(deployed=False), epochs=2, sections={"plugins": plugins})
    config = {"train": {"device": "cpu"}, "plugins": plugins}
    state = hookloop_checkpoint.load(run.dir)

    scores = hookloop.evaluate(config, state, task=Scaled(deployed=deployed))
    assert scores["val/loss"] == pytest.approx(run.metrics["val/loss"])
    assert scores["val/total"] == 12
    outputs = torch.stack([*hookloop.predict(config, state, task=Scaled(deployed=deployed))])
    assert (outputs - INPUTS[:, :1]).square().mean().item() == pytest.approx(scores["val/loss"])


@pytest.mark.parametrize(
    ("choose", "kind"),
    [({"train": INPUTS}.__getitem__, ConfigError), (["train"].index, ValueError)],
)
def test_a_task_that_knows_no_such_split_is_told_what_to_add(choose, kind):
    task = plugin(build_dataset=lambda split: choose(split), build_model=network)
    state = {"model": network().state_dict()}
    with pytest.raises(kind, match="return the data to predict on when `split` is 'predict'"):
        list(hookloop.predict({"train": {"device": "cpu"}}, state, task=task))
