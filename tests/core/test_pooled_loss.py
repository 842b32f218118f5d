"""`val/loss` and `test/loss` over named sets, against values worked out by hand."""

import math

import attrs
import pytest
import torch
from torch import nn

import hookloop
from hookloop import Mean, hookimpl
from hookloop_checkpoint import Best, Checkpoint, load
from hookloop_early_stop import EarlyStop, Plateau
from processes import on_ranks
from support import plugin, rows, train

SETS = {"a": [(1, 1), (2, 1), (3, 2)], "b": [(10, 2)] * 3}
POOLED = (1 + 2 + 6 + 60) / 10  # By set the mean would be 6.125, and by sample 6.
EVERY_2 = {"eval": {"every": 2, "batch_size": 2}}


@attrs.define
class Sets:
    """A sample is its own loss and its weight."""

    sets: dict = attrs.field(factory=SETS.copy)

    @hookimpl
    def build_model(self):
        return nn.Linear(1, 1)

    @hookimpl
    def build_dataset(self, split):
        if split == "train":
            return torch.ones(8, 2)
        return {name: torch.tensor(samples).double() for name, samples in self.sets.items()}

    @hookimpl
    def compute_loss(self, model, batch):
        losses, weights = batch.T
        mean = (losses * weights).sum() / weights.sum().clamp(min=1)
        return Mean(mean + 0 * model(torch.ones(1)).sum(), weights.sum())


def curve(run, name="val/loss"):
    return [(row["step"], row[name]) for row in rows(run) if name in row]


def pause_after(name):
    return plugin(on_eval_end=lambda run, split: split == name and run.pause("a break"))


def test_each_set_counts_by_the_weight_of_its_loss():
    splits = []
    note = plugin(on_eval_end=lambda split: splits.append(split))
    run = train(Sets(SETS | {"weightless": [(5, 0)]}), note, steps=4, sections=EVERY_2)
    assert curve(run) == [(2, POOLED), (4, POOLED)]
    assert curve(run, "test/loss") == [(4, POOLED)]
    assert all("/" in split for split in splits)


def test_a_nan_shows_and_no_weight_gives_no_loss():
    assert math.isnan(train(Sets(SETS | {"c": [(math.nan, 1)]}), steps=1).metrics["val/loss"])
    other = {"run": {"dir": "other"}}
    assert "val/loss" not in train(Sets({"a": [(5, 0)]}), steps=1, sections=other).metrics


def test_ranks_and_evaluate_give_the_same():
    def scores():
        run = train(Sets(), Checkpoint(), steps=1)
        again = hookloop.evaluate({"train": {"steps": 1}}, load(run.dir), task=Sets())
        return [each[name] for each in (run.metrics, again) for name in ("val/loss", "test/loss")]

    assert on_ranks(2, scores) == [[POOLED] * 4] * 2


@pytest.mark.parametrize("split", ["val/a", "val/b", "test/a"])
def test_it_survives_a_pause(split):
    paused = train(Sets(), Checkpoint(), pause_after(split), steps=4, sections=EVERY_2)
    assert "test/loss" not in paused.metrics
    assert ("val/loss" in paused.metrics) == (split != "val/a")
    run = train(Sets(), Checkpoint(), pause_after(None), steps=4, sections=EVERY_2)
    assert curve(run) == [(2, POOLED), (4, POOLED)]
    assert curve(run, "test/loss") == [(4, POOLED)]


def without_pooling_state():
    def load_checkpoint():
        state = yield
        if state is not None:
            del state["loop"]["pooled"]
        return state

    return plugin(load_checkpoint=load_checkpoint)


def test_a_checkpoint_without_the_first_sets_weight_leaves_that_step_out():
    for pause in ("val/a", None):
        plugins = Checkpoint(), pause_after(pause), without_pooling_state()
        run = train(Sets(), *plugins, steps=4, sections=EVERY_2)
    assert curve(run) == [(4, POOLED)]
    assert curve(run, "val/a/loss") == [(2, 2.25), (4, 2.25)]


def test_best_early_stop_and_plateau_follow_it():
    plugins = Checkpoint(best=Best()), EarlyStop(patience=2), Plateau(patience=1)
    run = train(Sets(), *plugins, steps=20, sections=EVERY_2)
    assert (run.step, run.lr_scale) == (6, 0.25)
    assert load(run.dir, "best")["step"] == 2


def derived_in(split):
    return {"derive_metrics": lambda run: {"val/loss": 7} if run.split == split else None}


def log(run):
    if run.step % 2 == 0 and run.split in ("train", "val/b"):
        run.log("val/loss", 7)


@pytest.mark.parametrize(
    "hooks",
    [*map(derived_in, ["val/a", "val/b", "train"]), {"on_eval_end": log}, {"on_step_end": log}],
)
def test_a_plugins_own_value_stands(hooks):
    run = train(Sets(), plugin(**hooks), steps=4, sections=EVERY_2)
    assert curve(run) == [(2, 7), (4, 7)]
    assert run.metrics["test/loss"] == POOLED


@pytest.mark.parametrize("older", [False, True])
def test_a_value_that_comes_after_the_row_takes_over_for_good(older):
    late = plugin(on_epoch_end=log, on_step_start=lambda run: run.step == 2 and run.pause("lunch"))
    heard = []

    def on_metrics(metrics):
        if "val/loss" in metrics:
            heard.append(metrics["val/loss"])

    plugins = [late, plugin(on_metrics=on_metrics), *[without_pooling_state()] * older]
    for _ in range(2):
        run = train(Sets(), Checkpoint(), *plugins, steps=6, sections=EVERY_2)
    assert curve(run) == [(2, 7), (4, 7), (6, 7)]
    assert heard == [POOLED, 7, 7, 7]
