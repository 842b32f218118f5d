"""What the ranks' agreement costs, and that each way of reaching it acts at the same step."""

import itertools
import signal

import torch.distributed as dist
from torch.utils.data import DataLoader

import hookloop
from hookloop._distributed import maximum
from hookloop._distributed.topology import Topology
from processes import on_ranks
from support import Regression, plugin, rows, train


def test_with_no_plugin_after_the_gradient_a_step_is_one_collective():
    def job():
        counts = []
        watcher = plugin(on_step_start=lambda: counts.append(Topology().collectives_entered()))
        train(Regression(samples=40), watcher, steps=6, micro_batch_size=1)
        return {later - earlier for earlier, later in itertools.pairwise(counts[1:])}

    one_each = 2  # gloo serves two device types, and is counted for each.
    assert on_ranks(2, job) == [{one_each}] * 2


def in_step_three(ask):
    return lambda run: ask(run) if run.step == 2 and run.rank == run.world_size - 1 else None


def from_the_optimizer(run):
    stop = in_step_three(lambda run: run.stop("enough"))
    run.optimizers[0].register_step_post_hook(lambda *_: stop(run))


def test_one_ranks_request_takes_effect_at_the_step_that_it_does_in_one_process():
    def job():
        saved, ends = [], []
        storage = plugin(
            save_checkpoint=lambda run: saved.append(run.step), load_checkpoint=lambda: None
        )
        for number, hooks in enumerate(
            [
                {"on_step_start": in_step_three(lambda run: run.stop("enough"))},
                {"on_batch_start": in_step_three(lambda run: run.pause("enough"))},
                {"on_batch_start": in_step_three(lambda run: run.request_checkpoint())},
                {"on_batch_end": in_step_three(lambda run: run.stop("enough"))},
                {"on_train_start": from_the_optimizer},
                {"on_batch_start": in_step_three(lambda _: signal.raise_signal(signal.SIGUSR1))},
            ]
        ):
            sections = {"run": {"dir": f"{Topology().size}-{number}"}}
            try:
                train(Regression(samples=40), plugin(**hooks), storage, steps=6, sections=sections)
            except SystemExit as exit:
                saved.append(f"exit {exit.code}")
            ends.append(list(saved))
            saved.clear()
        return ends

    (alone,) = on_ranks(1, job)
    assert [steps[0] for steps in alone] == [3] * 6
    assert on_ranks(2, job) == [alone] * 2


def test_an_epoch_ends_when_the_last_rank_runs_out():
    def job():
        data = Regression(samples=2 + 4 * Topology().rank).build_dataset("train")
        regression, ends = Regression(), []
        task = hookloop.Task(
            model=regression.build_model, train=DataLoader(data, 2), loss=regression.compute_loss
        )
        train(task, plugin(on_epoch_end=lambda run: ends.append(run.step)), epochs=2)
        return ends

    assert on_ranks(2, job) == [[3, 6]] * 2


def test_many_ranks_agree_in_rounds_that_double(monkeypatch):
    monkeypatch.setattr(maximum, "FEW_RANKS", 2)

    def job():
        stop = plugin(on_batch_end=in_step_three(lambda run: run.stop("enough")))
        run, topology = train(None, stop, steps=6, batch_size=5), Topology()
        sent, isend = [], dist.isend
        monkeypatch.setattr(dist, "isend", lambda *arguments: sent.append(1) or isend(*arguments))
        own = [rank == topology.rank for rank in range(5)]
        return run.step, topology.maximum([*own, topology.rank, -1 - topology.rank]), len(sent)

    assert on_ranks(5, job) == [(3, [1, 1, 1, 1, 1, 4, -1], 3)] * 5
    assert rows("runs/run")[-1]["count/samples"] == 15
