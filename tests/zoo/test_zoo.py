"""The zoo's first cases. `python tests/run_zoo.py` runs thousands."""

import pytest
import torch
from torch.optim import lr_scheduler

from zoo.cases import draw_case
from zoo.checks import check
from zoo.models import BLOCKS
from zoo.optimizers import OPTIMIZERS, SCHEDULERS, SCHEDULERS_IN_CODE

# The first three dozen, and later ones with a kind of job that those lack.
SEEDS = [*range(36), 68, 73, 88, 128, 597, 642, 678]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_case_has_the_plain_loops_maths_and_resumes_exactly(seed):
    case = draw_case(seed)
    print(case)
    check(case)


def test_the_cases_reach_every_block_optimizer_and_scheduler():
    cases = [draw_case(seed) for seed in range(300)]
    assert {block for case in cases for block in case.blocks} == set(BLOCKS)
    assert {case.optimizer for case in cases} == set(OPTIMIZERS) <= set(torch.optim.__all__)
    assert {case.scheduler for case in cases} == {None, *SCHEDULERS, *SCHEDULERS_IN_CODE}
    missing = set(lr_scheduler.__all__) - {*SCHEDULERS, *SCHEDULERS_IN_CODE}
    assert missing == {"LRScheduler", "ReduceLROnPlateau"}
