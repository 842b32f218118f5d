"""Nodes that share no folder still tell each other of a failure, a death and a hang."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest

from hookloop import ConfigError
from processes import on_ranks, outcomes_on_ranks
from support import plugin, train

NODE_OF = ["a", "b", "b"]


def train_on_nodes(*plugins, joins_folders=True, **options):
    storage = plugin(save_checkpoint=lambda: None, load_checkpoint=lambda: None)
    storage.joins_folders = joins_folders
    folder = NODE_OF[int(os.environ["RANK"])]
    return train(None, storage, *plugins, sections={"run": {"dir": folder}}, steps=9, **options)


def on_rank(rank, action):
    return plugin(on_batch_start=lambda run: (run.rank, run.step) == (rank, 2) and action())


def summary_in(node):
    return json.loads(Path(node, "ranks/failure.json").read_text())["summary"]


def test_a_plugin_is_told_which_ranks_share_its_folder():
    def job():
        seen = []
        train_on_nodes(plugin(fetch_run=lambda ranks: seen.append(list(ranks))))
        return seen

    assert on_ranks(3, job) == [[[0]], [[1, 2]], [[1, 2]]]
    assert [Path(node, "metrics.jsonl").exists() for node in "ab"] == [True, False]


def test_other_storage_still_needs_one_folder():
    for outcome in outcomes_on_ranks(2, lambda: train_on_nodes(joins_folders=False)):
        assert isinstance(outcome.error, ConfigError), outcome.trace
        assert "run.dir" in str(outcome.error)


@pytest.mark.parametrize("culprit", [0, 2])
def test_every_node_names_the_rank_that_raised(culprit):
    outcomes = outcomes_on_ranks(3, lambda: train_on_nodes(on_rank(culprit, lambda: 1 / 0)))
    expected = f"rank {culprit} failed at step 3 (forward): ZeroDivisionError: division by zero"
    assert [outcome.trace.endswith(f"{expected}\n") for outcome in outcomes] == [True] * 3
    assert summary_in("a") == summary_in("b") == expected


@pytest.mark.parametrize("victim", [0, 1])
def test_the_other_node_names_a_rank_that_was_killed(victim):
    killer = on_rank(victim, lambda: os.kill(os.getpid(), signal.SIGKILL))
    survivor = outcomes_on_ranks(2, lambda: train_on_nodes(killer))[1 - victim]
    assert f"rank {victim} died at step 3" in str(survivor.error)
    assert summary_in(NODE_OF[1 - victim]) == str(survivor.error)


def test_a_stuck_rank_is_named_and_its_stack_reaches_the_first_node():
    def wait_for_ever():
        threading.Event().wait()

    outcomes = outcomes_on_ranks(2, lambda: train_on_nodes(on_rank(1, wait_for_ever), timeout=4))
    assert [outcome.code for outcome in outcomes] == [1, 1]
    for node in "ab":
        assert "rank 1 is stuck at step 3 (forward)" in summary_in(node)
        assert "wait_for_ever" in Path(node, "ranks/rank-1.stack.txt").read_text()
