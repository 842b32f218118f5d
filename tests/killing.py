"""Compares a run that is killed and launched again with one that is left alone."""

import os
import signal

import torch

from processes import in_a_process
from support import plugin, rows, weights


def assert_resumes_after_a_kill(launch, *, step):
    """`launch(folder, *plugins)` trains. It is killed before the first update after `step`."""

    def kill(run):
        if run.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_process(lambda: launch("run", plugin(on_gradients=kill))).code == -signal.SIGKILL
    resumed, whole = launch("run"), launch("whole")
    assert torch.equal(weights(resumed), weights(whole))
    assert rows(resumed) == rows(whole)
