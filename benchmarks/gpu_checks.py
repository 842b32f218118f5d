"""The first part of gpu.py: whether a short run, and a resumed one, come out right."""

import itertools
import math
import tempfile

import attrs
import torch
from torch.nn.utils import parameters_to_vector

from by_hookloop import SIX
from gpu_loops import AfterStep, Setting, by_hand, by_hookloop
from turns import print_table, unseen

HAND_LIMIT, RESUME_LIMIT = 0.1, 0.02
"""Shares of the way that training moved the weights. A GPU adds up in no fixed order."""


@attrs.frozen
class Outcome:
    losses: list[float]
    from_hand: float
    from_unbroken: float
    resume_limit: float

    @property
    def passed(self):
        learns = all(map(math.isfinite, self.losses)) and self.losses[-1] < self.losses[0]
        return learns and self.from_hand <= HAND_LIMIT and self.from_unbroken <= self.resume_limit

    def cells(self):
        gaps = f"{self.from_hand:.1e}", f"{self.from_unbroken:.1e}"
        verdict = "passed" if self.passed else "FAILED"
        return f"{self.losses[0]:.2f} to {self.losses[-1]:.2f}", *gaps, verdict


def weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


def check(job, setting, scratch):
    def pause_halfway(run):
        if run.step == job.steps // 2:
            run.pause("halfway")

    losses = []
    torch.compiler.reset()  # torch compiles one function only so many times.
    with tempfile.TemporaryDirectory(dir=scratch) as folder, unseen():
        expected = weights(by_hand(job, setting)[0])
        recorder = AfterStep(lambda run: losses.append(run.loss))
        unbroken = weights(by_hookloop(job, setting, f"{folder}/unbroken", SIX, recorder).model)
        by_hookloop(job, setting, f"{folder}/resumed", SIX, AfterStep(pause_halfway))
        resumed = weights(by_hookloop(job, setting, f"{folder}/resumed", SIX).model)
    way = expected.dist(weights(job.model()))
    gaps = (float(unbroken.dist(other) / way) for other in (expected, resumed))
    return Outcome(losses, *gaps, resume_limit=0 if setting.device.type == "cpu" else RESUME_LIMIT)


def check_all(job, device, precisions, scratch):
    """Prints a row for each precision, eager and compiled. Returns whether all passed."""
    pairs = itertools.product(precisions, (False, True))
    settings = [Setting(device, precision, compiled) for precision, compiled in pairs]
    outcomes = {setting: check(job, setting, scratch) for setting in settings}
    header = (
        f"{job.steps} steps",
        "Loss",
        "Gap to the hand-written loop",
        "Gap after a resume",
        "Check",
    )
    print_table(header, [(setting, *outcome.cells()) for setting, outcome in outcomes.items()])
    return all(outcome.passed for outcome in outcomes.values())
