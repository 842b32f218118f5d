"""Kills a job at random instants, and checks that it always ends as an unbroken run does.

python benchmarks/soak.py [--kills 200] [--seed 0] [--dir FOLDER] [--wipe URL]

With --wipe, each run has a new prefix under that URL or folder, and each kill takes the disk too.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # once here: in each fork's first optimizer it would take most of the kills
from torch import nn

import hookloop
from hookloop import hookimpl
from hookloop_checkpoint import load
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.parts import Downloader
from hookloop_checkpoint._remote.prefix import PARTS, read_prefix


class Augmented:
    def __len__(self):
        return 70

    def __getitem__(self, index):
        inputs = torch.randn(16) + random.random() + np.random.rand() + index / 70
        return inputs, inputs.mean(0, keepdim=True)


class Task:
    """Whatever a resume got wrong would reach its weights."""

    batches = 0

    @hookimpl
    def build_model(self):
        layers = nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 256)
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(256, 1))

    @hookimpl
    def build_dataset(self, split):
        return Augmented()

    @hookimpl
    def compute_loss(self, model, batch):
        self.batches += model.training
        return nn.functional.mse_loss(model(batch[0]), batch[1] + self.batches / 100)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def train(folder, remote, workers):
    os.setpgid(0, 0)
    logging.getLogger("hookloop").setLevel(logging.ERROR)
    config = {
        "run": {"dir": str(folder)},
        "train": {"epochs": 12, "batch_size": 16, "micro_batch_size": 8, "log_every": 2}
        | {"workers": workers, "device": "cpu"},
        "eval": {"every": 7},
        "schedule": {"use": "cosine", "warmup_steps": 5},
        "plugins": {"checkpoint": {"every": 3, "keep": 1, "best": {"metric": "val/loss"}}},
    }
    config["plugins"]["checkpoint"]["remote"] = remote
    hookloop.train(config, task=Task())


def launch(folder, remote, workers=0, kill_after=None):
    """Returns whether the launch was killed. If not, it has finished the run."""
    arguments = folder, remote, workers
    process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    process.start()
    os.setpgid(process.pid, process.pid)  # on both sides, so that it holds before either goes on
    try:
        process.join(kill_after)
    finally:
        if process.exitcode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"a launch in {folder} failed with exit code {process.exitcode}")
    return process.exitcode != 0


def inspect(folder, remote):
    """Returns the newest checkpoint's step, and what unfinished saves or uploads have left."""
    if remote is None:
        steps = [int(path.stem[5:]) for path in folder.glob("checkpoints/step-*")]
        return max(steps, default=0), {*folder.glob("checkpoints/.scratch-*")}
    with closing(Client(remote, timeout=60)) as client:
        manifest = read_prefix(client)
        for checkpoint in manifest.checkpoints:
            Downloader(client).verify(checkpoint)
        if manifest.set_aside:
            sys.exit(f"{remote} has set a checkpoint aside")
        named = tuple(manifest.places())
        unnamed = {key for key in client.keys(PARTS) if not key.startswith(named)}
        return max(manifest.manifests(), default=0), unnamed


def compare(folder, remote, unbroken):
    for which, place in itertools.product(("last", "best"), filter(None, (folder, remote))):
        ours, theirs = load(place, which), load(unbroken, which)
        for state in (ours, theirs):
            state["optimizers"] = state["optimizers"][0]["state"]
        for key in ("step", "model", "optimizers", "rank"):
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
    if (folder / "metrics.jsonl").read_bytes() != (unbroken / "metrics.jsonl").read_bytes():
        sys.exit(f"{folder}/metrics.jsonl differs from {unbroken}/metrics.jsonl")
    for stray in (*folder.glob("checkpoints/.scratch-*"), *folder.glob("checkpoints/set-aside")):
        sys.exit(f"{stray} should not be there")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", help="a folder on the disk to try; default: the temporary one")
    parser.add_argument("--wipe", metavar="URL", help="keep the runs there, and wipe the disk")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    scratch = Path(tempfile.mkdtemp(prefix="soak-", dir=args.dir))  # kept if anything fails
    chance, tally, started = random.Random(args.seed), Counter(), time.monotonic()

    def remote_of(folder):
        return args.wipe and f"{args.wipe.rstrip('/')}/{scratch.name}-{folder.name}"

    launch(scratch / "unbroken", remote_of(scratch / "unbroken"))
    span = time.monotonic() - started

    while tally["kills"] < args.kills:
        folder, reached, leftovers = scratch / f"run-{tally['runs']}", 0, set()
        while launch(
            folder,
            remote_of(folder),
            workers=chance.choice([0, 0, 2]),
            kill_after=chance.uniform(0, span) if tally["kills"] < args.kills else None,
        ):
            tally["kills"] += 1
            if args.wipe and folder.exists():
                shutil.rmtree(folder)
            newest, unfinished = inspect(folder, remote_of(folder))
            tally["in a save"] += bool(unfinished - leftovers)
            leftovers |= unfinished
            if newest < reached:
                sys.exit(f"{folder} has lost its checkpoint of step {reached}")
            tally["after a new checkpoint"] += newest > reached
            reached = newest
        compare(folder, remote_of(folder), scratch / "unbroken")
        for stray in inspect(folder, remote_of(folder))[1]:
            sys.exit(f"{stray} should not be there")
        tally["runs"] += 1
    shutil.rmtree(scratch)
    saved, save = ("published", "an upload") if args.wipe else ("saved", "a save")
    print(
        f"{tally['kills']} kills over {tally['runs']} runs in {time.monotonic() - started:.0f} s. "
        f"{tally['after a new checkpoint']} came after their launch had {saved}, and "
        f"{tally['in a save']} left {save} or a removal half done.\n"
        "Every run ended bit for bit as the unbroken one, and no checkpoint was damaged."
    )


if __name__ == "__main__":
    main()
