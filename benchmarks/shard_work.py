"""The host's work on a step's gradients under FSDP: their norm, and one scaling.

python benchmarks/shard_work.py

The model has the 291 tensors of an 8B Llama, but tiny ones, so that only the host's work counts.
Times are those of the loop's thread on a core, so waits for other ranks and processes do not show.
Exits with 1 if the two together take over 5 ms.
"""

import functools
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import torch
from torch import nn

import hookloop
from hookloop._optim.gradients import Gradients
from hookloop.testing import on_ranks
from turns import print_table

TENSORS, STEPS, LIMIT_MS = 291, 40, 5


class Gains(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.ones(8, 4) for _ in range(TENSORS))

    def forward(self, inputs):
        return (torch.stack(list(self.gains)) * inputs.mean()).square().sum()


def time_calls(name, seconds):
    """Adds the time of each call of `Gradients`' method `name` to the last entry of `seconds`."""
    method = getattr(Gradients, name)

    def timed(*arguments):
        started = time.thread_time()
        result = method(*arguments)
        seconds[-1] += time.thread_time() - started
        return result

    setattr(Gradients, name, timed)


class Stopwatch:
    def __init__(self):
        self.seconds = defaultdict(list)
        for name in ("_norm_of_kind", "clip"):
            time_calls(name, self.seconds[name])

    @hookloop.hookimpl
    def on_step_start(self):
        for times in self.seconds.values():
            times.append(0.0)


def measure(folder, shard_ranks):
    """The median milliseconds of a step's norm, and of its clipping, which scales each gradient."""
    task = hookloop.Task(
        model=Gains,
        train=torch.ones(4 * STEPS, 1),
        loss=lambda model, batch: model(batch),
    )
    train = {"steps": STEPS, "batch_size": 4, "clip_norm": 1e-3, "device": "cpu"}
    train |= {"strategy": "fsdp", "shard_ranks": shard_ranks}
    watch = Stopwatch()
    hookloop.train({"run": {"dir": folder}, "train": train}, task=task, plugins=[watch])
    return [1000 * statistics.median(times) for times in watch.seconds.values()]


def main():
    torch.set_num_threads(1)
    rows = {}
    for name, ranks in {"FSDP, 2 ranks": 2, "HSDP, 2 groups of 2": 4}.items():
        with tempfile.TemporaryDirectory() as folder:
            norm, scaling = on_ranks(ranks, functools.partial(measure, folder, 2))[0]
        rows[name] = norm, scaling, norm + scaling
    header = f"{TENSORS} tensors, rank 0", "Norm, ms", "Scaling, ms", "Together, ms"
    print_table(header, [(name, *(f"{ms:.1f}" for ms in row)) for name, row in rows.items()])
    return int(any(together > LIMIT_MS for *_, together in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
