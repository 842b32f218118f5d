"""`train.tokens`: a run as long as its `tokens` counter says."""

import itertools
import math
import os
import signal

import pytest
import torch

import hookloop
from algorithms import BATCH, DATA, Algorithm
from hookloop import ConfigError, hookimpl
from processes import in_a_process, on_ranks
from support import plugin, rows, train, weights, whole_weights

BUDGET = 1500


def lengths(batch):
    return (batch[0][:, 0].abs() * 20).long() + 1


class Counting(Algorithm):
    """Its samples differ in length, so no two steps of an epoch have the same tokens."""

    @hookimpl
    def build_dataset(self, split):
        return DATA

    @hookimpl
    def compute_loss(self, run, model, batch):
        run.count("tokens", lengths(batch).sum())
        return super().compute_loss(model, batch)


def spent_by_step(budget=BUDGET):
    steps = itertools.cycle(lengths(DATA[:]).view(-1, BATCH).sum(1).tolist())
    spent = [next(steps)]
    while spent[-1] < budget:
        spent.append(spent[-1] + next(steps))
    return spent


def launch(*plugins, folder="run", schedule="linear", task=None, declared=None, **options):
    sections = {
        "run": {"dir": folder},
        "optimizer": {"use": "sgd", "lr": 0.1},
        "schedule": schedule,
        "eval": {"every": 4},
        "plugins": {"checkpoint": {"every": 3, "background": False}, **(declared or {})},
    }
    options = {"tokens": BUDGET, "batch_size": BATCH, "shuffle": False, "log_every": 1} | options
    return train(task or Counting(), *plugins, sections=sections, **options)


def column(run, name):
    return [row[name] for row in rows(run) if name in row]


def test_it_ends_with_the_step_that_spends_the_budget_and_the_schedule_follows(caplog):
    totals, spent = [], spent_by_step()
    run = launch(plugin(on_step_end=lambda run: totals.append(run.total_steps)))
    assert column(run, "count/tokens") == spent
    assert run.step == totals[-1] == len(spent)
    shares = [step / math.ceil(step * BUDGET / n) for step, n in enumerate(spent[:-1], 1)]
    assert column(run, "train/lr") == pytest.approx([0.1 * (1 - share) for share in [0, *shares]])
    assert run.finished
    assert "WARNING" not in caplog.text


def test_a_budget_that_is_met_exactly_takes_no_further_step():
    assert launch(tokens=spent_by_step()[3]).step == 4


@pytest.mark.parametrize("schedule", ["cosine", {"use": "wsd", "warmup_steps": 3}])
def test_with_equal_steps_it_is_a_run_of_so_many_steps(schedule):
    counter = plugin(on_batch_end=lambda run: run.count("tokens", 100))
    options = {"task": Algorithm(), "schedule": schedule}
    by_steps = launch(counter, folder="steps", tokens=None, steps=15, **options)
    assert torch.equal(weights(launch(counter, **options)), weights(by_steps))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_micro_batches_and_rows_change_nothing(strategy):
    schedule = {"use": "cosine", "warmup_ratio": 0.3}

    def job():
        options = {"micro_batch_size": 2, "log_every": 50, "strategy": strategy}
        run = launch(folder="two", schedule=schedule, **options)
        return run.step, whole_weights(run)

    alone = launch(schedule=schedule)
    for step, found in on_ranks(2, job):
        assert step == alone.step
        torch.testing.assert_close(found, weights(alone), atol=1e-5, rtol=0)


def test_a_kill_changes_no_bit(caplog):
    kill = plugin(on_gradients=lambda run: run.step == 7 and os.kill(os.getpid(), signal.SIGKILL))
    assert in_a_process(lambda: launch(kill)).code == -signal.SIGKILL
    resumed, whole = launch(), launch(folder="whole")
    assert torch.equal(weights(resumed), weights(whole))
    assert rows(resumed) == rows(whole)
    assert "the run now has" not in caplog.text
    assert launch().ending == "already_finished"


def test_a_larger_budget_makes_a_longer_run_even_on_other_ranks():
    [first, _] = on_ranks(2, lambda: launch(tokens=700).step)
    longer, whole = launch(), launch(folder="whole")
    assert longer.step == whole.step > first
    assert column(longer, "train/lr")[first:] == column(whole, "train/lr")[first:]
    with pytest.raises(ConfigError, match=r"train.tokens: 1500 -> 900   \(maths\)"):
        launch(tokens=900)


def test_a_budget_that_comes_later_counts_the_tokens_so_far():
    launch(tokens=None, steps=4)
    overrides = ["train.tokens=1.5e3", "train.steps=null"]
    run = hookloop.train("run", task=Counting(), overrides=overrides, accept_changes=True)
    assert column(run, "train/lr")[4:] == column(launch(folder="whole"), "train/lr")[4:]


@pytest.mark.parametrize(
    ("other", "steps"), [({"steps": 3}, 3), ({"epochs": 1}, 5), ({"epochs": 9}, None)]
)
def test_the_first_length_that_is_reached_ends_the_run(other, steps, caplog):
    run = launch(**other)
    assert run.step == run.total_steps == (steps or len(spent_by_step()))
    assert "WARNING" not in caplog.text


def test_progress_and_throughput_know_the_end(capfd):
    run = launch(declared={"progress": {}, "throughput": {}})
    etas = column(run, "perf/eta_seconds")
    assert min(etas[:-1]) > 0 == etas[-1]
    assert f"step {run.step}/{run.step}" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("count", "message"),
    [(None, "no tokens by step 1,"), (math.nan, "nan tokens by step 1,"), (0, "by step 101")],
)
def test_a_task_that_counts_no_tokens_is_told_how(count, message):
    counter = plugin(on_batch_end=lambda run: count is None or run.count("tokens", count))
    with pytest.raises(ConfigError, match=rf"{message}.*run.count\('tokens', n\)"):
        train(Algorithm(), counter, tokens=BUDGET)


def test_a_scheduler_that_fixes_its_steps_is_refused():
    with pytest.raises(ConfigError, match="fixes its steps at the start"):
        launch(schedule={"use": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1})
