"""The time of a DDP step in hookloop, against a hand-written DDP loop with fused AdamW."""

import statistics

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import hookloop
import jobs
from by_hand import plain_loop
from by_hookloop import Task, config
from relay import step_times
from turns import print_table, ratio

RANKS, ROUNDS = 2, 7


def by_hand(job, model):
    loader = DataLoader(job.data, job.batch_size // RANKS, sampler=DistributedSampler(job.data))
    plain_loop(job, DistributedDataParallel(model), fused=True, loader=loader)


def by_hand_agreeing(job, model):
    """As a loop must whose ranks can stop, on a signal to one of them, at the same step."""
    sent, received = torch.zeros(2, RANKS)
    model.register_forward_pre_hook(lambda *_: torch.distributed.all_to_all_single(received, sent))
    by_hand(job, model)


def by_hookloop(job, model):
    hookloop.train(config(job, {}, "run"), task=Task(job, model))


def by_hookloop_agreeing(job, model):
    """The checkpoint plugin may ask for a save after any step, so the ranks agree after each."""
    hookloop.train(config(job, {"checkpoint": None}, "run"), task=Task(job, model))


def compare(name, job):
    contenders = (by_hand, by_hand_agreeing, by_hookloop, by_hookloop_agreeing)
    times = step_times(job, {each.__name__: each for each in contenders}, ROUNDS, RANKS)
    hand, with_flag, ours, with_plugin = times.values()
    ratios = ratio(ours, hand), ratio(with_plugin, hand), ratio(with_plugin, with_flag)
    return name, f"{1000 * statistics.median(hand):.1f}", *ratios


if __name__ == "__main__":
    torch.set_num_threads(1)
    tiny = attrs.evolve(jobs.tiny(), timed_steps=1000)
    header = "DDP on two ranks", "By hand, ms", "hookloop against it", "With the checkpoint plugin"
    header += ("That, against by hand with a stop flag",)
    print_table(header, [compare("GPT", jobs.gpt()), compare("Tiny job", tiny)])
