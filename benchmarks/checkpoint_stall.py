"""How long a save holds up the loop, against `torch.save` with fsync of the same state.

python benchmarks/checkpoint_stall.py [--dir FOLDER] [--device cuda] [--remote URL]

With --remote, the run has a new prefix under that URL, and each round waits for its upload.
Exits with 1 if the median stall is over a fifth of the baseline's median.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import hookloop
from hookloop import hookimpl
from hookloop_checkpoint import load

WIDTH, LAYERS, ROUNDS, LIMIT = 1024, 32, 7, 0.2


class Wide:
    @hookimpl
    def build_model(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    @hookimpl
    def build_dataset(self, split):
        return TensorDataset(torch.randn(4096, WIDTH)) if split == "train" else None

    @hookimpl
    def compute_loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[0])


class Stopwatch:
    """Each round is `torch.save`, two more steps, a save, and as many steps as that save takes."""

    observer = True  # Otherwise core marks the weights before each step, which would count too.

    def __init__(self, uploads):
        self.uploads, self.beside = uploads, "step"
        self.seconds = defaultdict(list)
        self.idle_steps, self.asked, self.saving = 0, None, False

    @hookimpl
    def on_step_start(self):
        self.started = time.perf_counter()
        if self.asked is not None and not self.saving:
            self.seconds["stall"].append(self.started - self.asked)
            self.saving, self.beside = True, "step beside a save"

    @hookimpl
    def on_step_end(self, run):
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        took = time.perf_counter() - self.started
        self.seconds[self.beside].append(took)
        if self.saving:
            return
        self.idle_steps += 1
        if len(self.seconds["stall"]) == ROUNDS:
            run.pause("measured")
        elif self.idle_steps == 1:
            self.seconds["torch.save and fsync"].append(torch_save(run))
        elif self.idle_steps == 3:
            run.request_checkpoint()
            self.asked = time.perf_counter()

    @hookimpl
    def on_checkpoint_saved(self):
        if self.asked is not None:
            self.seconds["until durable"].append(time.perf_counter() - self.asked)
            self.beside, self.durable = "step beside an upload", time.perf_counter()
        if not self.uploads:
            self.end_round()

    @hookimpl
    def on_checkpoint_uploaded(self):
        if self.asked is not None:
            self.seconds["upload"].append(time.perf_counter() - self.durable)
        self.end_round()

    def end_round(self):
        self.idle_steps, self.asked, self.saving, self.beside = 0, None, False, "step"


def torch_save(run):
    started = time.perf_counter()
    state = {"model": run.model.state_dict(), "optimizer": run.optimizers[0].state_dict()}
    path = run.dir / ".baseline.pt"  # A hidden file is not uploaded.
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    took = time.perf_counter() - started
    path.unlink()
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", help="a folder on the disk to measure; default: the temporary one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--remote", metavar="URL", help="also upload each checkpoint there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        remote = args.remote and f"{args.remote.rstrip('/')}/{Path(scratch).name}"
        config = {
            "run": {"dir": scratch},
            "train": {"steps": 10**6, "batch_size": 8, "device": args.device},
            "optimizer": {"use": "adamw", "lr": 1e-6},
            "plugins": {"checkpoint": {"keep": 1, "every_minutes": None, "remote": remote}},
        }
        hookloop.train(config, task=Wide(), plugins=[watch := Stopwatch(uploads=bool(remote))])
        size = sum(path.stat().st_size for path in Path(scratch).glob("checkpoints/step-*/*"))
        started = time.perf_counter()
        load(scratch)
        watch.seconds["verify and load"].append(time.perf_counter() - started)
        if remote:
            started = time.perf_counter()
            load(remote)
            watch.seconds["fetch and load"].append(time.perf_counter() - started)

    baseline = statistics.median(watch.seconds["torch.save and fsync"])
    first, *later = watch.seconds.pop("stall")
    print(f"{size / 1e6:.0f} MB of state, {ROUNDS} saves, {torch.get_num_threads()} thread(s)")
    print(f"{'':<22}{'median ms':>10}{'min':>7}{'max':>7}{'of torch.save':>15}")
    for name, times in {"stall": later, "stall, first save": [first], **watch.seconds}.items():
        middle, low, high = (1000 * pick(times) for pick in (statistics.median, min, max))
        print(f"{name:<22}{middle:>10.0f}{low:>7.0f}{high:>7.0f}{middle / 1000 / baseline:>15.2f}")
    if remote:
        print(f"upload rate: {size / 1e6 / statistics.median(watch.seconds['upload']):.0f} MB/s")
    return int(statistics.median(later) > LIMIT * baseline)


if __name__ == "__main__":
    sys.exit(main())
