import math

import attrs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookloop
from augmenting import JsonStore, pause_after
from hookloop import ConfigError, hookimpl
from hookloop_early_stop import EarlyStop, Plateau
from processes import on_ranks
from support import Regression, plugin, rows, weights

NAN, INF = math.nan, math.inf


@attrs.define
class Scripted(Regression):
    """Its `val/score` is `scores[step - 1]`. An epoch has five steps."""

    scores: list = attrs.field(factory=list)

    @hookimpl
    def derive_metrics(self, run):
        return None if run.split == "train" else {f"{run.split}/score": self.scores[run.step - 1]}


def train(scores, plugins, *extra, every=1, steps=None, folder="run", **options):
    scored = {"metric": "val/score", "mode": "min"}
    config = {
        "run": {"dir": folder},
        "train": {"steps": steps or len(scores), "batch_size": 4, "device": "cpu", "log_every": 1},
        "eval": {"every": every},
        "plugins": {name: scored | given for name, given in plugins.items()},
    }
    task = Scripted(scores=scores, test_samples=2)
    return hookloop.train(config, task=task, plugins=extra, **options)


@pytest.mark.parametrize(
    ("scores", "options", "step"),
    [
        ([3, 2, 2, 2, 0], {}, 4),
        ([3, 4, 2, 4, 1, 4, 4, 0], {}, 7),
        ([1, 2, 1, 1, 9], {"mode": "max"}, 4),
        ([3, 2.75, 2.5, 0], {"min_delta": 0.5}, 3),
        ([3, 2.6, 2.2, 2.1, 2.0, 0], {"min_delta": 0.5}, 5),  # small gains add up
        ([NAN, 5, 4, NAN, -INF, 0], {}, 5),
        ([1, INF, NAN, 9], {"mode": "max"}, 3),
        ([NAN, NAN, 0], {}, 2),
    ],
)
def test_it_stops_when_patience_runs_out(scores, options, step):
    run = train(scores, {"early-stop": {"patience": 2, **options}})
    assert (run.step, run.finished) == (step, True)
    assert "test/loss" in run.metrics


def test_the_reason_names_the_best():
    run = train([3, 2, 2.5, 0], {"early-stop": {"patience": 1}})
    assert run.stop_reason == "val/score has not improved on 2 since step 2"


@given(
    scores=st.lists(st.sampled_from([1.0, 1.25, 2.0, 3.0, 4.0, NAN]), min_size=6, max_size=12),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(1, 3),
    cooldown=st.integers(0, 2),
    delta=st.sampled_from([0.0, 0.25, 1.0]),
)
def test_plateau_agrees_with_torch(scores, mode, patience, cooldown, delta):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, mode, 0.5, patience - 1, delta, "abs", cooldown, min_lr=0.1
    )
    expected = []
    for score in scores:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(score)

    options = {"mode": mode, "patience": patience, "cooldown": cooldown, "min_delta": delta}
    rates = [
        row["train/lr"] for row in rows(train(scores, {"plateau": options | {"min_scale": 0.1}}))
    ]
    assert [rate / rates[0] for rate in rates] == pytest.approx(expected)


BOTH = {"plateau": {"patience": 1, "cooldown": 1}, "early-stop": {"patience": 3}}


@pytest.mark.parametrize("pause", range(1, 6))
def test_a_resume_is_exact(pause):
    scores = [3, 4, 2, 4, 4, 4, 0, 0]
    whole = train(scores, BOTH, folder="whole")
    assert train(scores, BOTH, JsonStore(), pause_after(pause)).step == pause
    resumed = train(scores, BOTH, JsonStore())
    assert (resumed.step, resumed.lr_scale) == (whole.step, whole.lr_scale) == (6, 1 / 8)
    assert torch.equal(weights(resumed), weights(whole))


@pytest.mark.parametrize("every", [5, "epoch"])
@pytest.mark.parametrize(("first", "score"), [(7, 0), (7, 9), (10, 9)])
def test_the_end_of_a_shorter_run_is_not_counted(every, first, score):
    scores = [1] * 30
    scores[first - 1] = score
    whole = train(scores, BOTH, every=every, folder="whole")
    train(scores, BOTH, JsonStore(), every=every, steps=first)
    longer = train(scores, BOTH, JsonStore(), every=every)
    assert (longer.step, longer.lr_scale) == (whole.step, whole.lr_scale) == (20, 1 / 4)
    assert torch.equal(weights(longer), weights(whole))


def test_another_figure_starts_a_new_count():
    train([-5] * 4, {"early-stop": {"patience": 2}}, JsonStore(), pause_after(2))
    watch = {"early-stop": {"patience": 1, "metric": "val/loss"}}
    assert train([-5] * 4, watch, JsonStore(), accept_changes=True).step > 3


def test_each_validation_counts_once_with_several_sets():
    def build_dataset(split):
        data = yield
        return {"a": data, "b": data} if split == "val" else data

    watch = {"early-stop": {"patience": 3, "metric": "val/b/score"}}
    assert train([1] * 9, watch, plugin(build_dataset=build_dataset)).step == 4


@pytest.mark.parametrize(("every", "step"), [(5, 20), (10, 40)])
def test_a_figure_that_is_only_named_val_is_no_validation(every, step):
    late = plugin(on_epoch_end=lambda run: run.log("val/bleu", 1.0))
    assert train([1] * 50, {"early-stop": {"patience": 3}}, late, every=every).step == step


def test_ranks_act_together():
    def job():
        run = train([1] * 9, BOTH)
        return run.step, run.lr_scale

    assert on_ranks(2, job) == [(4, 1 / 4)] * 2


def test_a_misspelt_metric_fails_at_the_first_validation():
    with pytest.raises(ConfigError, match=r"no 'val/scor'\. Did you mean 'val/score'"):
        train([1] * 9, {"plateau": {"metric": "val/scor"}}, every="epoch")
    assert rows("run")[-1]["step"] == 5


def test_nothing_to_watch_fails_early():
    with pytest.raises(ConfigError, match=r"Set eval\.every"):
        train([1], BOTH, every=None)


def validate_on(val):
    """A plugin that comes earlier gives the task its validation data."""

    def build_dataset(split):
        data = yield
        return val if split == "val" else data

    config = {"train": {"steps": 1}, "eval": {"every": 1}}
    plugins = [plugin(build_dataset=build_dataset), Plateau()]
    return hookloop.train(config, task=Regression(val_samples=0), plugins=plugins)


@pytest.mark.parametrize("val", [None, {}, {"a": None}])
def test_no_validation_data_fails_early(val):
    with pytest.raises(ConfigError, match="no validation data"):
        validate_on(val)


def test_validation_data_may_come_from_a_plugin():
    assert "val/loss" in validate_on(Regression().build_dataset("val")).metrics


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (EarlyStop, {"metric": "test/loss"}, "no validation metric"),
        (EarlyStop, {"metric": "val/accuracy"}, "Set mode"),
        (EarlyStop, {"patience": 0}, "patience"),
        (EarlyStop, {"min_delta": NAN}, "min_delta"),
        (Plateau, {"factor": 1}, "factor"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)
