import itertools
import math

import pytest
import torch
from torch import nn

import hookloop
from hookloop import Mean
from processes import on_stand_in
from support import plugin, rows, scored_by, train


def counting(loss, **data):
    """A task whose samples are the numbers 0 to 9, and whose loss the test dictates."""

    def compute_loss(run, model, batch):
        zero = model.weight.sum() * 0
        result = loss(run, batch.double())
        return result | {"loss": zero + batch.double().mean()}

    sets = {"train": torch.arange(10), **data}
    return plugin(
        build_model=lambda: nn.Linear(1, 1),
        build_dataset=lambda split: sets.get(split),
        compute_loss=compute_loss,
    )


def test_rows_are_weighted_means_over_their_window():
    run = train(counting(lambda run, batch: {}), epochs=1, shuffle=False, log_every=2)
    first, second = rows(run)
    assert (first["step"], first["train/loss"], first["count/samples"]) == (2, 3.5, 8)
    assert (second["step"], second["train/loss"], second["train/epoch_loss"]) == (3, 8.5, 4.5)
    assert "train/epoch_loss" not in first


def test_each_epoch_has_its_own_mean():
    task = counting(lambda run, batch: {})
    shift = plugin(fetch_batch=lambda run: (yield) + 10 * run.epoch)
    run = train(task, shift, epochs=2)
    assert [(row["epoch"], row["train/epoch_loss"]) for row in rows(run)] == [(0, 4.5), (1, 14.5)]


def test_sources_that_come_and_go_keep_their_own_means():
    def by_source(run, batch):
        small, large = batch[batch < 3], batch[batch > 6]
        found = {"loss/small": Mean(small.mean(), len(small))}  # NaN where there is none
        return found | ({"loss/large": Mean(large.mean(), len(large))} if len(large) else {})

    task = counting(by_source, val=torch.arange(9))
    [row] = rows(train(task, epochs=1, micro_batch_size=2))
    assert (row["train/loss/small"], row["train/loss/large"]) == (1, 8)
    assert (row["val/loss/small"], row["val/loss/large"], row["val/loss"]) == (1, 7.5, 4)


def test_named_sets_and_the_test_split_share_the_last_row():
    val = {"a": torch.tensor([1, 2]), "b": torch.tensor([7])}
    run = train(counting(lambda run, batch: {}, val=val, test=torch.tensor([9, 10])), steps=1)
    [row] = rows(run)
    assert (row["val/a/loss"], row["val/b/loss"], row["test/loss"]) == (1.5, 7, 9.5)
    assert row == {"step": 1, **run.metrics}


def test_log_and_count_keep_training_and_evaluation_apart():
    def report(run, batch):
        run.log("largest", batch.max())
        run.count("tokens", batch.sum())
        return {}

    run = train(counting(report, val=torch.tensor([100])), epochs=1, shuffle=False)
    assert (run.metrics["largest"], run.metrics["val/largest"]) == (pytest.approx(19 / 3), 100)
    assert run.counters == {"samples": 10, "tokens": 45}


def test_a_logged_tensor_is_taken_as_it_is_then():
    value = torch.zeros(1)
    run = train(None, plugin(on_step_end=lambda run: run.log("x", value.add_(1))), steps=3)
    assert run.metrics["x"] == 2


def test_sums_are_exact_for_half_precision_and_large_counts():
    def report(run):
        run.log("x", torch.tensor(3, dtype=torch.bfloat16))
        run.count("n", torch.tensor(2**40 + 1))

    run = train(None, plugin(on_step_end=report), steps=300, log_every=1000, batch_size=1)
    assert (run.metrics["x"], run.counters["n"]) == (3, 300 * (2**40 + 1))


def test_non_finite_figures_are_strings_in_the_file():
    def report(run):
        for name, value in {"a": math.nan, "b": math.inf, "c": -math.inf}.items():
            run.log(name, value)

    [row] = rows(train(None, plugin(on_step_end=report), steps=1))
    assert [row[name] for name in "abc"] == ["NaN", "Infinity", "-Infinity"]


def test_collect_and_derive_come_before_anyone_sees_the_figures():
    def median(run, metrics):
        if run.split == "val":
            return {"val/median": run.collected["values"].median()}
        return None

    def double(metrics):
        if "val/median" in metrics:
            metrics["val/double"] = 2 * metrics["val/median"]

    seen = {}
    task = counting(
        lambda run, batch: run.collect("values", batch) or {}, val=torch.tensor([9, 1, 50, 2, 70])
    )
    listener = plugin(on_eval_end=lambda metrics: seen.update(metrics))
    run = train(
        task, listener, plugin(derive_metrics=median), plugin(derive_metrics=double), steps=1
    )
    assert seen == {"val/loss": 26.4, "val/median": 9, "val/double": 18}
    assert {type(value) for value in run.metrics.values()} == {float}


