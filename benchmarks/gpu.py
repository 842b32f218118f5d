"""Checks hookloop on one GPU, and times a 124M-parameter GPT beside a tuned hand-written loop.

python benchmarks/gpu.py [--device cuda:1] [--batch-size 16] [--dir FOLDER]

On the CPU, everything runs at a small size. Exits with 1 if a check fails.
docs/performance.md has the method.
"""

import argparse
import functools
import statistics
import sys
import tempfile

import attrs
import torch

from by_hookloop import SIX
from gpu_checks import check_all
from gpu_loops import AfterStep, Setting, by_hand, by_hookloop, gpt_job, save_by_hand
from hookloop import hookimpl
from jobs import LOG_EVERY
from turns import print_table, ratio, take_turns, unseen

GPT_124M = {"vocab_size": 50304, "context": 1024, "layers": 12, "heads": 12, "width": 768}
SMALL = {"vocab_size": 256, "context": 16, "layers": 1, "heads": 2, "width": 32}
HAND, OURS = "by hand", "hookloop, six plugins"
AIM = 1.02


class Stopwatch:
    """Times the steps between a job's warm-up and its last, and notes the peak memory in them."""

    def __init__(self, job, setting):
        self.job, self.setting = job, setting
        self.started = self.step_seconds = self.peak_bytes = None

    def after_step(self, step):
        device = self.setting.device
        if step == self.job.warm_up:
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            self.started = self.setting.now()
        elif step == self.job.warm_up + self.job.timed_steps:
            self.step_seconds = (self.setting.now() - self.started) / self.job.timed_steps
            if device.type == "cuda":
                self.peak_bytes = torch.cuda.max_memory_allocated(device)


def time_by_hand(job, setting):
    by_hand(job, setting, (watch := Stopwatch(job, setting)).after_step)
    return watch


def time_by_hookloop(job, setting, scratch):
    watch = Stopwatch(job, setting)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        by_hookloop(job, setting, folder, SIX, AfterStep(lambda run: watch.after_step(run.step)))
    return watch


def peak_flops(job, setting, scratch):
    """What the throughput plugin divides by: the data sheet's figure, else the one it measures."""
    for source, options in {"listed": {}, "measured": {"peak_flops": "measure"}}.items():
        with tempfile.TemporaryDirectory(dir=scratch) as folder, unseen():
            metrics = by_hookloop(job, setting, folder, {"throughput": options}).metrics
        if "perf/mfu" in metrics:
            return 1e12 * metrics["perf/tflops_per_sec"] / metrics["perf/mfu"], source
    raise RuntimeError(f"{setting.device} has no memory in which to measure its peak.")


def step_rows(job, setting, peak, rounds, scratch):
    torch.compiler.reset()
    contenders = {
        HAND: functools.partial(time_by_hand, job, setting),
        OURS: functools.partial(time_by_hookloop, job, setting, scratch),
    }
    watches = take_turns(contenders, rounds)
    times = {name: [watch.step_seconds for watch in each] for name, each in watches.items()}
    for name, each in watches.items():
        seconds, peaks = statistics.median(times[name]), [watch.peak_bytes for watch in each]
        yield (
            f"{setting}: {name}",
            f"{1000 * seconds:.1f}",
            f"{job.batch_size * job.data.inputs.shape[1] / seconds:,.0f}",
            f"{job.flops / seconds / peak:.1%}",
            "" if None in peaks else f"{max(peaks) / 2**30:.2f}",
            ratio(times[name], times[HAND]) if name == OURS else 1,
        )


def print_steps(job, eager, peak_and_source, rounds, scratch):
    peak, source = peak_and_source
    size = sum(parameter.numel() for parameter in job.model().parameters())
    print(f"{size:,} parameters, and {job.batch_size} x {job.data.inputs.shape[1]} tokens a step.")
    print(f"MFU is of a {source} peak of {peak / 1e12:.4g} TFLOP/s. The aim is a ratio of {AIM}.\n")
    settings = eager, attrs.evolve(eager, compiled=True)
    rows = [row for setting in settings for row in step_rows(job, setting, peak, rounds, scratch)]
    print_table(("A step", "ms", "Tokens a second", "MFU", "Peak memory, GiB", "Ratio"), rows)


class Stall:
    """A plugin that asks for a save after the warm-up, and times the gap to the next step."""

    observer = True

    def __init__(self, job, setting):
        self.job, self.setting = job, setting
        self.asked = self.seconds = None

    @hookimpl
    def on_step_end(self, run):
        if run.step == self.job.warm_up:
            run.request_checkpoint()
            self.asked = self.setting.now()

    @hookimpl
    def on_step_start(self, run):
        if run.step == self.job.warm_up:
            self.seconds = self.setting.now() - self.asked


def print_stalls(job, setting, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder, unseen():
        by_hookloop(job, setting, f"{folder}/run", SIX, stall := Stall(job, setting))
        model, optimizer = by_hand(job, setting)
        started = setting.now()
        save_by_hand(model, optimizer, f"{folder}/by-hand.pt")
        stalls = {"torch.save and fsync": setting.now() - started, OURS: stall.seconds}
    rows = [(name, f"{1000 * seconds:,.0f}") for name, seconds in stalls.items()]
    print_table(("A save", "Stall, ms"), rows)


def precisions_of(device):
    """The one to time comes first. A GPU that only emulates bf16 cannot compile it."""
    if device.type == "cpu":
        return ["fp32", "bf16", "fp16"]
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=8, help="sequences in a timed step")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contender")
    parser.add_argument("--dir", help="a folder on the disk to save to; default: the temporary one")
    args = parser.parse_args(arguments)
    device = torch.device(args.device)
    name = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        name = torch.cuda.get_device_name(device)
    print(f"{name}, torch {torch.__version__}\n", flush=True)

    short = gpt_job(**SMALL, batch_size=4, warm_up=0, timed_steps=7)
    passed = check_all(short, device, precisions := precisions_of(device), args.dir)

    shape, warm_up, steps = (SMALL, 2, 5) if device.type == "cpu" else (GPT_124M, 10, LOG_EVERY)
    job = gpt_job(**shape, batch_size=args.batch_size, warm_up=warm_up, timed_steps=steps)
    eager = Setting(device, precisions[0], compiled=False)
    print_steps(job, eager, peak_flops(short, eager, args.dir), args.rounds, args.dir)
    print_stalls(attrs.evolve(job, timed_steps=0), eager, args.dir)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
