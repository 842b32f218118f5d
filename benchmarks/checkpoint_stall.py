"""How long a save holds up the loop, against `torch.save` with fsync of the same state.

python benchmarks/checkpoint_stall.py [--dir FOLDER] [--device cuda]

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

    def __init__(self):
        self.seconds = defaultdict(list)
        self.idle_steps, self.asked, self.saving = 0, None, False

    @hookimpl
    def on_step_start(self):
        self.started = time.perf_counter()
        if self.asked is not None and not self.saving:
            self.seconds["stall"].append(self.started - self.asked)
            self.saving = True

    @hookimpl
    def on_step_end(self, run):
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        took = time.perf_counter() - self.started
        self.seconds["step beside a save" if self.saving else "step"].append(took)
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
        self.idle_steps, self.asked, self.saving = 0, None, False


def torch_save(run):
    started = time.perf_counter()
    state = {"model": run.model.state_dict(), "optimizer": run.optimizers[0].state_dict()}
    with (run.dir / "baseline.pt").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    took = time.perf_counter() - started
    (run.dir / "baseline.pt").unlink()
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", help="a folder on the disk to measure; default: the temporary one")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        config = {
            "run": {"dir": scratch},
            "train": {"steps": 10**6, "batch_size": 8, "device": args.device},
            "optimizer": {"use": "adamw", "lr": 1e-6},
            "plugins": {"checkpoint": {"keep": 1, "every_minutes": None}},
        }
        hookloop.train(config, task=Wide(), plugins=[watch := Stopwatch()])
        size = sum(path.stat().st_size for path in Path(scratch).glob("checkpoints/step-*/*"))
        started = time.perf_counter()
        load(scratch)
        watch.seconds["verify and load"].append(time.perf_counter() - started)

    baseline = statistics.median(watch.seconds["torch.save and fsync"])
    first, *later = watch.seconds.pop("stall")
    print(f"{size / 1e6:.0f} MB of state, {ROUNDS} saves, {torch.get_num_threads()} thread(s)")
    print(f"{'':<22}{'median ms':>10}{'min':>7}{'max':>7}{'of torch.save':>15}")
    for name, times in {"stall": later, "stall, first save": [first], **watch.seconds}.items():
        middle, low, high = (1000 * pick(times) for pick in (statistics.median, min, max))
        print(f"{name:<22}{middle:>10.0f}{low:>7.0f}{high:>7.0f}{middle / 1000 / baseline:>15.2f}")
    return int(statistics.median(later) > LIMIT * baseline)


if __name__ == "__main__":
    sys.exit(main())
