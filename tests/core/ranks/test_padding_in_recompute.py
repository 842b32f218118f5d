"""A rank that only keeps in lock step adds nothing to a gradient that is computed again."""

import torch

from processes import on_ranks
from support import plugin, train, whole_weights
from tagging import SGD, Tagging, in_steps, plain_loop


def test_a_padding_batch_has_no_weight_in_a_recomputation():
    def step_on_a_new_gradient(run):
        run.recompute()
        run.optimizers[0].step()

    task, again = (
        Tagging(samples=5, unlabelled=frozenset()),
        plugin(optimizer_step=step_on_a_new_gradient),
    )
    options = {"epochs": 1, "shuffle": False, "strategy": "fsdp", "sections": SGD}
    expected, _ = plain_loop(task, in_steps(task.data("train"), 4))
    for found in on_ranks(2, lambda: whole_weights(train(task, again, **options))):
        torch.testing.assert_close(found, whole_weights(expected))
