"""One rank that is stuck says so, and a signal still ends it."""

import ctypes
import logging
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from augmenting import JsonStore, load_json
from processes import in_a_process
from support import plugin, train, weights

TIMEOUT = 0.4


def wait_for_ever():
    threading.Event().wait()


def wait_in_native_code():
    """As in a collective or a device's driver, no Python handler gets to run."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


def swallow_everything():
    while True:
        try:
            wait_for_ever()
        except BaseException:
            continue


def wait_until_said(words):
    while words not in Path("stderr").read_text():
        time.sleep(0.01)


def signal_group(times=1):
    for _ in range(times):
        os.killpg(0, signal.SIGTERM)  # `in_a_process` has made the group for this job alone.


def repeat_when_asked():
    threading.Thread(
        target=lambda: (wait_until_said("Send the signal again"), signal_group()), daemon=True
    ).start()


def at_step(hook, step, action):
    return plugin(**{hook: lambda run: action() if run.step == step else None})


def job(*plugins, task=None, folder="run", **options):
    sections = {"run": {"dir": folder}}
    options = {"steps": 5, "timeout": TIMEOUT, "shuffle": False, **options}
    return weights(train(task, *plugins, JsonStore(), sections=sections, **options))


def launch(*plugins, **options):
    """Returns the exit code, and what the job wrote to stderr."""

    def child():
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        job(*plugins, **options)

    outcome = in_a_process(child)
    return outcome.code, Path("stderr").read_text() + outcome.trace


def test_a_stall_is_reported_with_its_stack_and_the_job_goes_on(caplog):
    def wait_for_the_report():
        while "stuck at step 3" not in caplog.text:
            time.sleep(0.01)

    with caplog.at_level(logging.WARNING):
        stalled = job(at_step("on_batch_start", 2, wait_for_the_report))
    (report,) = [text for text in caplog.messages if "stuck at step 3 (forward)" in text]
    assert "0.4 s (train.timeout)" in report
    assert "in wait_for_the_report" in report
    assert torch.equal(stalled, job(folder="whole"))


class Sticking(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        if index == 8 and Path("stick").exists():
            wait_for_ever()
        return self.dataset[index]


@pytest.mark.parametrize("workers", [0, 2])
def test_one_signal_saves_a_job_that_waits_for_data(workers):
    def build_dataset(split):
        dataset = yield
        return Sticking(dataset) if split == "train" else dataset

    sticking = plugin(build_dataset=build_dataset)
    Path("stick").touch()
    ended = plugin(on_run_end=lambda run: Path(run.ending).touch())
    code, said = launch(sticking, ended, at_step("on_step_start", 2, signal_group), workers=workers)
    assert (code, load_json("run")["step"]) == (143, 2), said
    assert "got SIGTERM, but nothing has moved" in said
    assert "at step 3 (data)" in said
    assert Path("signalled").exists()
    Path("stick").unlink()
    assert torch.equal(job(sticking), job(folder="whole"))


@pytest.mark.parametrize(
    ("hook", "stall", "saved"),
    [
        ("on_batch_start", wait_for_ever, 2),
        ("optimizer_step", wait_for_ever, None),
        ("on_batch_start", wait_in_native_code, None),
        ("on_batch_start", swallow_everything, None),
    ],
)
def test_a_repeated_signal_ends_a_stuck_job_and_saves_what_is_whole(hook, stall, saved):
    def stick(run):
        if run.step == 2:
            repeat_when_asked(), signal_group(), stall()
        return (yield)

    code, said = launch(plugin(**{hook: stick}))
    assert code == 143, said
    assert "SIGTERM was repeated" in said
    assert (load_json("run") or {}).get("step") == saved


def test_echoes_of_a_signal_cut_short_neither_a_slow_step_nor_a_slow_save():
    def slow_step():
        signal_group(times=3)
        wait_until_said("(forward)")

    def slow_save():
        wait_until_said("(checkpoint)")
        return (yield)

    slow = at_step("on_batch_start", 2, slow_step), plugin(save_checkpoint=slow_save)
    code, said = launch(*slow, timeout=1)
    assert (code, load_json("run")["step"]) == (143, 3), said
    assert "repeated" not in said


def test_a_stuck_save_ends_on_a_repeat_after_the_warning():
    def stuck_save():
        repeat_when_asked(), wait_for_ever()
        return (yield)

    storage = plugin(save_checkpoint=stuck_save)
    code, said = launch(storage, at_step("on_step_end", 2, signal_group))
    assert (code, load_json("run")) == (143, None), said
    assert "lose the work since the last checkpoint" in said


def test_a_process_that_a_plugin_forks_can_be_terminated_and_the_job_goes_on():
    def start_and_end_a_child():
        child = multiprocessing.get_context("fork").Process(target=wait_for_ever)
        child.start(), child.terminate(), child.join()
        assert child.exitcode == -signal.SIGTERM

    code, said = launch(at_step("on_step_end", 1, start_and_end_a_child))
    assert (code, load_json("run")["step"]) == (0, 5), said


def test_the_programs_own_wakeup_descriptor_hears_signals_and_is_put_back():
    def child():
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An earlier DataLoader may have handled it.
        signal.signal(signal.SIGUSR2, lambda *_: None)
        job(at_step("on_step_end", 1, lambda: signal.raise_signal(signal.SIGUSR2)))
        return list(os.read(reader, 8)), signal.set_wakeup_fd(-1) == writer

    assert in_a_process(child).value == ([signal.SIGUSR2], True)
