"""torchmetrics objects among `compute_loss`'s entries, against the same metric on whole data."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import classification

from hookloop import hookimpl
from processes import on_ranks
from support import plugin, rows, train

_DRAWS = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.rand(60, generator=_DRAWS), torch.arange(60) % 2
STRETCHES = {"train": range(40), "val/a": range(40, 51), "val/b": range(51, 53)}


def make_metrics():
    both = [classification.BinaryPrecision(), classification.BinaryRecall()]
    return {
        "auroc": classification.BinaryAUROC(),  # Its state is a list.
        "f1": classification.BinaryF1Score(),
        "both": torchmetrics.MetricCollection(both),
        "matrix": classification.BinaryConfusionMatrix(),
        "pearson": torchmetrics.PearsonCorrCoef(),  # It merges its ranks' states by itself.
    }


def update(metrics, indices):
    for name, metric in metrics.items():
        labels = LABELS[indices]
        metric.update(SCORES[indices], labels.float() if name == "pearson" else labels)


def expected(prefix, indices):
    update(metrics := make_metrics(), list(indices))
    found = {name: metrics[name].compute() for name in ("auroc", "f1", "pearson")}
    found |= {f"both/{name}": value for name, value in metrics["both"].compute().items()}
    found |= {f"matrix/{i}/{j}": metrics["matrix"].compute()[i, j] for i in (0, 1) for j in (0, 1)}
    return {f"{prefix}/{name}": float(value) for name, value in found.items()}


class Scored:
    def __init__(self, *, fresh=False, silent_in_training=False):
        self.metrics = None if fresh else make_metrics()
        self.silent_in_training = silent_in_training

    @hookimpl
    def build_dataset(self, split):
        sets = {name: TensorDataset(torch.tensor(each)) for name, each in STRETCHES.items()}
        return {"train": sets["train"], "val": {"a": sets["val/a"], "b": sets["val/b"]}}.get(split)

    @hookimpl
    def build_model(self):
        return nn.Linear(1, 1)

    @hookimpl
    def compute_loss(self, run, model, batch):
        metrics = dict(self.metrics or make_metrics())
        if run.split == "val/b":  # torchmetrics cannot merge correlations of one sample each.
            del metrics["pearson"]
        update(metrics, batch[0])
        loss = model(SCORES[batch[0], None]).mean()
        return (
            loss if self.silent_in_training and run.split == "train" else {"loss": loss, **metrics}
        )


def run_of(task, *plugins, **options):
    sections = {"eval": {"every": 4}, "plugins": {"checkpoint": {}}}
    options = {"steps": 8, "log_every": 4, "batch_size": 5, "micro_batch_size": 2, **options}
    return train(task, *plugins, shuffle=False, sections=sections, **options).dir


def check(folder):
    assert [row["step"] for row in rows(folder)] == [4, 8]
    for row, samples in zip(rows(folder), [range(20), range(20, 40)], strict=True):
        wanted = expected("train", samples)
        wanted |= expected("val/a", STRETCHES["val/a"]) | expected("val/b", STRETCHES["val/b"])
        del wanted["val/b/pearson"]
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("fresh", [False, True], ids=["one object", "one for each batch"])
def test_each_row_and_each_split_has_its_own_samples(fresh):
    check(run_of(Scored(fresh=fresh)))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_with_uneven_shares_or_none_count_each_sample_once(strategy):
    check(on_ranks(3, lambda: run_of(Scored(), strategy=strategy))[0])


def pause_at(step, event="on_step_end"):
    return plugin(**{event: lambda run: run.step == step and run.pause("test")})


@pytest.mark.parametrize("pause", [(2,), (4, "on_eval_batch_end")], ids=["step", "validation"])
def test_a_resume_carries_the_unfinished_row_on(pause):
    run_of(Scored(), pause_at(*pause))
    check(run_of(Scored()))


def test_a_resume_on_other_ranks_does_too():
    on_ranks(2, lambda: run_of(Scored(), pause_at(2)))
    check(run_of(Scored()))


def test_a_failed_step_is_not_counted_twice():
    def fail(run):
        assert run.step != 2

    with pytest.raises(AssertionError):
        run_of(Scored(), plugin(on_gradients=fail))
    check(run_of(Scored()))


def test_updates_that_were_never_returned_are_named(caplog):
    folder = run_of(Scored(silent_in_training=True))
    assert caplog.text.count("'val/a/f1' includes updates from before") == 1
    assert rows(folder)[1]["val/a/f1"] == expected("val/a", STRETCHES["val/a"])["val/a/f1"]
