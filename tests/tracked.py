"""Jobs for the tests of both trackers."""

import os
import signal
import time

import torch

import hookloop
from hookloop._cli.main import main
from processes import PATIENCE, in_a_process
from support import plugin, rows

TEXT = "<b>&é</b>\r\n  two"
PIXELS = torch.arange(18, dtype=torch.uint8).reshape(3, 2, 3)


def launch(tracker, *plugins, overrides=(), folder="run", accept_changes=False, **options):
    """Twelve steps with a row each, a validation and a save every four, and a test split."""
    config = {
        "run": {"dir": folder},
        "task": {"use": "support:Regression", "test_samples": 3},
        "train": {"steps": 12, "batch_size": 4, "log_every": 1, "device": "cpu"},
        "eval": {"every": 4},
        "plugins": {
            "checkpoint": {"every": 4, "background": False},
            tracker: {"live": False, "timeout": PATIENCE, **options},
        },
    }
    return hookloop.train(
        config, overrides=overrides, plugins=plugins, accept_changes=accept_changes
    )


def send(tracker, *arguments):
    return main([f"send-{tracker}", *map(str, arguments)])


def before_step(step, action):
    """A plugin that calls `action(run)` once `step` steps have had their rows and saves."""
    return plugin(on_step_start=lambda run: action(run) if run.step == step else None)


def killed_after(step, tracker, *plugins, **options):
    kill = before_step(step, lambda run: os.kill(os.getpid(), signal.SIGKILL))
    outcome = in_a_process(lambda: launch(tracker, *plugins, kill, **options) and None)
    assert outcome.code == -signal.SIGKILL, outcome


def wait_until(condition):
    """Nothing tells this process of what a sender or a server has done, so it must look."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def curves(folder):
    """Each metric's points in metrics.jsonl, as text, so that a NaN equals a NaN."""
    found = {}
    for row in rows(folder):
        for name in row.keys() - {"step"}:
            found.setdefault(name, []).append((row["step"], repr(float(row[name]))))
    return found


def showing_media():
    def show(run):
        if run.step % 6 == 0:
            run.hook.on_media(name="sample", kind="text", value=TEXT)
            run.hook.on_media(name="sample", kind="text", value="only the first counts")
            run.hook.on_media(name="../up", kind="image", value=PIXELS)
            run.hook.on_media(name="tone", kind="audio", value=(torch.tensor([0, 1, -1.0]), 8000))
            values = torch.tensor([0, 0, 64, torch.nan])
            run.hook.on_media(name="spread", kind="histogram", value=values)

    def early(run):
        run.hook.on_media(name="prompt", kind="text", value="before training")

    return plugin(on_run_start=early, on_step_end=show)


def logging_names(**values):
    def log(run):
        for name, value in values.items():
            run.log(name, value)

    return plugin(on_step_end=log)
