"""The time of a step in hookloop, in a hand-written loop and in other trainers."""

import functools
import statistics

import attrs
import torch

import jobs
from by_hand import plain_loop
from by_hookloop import SIX, hookloop_loop
from by_peers import ignite_loop, lightning_loop, lightning_task_loop, trainer_loop
from relay import step_times
from turns import print_table, ratio, take_turns, unseen

PLAIN, FUSED, ALL_ON = "plain loop", "plain loop, fused AdamW", "hookloop, six plugins"
AS_A_TASK = "the same LightningModule in hookloop, six plugins"
OURS = {
    PLAIN: functools.partial(plain_loop, fused=False),
    FUSED: functools.partial(plain_loop, fused=True),
    "hookloop, no plugin": functools.partial(hookloop_loop, plugins={}),
    ALL_ON: functools.partial(hookloop_loop, plugins=SIX),
    "the same, given a DataLoader": functools.partial(hookloop_loop, plugins=SIX, own_loader=True),
}
PEERS = {
    "Ignite, default AdamW": functools.partial(ignite_loop, fused=False),
    "Ignite": functools.partial(ignite_loop, fused=True),
    "Hugging Face Trainer": trainer_loop,
    "Lightning, barebones": functools.partial(lightning_loop, barebones=True),
    "Lightning": functools.partial(lightning_loop, barebones=False),
    AS_A_TASK: lightning_task_loop,
}


def require_same_maths(job, contenders):
    """Each shuffles in its own way, so only a job that does not can show this."""
    job = attrs.evolve(job, shuffle=False, warm_up=0, timed_steps=9)
    weights = {}
    for name, contender in contenders.items():
        with unseen():
            contender(job, model := job.model())
        weights[name] = torch.nn.utils.parameters_to_vector(model.parameters())
        torch.testing.assert_close(weights[name], weights[PLAIN], rtol=0, atol=1e-5, msg=name)


def compare(title, job, contenders, rounds):
    require_same_maths(job, contenders)
    times = step_times(job, contenders, rounds)
    rows = [
        (name, f"{1e6 * statistics.median(t):,.0f}", ratio(t, times[PLAIN]), ratio(t, times[FUSED]))
        for name, t in times.items()
    ]
    print_table((title, "µs a step", "Against plain", "Against fused"), rows)
    if AS_A_TASK in times:
        print(f"{AS_A_TASK}, against Lightning: {ratio(times[AS_A_TASK], times['Lightning'])}\n")


def print_mfu(job, rounds):
    def measure():
        plugins = SIX | {"throughput": {"peak_flops": "measure"}}
        return hookloop_loop(job, job.model(), plugins=plugins).metrics

    job = attrs.evolve(job, warm_up=0, timed_steps=2 * jobs.LOG_EVERY - 1)  # two whole rows
    runs = take_turns({ALL_ON: measure}, rounds)[ALL_ON]
    mfu, rate = (
        statistics.median(run[f"perf/{x}"] for run in runs) for x in ("mfu", "tflops_per_sec")
    )
    print(f"GPT, six plugins: {1000 * rate:.0f} GFLOP/s, MFU {mfu:.0%} of the measured peak\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare("Tiny job", jobs.tiny(), OURS | PEERS, rounds=9)
    compare("GPT", jobs.gpt(), {name: OURS[name] for name in (PLAIN, FUSED, ALL_ON)}, rounds=7)
    print_mfu(jobs.gpt(), rounds=5)
