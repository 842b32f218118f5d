"""Several runs in one Python process."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

import hookloop
from hookloop import Task
from processes import on_ranks
from support import Regression, plugin, train

DATA = Regression().build_dataset("train")


def survivors(**options):
    """What is still alive once a run is dropped, with no help from the garbage collector."""
    train(steps=1)  # The first optimizer's imports keep the frames that they are made in.
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        task = Task(model=model, train=DATA, val=DATA, loss=nn.MSELoss())
        steering = plugin(on_epoch_start=lambda: None, on_gradients=lambda: None)
        run = train(task, steering, steps=7, **options)
        assert run.hook.compute_loss(model=model, batch=DATA[:4]) > 0
        found = {
            "run": run,
            "model": model,
            "weight": model[0].weight,
            "optimizer": run.optimizers[0],
        }
        references = {name: weakref.ref(value) for name, value in found.items()}
        del model, task, run, found
        return [name for name, reference in references.items() if reference() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_checkpointing": ["Sequential"], "workers": 1},
        {"sections": {"optimizer": {"use": "lbfgs", "lr": 0.01, "max_iter": 2}}},
        {
            "sections": {
                "run": {"dir": "saved"},
                "schedule": "cosine",
                "plugins": {"checkpoint": {}},
            }
        },
    ],
)
def test_a_finished_run_is_freed_with_its_last_reference(options):
    assert survivors(**options) == []


def test_so_is_one_under_ddp():
    assert on_ranks(2, lambda: survivors(batch_size=8)) == [[], []]


def test_runs_in_two_threads_are_told_that_they_share_the_generators(caplog):
    together = threading.Barrier(2, timeout=60)

    def job(folder):
        meet = plugin(on_train_start=lambda: together.wait())
        train(None, meet, steps=1, sections={"run": {"dir": folder}})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(job, "ab"))
    assert "Give each run a process of its own" in caplog.text


def test_runs_in_turn_and_a_run_inside_a_hook_are_not(caplog):
    def score(run):
        hookloop.evaluate(
            {"train": {"steps": 1}}, {"model": run.model.state_dict()}, task=Regression()
        )

    train(None, plugin(on_step_end=score), steps=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, steps=1).result()
    assert "thread" not in caplog.text
