"""Workers start, survive the job's signals and end with the job, under each start method."""

import functools
import multiprocessing
import os
import select
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import hookloop
from augmenting import JsonStore, load_json
from processes import PATIENCE, in_a_process

TASK = """
import os, signal, subprocess
import torch
from hookloop import hookimpl

class Data:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "1000"]) as child:
            child.terminate()
        if index == 4:
            for number in signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM:
                os.killpg(0, number)
        return torch.ones(1)

class Task:
    @hookimpl
    def build_dataset(self, split):
        return Data() if split == "train" else None

    @hookimpl
    def build_model(self):
        return torch.nn.Linear(1, 1)

    @hookimpl
    def compute_loss(self, model, batch):
        return model(batch).mean()
"""


@pytest.mark.parametrize(
    ("method", "file"), [("fork", "test.py"), ("spawn", "code.py"), ("forkserver", "my-task.py")]
)
def test_workers_start_and_survive_signals_to_the_group(method, file, capfd):
    Path("project").mkdir()
    Path("project", file).write_text(TASK)
    train = {"steps": 5, "batch_size": 8, "workers": 1, "shuffle": False, "device": "cpu"}
    config = {"task": f"project/{file}:Task", "train": train, "run": {"dir": "run"}}

    def job():
        multiprocessing.set_start_method(method, force=True)
        with pytest.raises(SystemExit):
            hookloop.train(config, plugins=[JsonStore()])
        if method == "forkserver":  # The program's own processes come from the same server.
            own = multiprocessing.Process(target=signal.raise_signal, args=[signal.SIGTERM])
            own.start(), own.join()
            assert own.exitcode == -signal.SIGTERM

    outcome = in_a_process(job)
    assert outcome.code == 0, outcome.trace
    assert load_json("run")["step"] == 1
    assert "resource_tracker" not in capfd.readouterr().err


class Calling:
    """A dataset that calls `action` for one of its samples."""

    def __init__(self, action, index=0):
        self.action, self.index = action, index

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == self.index:
            self.action()
        return torch.ones(1)


def train_on(data, *plugins, **options):
    task = hookloop.Task(model=torch.nn.Linear(1, 1), train=data, loss=lambda m, b: m(b).mean())
    train = {"steps": 4, "batch_size": 2, "shuffle": False, "device": "cpu", **options}
    return hookloop.train({"train": train, "run": {"dir": "run"}}, task=task, plugins=plugins).step


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class LazyLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "make", [DataLoader, LazyLoader, lambda *a, **k: Prefetcher(DataLoader(*a, **k))]
)
def test_a_users_loader_survives_a_signal_and_keeps_its_own_settings(make):
    def init(worker):
        Path(f"init-{worker}").touch()

    def job():
        data = Calling(functools.partial(os.killpg, 0, signal.SIGTERM))
        loader = make(data, 2, num_workers=1, worker_init_fn=init)
        with pytest.raises(SystemExit):
            train_on(loader, JsonStore())
        inner = getattr(loader, "loader", loader)
        return inner.worker_init_fn is init, inner.multiprocessing_context

    outcome = in_a_process(job)
    assert outcome.value == (True, None), outcome.trace
    assert load_json("run")["step"] == 1
    assert Path("init-0").exists()


def test_a_child_that_a_worker_forks_can_be_terminated():
    def fork_and_terminate():
        if (child := os.fork()) == 0:
            threading.Event().wait()
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    outcome = in_a_process(lambda: train_on(Calling(fork_and_terminate), workers=1))
    assert outcome.value == 4, outcome.trace


def test_a_stuck_worker_does_not_outlive_a_job_that_is_killed():
    def kill_the_job_and_stick():
        os.kill(os.getppid(), signal.SIGKILL)
        threading.Event().wait()

    reader, writer = os.pipe()  # The job and its workers inherit it, and hold it while they live.
    outcome = in_a_process(lambda: train_on(Calling(kill_the_job_and_stick), workers=2))
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert select.select([pipe], [], [], PATIENCE)[0], "a worker lives on"
    assert outcome.code == -signal.SIGKILL
