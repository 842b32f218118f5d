"""A failure on any rank ends every rank, and is named."""

import errno
import fcntl
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hookloop import ConfigError
from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, train


def on_rank_one(hook, action, step=2):
    return plugin(**{hook: lambda run: action() if (run.rank, run.step) == (1, step) else None})


def run_out_of_memory():
    raise MemoryError("planted")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("hook", "where"),
    [
        ("on_batch_start", "step 3 (forward)"),
        ("on_eval_batch_end", "step 2 (evaluation)"),
        ("on_train_end", "step 2 (events)"),
    ],
)
def test_every_rank_names_the_one_that_raised(strategy, hook, where):
    def job():
        def collectives():
            return dist.group.WORLD._get_backend(
                torch.device("cpu")
            )._get_sequence_number_for_group()

        counts = []
        witness = plugin(
            on_error=lambda: counts.append(collectives()),
            on_run_end=lambda run: Path(f"ended-{run.rank}").write_text(
                str(collectives() - counts[0])
            ),
            save_checkpoint=lambda: None,
        )
        steps = 3 if hook == "on_batch_start" else 2
        train(None, witness, on_rank_one(hook, run_out_of_memory), steps=steps, strategy=strategy)

    outcomes = outcomes_on_ranks(3, job)
    assert [outcome.code for outcome in outcomes] == [1, 1, 1]
    assert isinstance(outcomes[1].error, MemoryError)
    for rank, outcome in enumerate(outcomes):
        assert outcome.trace.endswith(f"rank 1 failed at {where}: MemoryError: planted\n")
        assert Path(f"ended-{rank}").read_text() == "0"


def test_the_next_launch_keeps_the_record_of_a_failure():
    storage = plugin(load_checkpoint=lambda: None)
    outcomes_on_ranks(
        2, lambda: train(None, storage, on_rank_one("on_step_end", run_out_of_memory), steps=2)
    )
    Path("runs/run/ranks/mine.csv").touch()
    assert [o.code for o in outcomes_on_ranks(2, lambda: train(None, storage, steps=2).step)] == [
        0,
        0,
    ]
    assert "planted" in Path("runs/run/ranks/failure-1/failure.json").read_text()
    assert Path("runs/run/ranks/mine.csv").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_others_name_a_rank_that_was_killed(workers):
    killer = on_rank_one("on_batch_start", lambda: os.kill(os.getpid(), signal.SIGKILL))
    first, second = outcomes_on_ranks(2, lambda: train(None, killer, steps=9, workers=workers))
    assert (first.code, second.code) == (1, -signal.SIGKILL)
    assert "rank 1 died at step 3: it was killed" in str(first.error)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_stuck_rank_ends_the_job_with_every_stack(strategy, capfd):
    def wait_for_ever():
        threading.Event().wait()

    stuck = on_rank_one("on_batch_start", wait_for_ever)
    outcomes = outcomes_on_ranks(
        3, lambda: train(None, stuck, steps=9, timeout=4, strategy=strategy)
    )
    assert [outcome.code for outcome in outcomes] == [1, 1, 1]
    assert "rank 1 is stuck at step 3 (forward)" in capfd.readouterr().err.splitlines()[-1]
    stacks = [Path(f"runs/run/ranks/rank-{rank}.stack.txt").read_text() for rank in range(3)]
    assert ["wait_for_ever" in stack for stack in stacks] == [False, True, False]
    assert all("step.py" in stack for stack in stacks)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda rank: train(steps=1 + rank), "train.steps: 1 and 2"),
        (lambda rank: train(Regression(samples=8 + rank), steps=1), "different 'train' data"),
        (lambda rank: train(Regression(val_samples=rank), steps=1), "different splits"),
    ],
)
def test_ranks_that_differ_are_refused(job, message):
    for outcome in outcomes_on_ranks(2, lambda: job(int(os.environ["RANK"]))):
        assert isinstance(outcome.error, ConfigError), outcome.trace
        assert message in str(outcome.error)


@pytest.mark.parametrize("fault", ["no locks", "lock looks free", "no stat"])
def test_passing_faults_of_the_file_system_end_no_healthy_job(fault, monkeypatch):
    monkeypatch.setattr("hookloop._distributed.watchdog.TICK", 0.01)
    monkeypatch.setattr("hookloop._distributed.watchdog._GRACE", 0.2)
    module, name = (os, "stat") if fault == "no stat" else (fcntl, "flock")
    real, calls, survived = getattr(module, name), itertools.count(), threading.Event()

    def flaky(*args, **kwargs):
        if threading.current_thread().name == "hookloop-watchdog":
            if (call := next(calls)) == 50:
                survived.set()
            if fault == "lock looks free" and call in (1, 40):
                return None
            if fault != "lock looks free" and call <= 40:
                raise OSError(errno.ENOLCK if fault == "no locks" else errno.ESTALE, "planted")
        return real(*args, **kwargs)

    def job():
        setattr(module, name, flaky)
        train(None, plugin(on_step_end=lambda: survived.wait(20) and None), steps=1)
        return survived.is_set()

    assert on_ranks(2, job) == [True, True]


def test_a_stale_view_of_the_last_launchs_failure_ends_no_job(monkeypatch):
    monkeypatch.setattr("hookloop._distributed.watchdog.TICK", 0.01)
    monkeypatch.setattr("hookloop._distributed.watchdog._GRACE", 1.0)
    storage, folder = plugin(load_checkpoint=lambda: None), Path("runs/run/ranks")
    failing = on_rank_one("on_step_end", run_out_of_memory)
    outcomes_on_ranks(2, lambda: train(None, storage, failing, steps=2))
    (folder / "timeout").touch()

    def show_the_old_files():
        for name in ("failure.json", "timeout"):
            os.link(folder / "failure-1" / name, folder / name)
        time.sleep(1.5)  # Longer than the grace after which a failure ends the job.

    stale = on_rank_one("on_step_end", show_the_old_files)
    assert on_ranks(2, lambda: train(None, storage, stale, steps=2).step) == [2, 2]