@pytest.mark.parametrize(
    "hooks",
    [
        [{"on_step_end": lambda run: run.log("train/loss", 1)}],
        [{"on_step_end": lambda run: run.log("train/lr", 1)}],
        [{"on_step_end": lambda run: run.log("val/loss", 1)}],
        [{"on_step_end": lambda run: run.log("step", 1)}],
        [
            {"on_step_end": lambda run: run.log("x", 1)},
            {"on_step_start": lambda run: run.log("x", 1)},
        ],
        [{"derive_metrics": lambda run: {f"{run.split}/loss": 1.0}}],
    ],
)
def test_two_sources_of_one_name_are_an_error(hooks):
    with pytest.raises(ValueError, match=r"the metric '.*' (comes from both|has a source)"):
        train(None, *(plugin(**each) for each in hooks), steps=1)


def test_what_is_logged_after_the_last_row_is_not_lost():
    [row] = rows(train(None, plugin(on_train_end=lambda run: run.log("late", 5)), steps=2))
    assert row["late"] == 5


def test_what_is_logged_at_an_epochs_end_joins_that_epochs_row():
    logger = plugin(on_epoch_end=lambda run: run.log("ended", run.epoch))
    assert [row["ended"] for row in rows(train(None, logger, epochs=3))] == [0, 1, 2]


def test_a_summed_loss_is_refused():
    with pytest.raises(ValueError, match="reduction='sum'"):
        hookloop.Task(model=nn.Linear(1, 1), train=[], loss=nn.MSELoss(reduction="sum"))


def test_between_rows_a_step_reads_the_device_once():
    def compute_loss(run, model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        run.count("tokens", (errors > 0).sum())
        run.log("largest", errors.max())
        return {"loss": Mean(errors.mean(), (errors >= 0).sum()), "least": errors.min()}

    def count(waits):
        counts = []
        watcher = plugin(on_step_start=lambda: counts.append(len(waits)))
        task = scored_by(compute_loss, samples=99)
        train(task, watcher, steps=9, clip_norm=0.1, device="stand_in")
        return [later - earlier for earlier, later in itertools.pairwise(counts[1:])]

    assert on_stand_in(count) == [[1] * 7]


@pytest.mark.parametrize("records", [False, True])
def test_a_compiled_function_may_return_a_mean_and_record_values(records):
    def score(run, model, inputs, targets):
        errors = (model(inputs) - targets).square()
        if records:
            run.count("tokens", (errors > 0).sum())
            run.log("largest", Mean(errors.max(), 2))
            run.collect("errors", errors)
        return Mean(errors.mean(), (errors >= 0).sum())

    def metrics_with(function, folder):
        task = scored_by(lambda run, model, batch: function(run, model, *batch))
        return train(task, steps=12, sections={"run": {"dir": folder}}).metrics

    compiled = torch.compile(score, backend="eager", fullgraph=not records)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert metrics_with(compiled, "compiled") == metrics_with(score, "eager")


def test_a_task_from_torchs_own_loss_is_weighted_by_its_labels():
    torch.manual_seed(0)
    inputs, labels = torch.randn(9, 4), torch.tensor([0, -100, -100, -100, 1, 1, 2, -100, 0])
    data = list(zip(inputs, labels, strict=True))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]))
    task = hookloop.Task(model=nn.Linear(4, 3), train=data, val=data, loss=loss)
    run = train(task, steps=2, sections={"eval": {"batch_size": 2}})
    assert run.metrics["val/loss"] == pytest.approx(loss(run.model(inputs), labels).item())


def test_a_loss_of_outputs_and_targets_is_told_how_task_calls_it():
    data = [(torch.ones(1), torch.ones(1))]
    with pytest.raises(TypeError, match=r"Pass an instance: MSELoss\(\)"):
        hookloop.Task(model=nn.Linear(1, 1), train=data, loss=nn.MSELoss)
    task = hookloop.Task(model=nn.Linear(1, 1), train=data, loss=lambda out, y: (out - y).mean())
    with pytest.raises(TypeError, match=r"calls this loss with \(model, batch\)"):
        train(task, steps=1)
