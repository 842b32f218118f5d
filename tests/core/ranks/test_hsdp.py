"""Groups of ranks that each shard a copy of the model train as one plain loop does."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import hookloop
from augmenting import pause_after
from hookloop import ConfigError
from hookloop._distributed.topology import Topology
from hookloop.kit import is_replica, local_shard
from hookloop_checkpoint import load
from processes import on_ranks, outcomes_on_ranks
from scarcity import Scarcity
from support import plugin, train, whole_weights
from tagging import SGD, Tagging, in_steps, plain_loop

HSDP = {"strategy": "fsdp", "shard_ranks": 2}
PLAIN = {"epochs": 2, "batch_size": 8, "shuffle": False, "shard": ["Block"]}


def test_four_ranks_have_the_plain_loops_weights_and_gradient_norm():
    task = Tagging(samples=17)  # The last step has one sample, so a whole group has none.
    cases = [
        {**HSDP, "micro_batch_size": 1},
        {**HSDP, "meta_init": True, "activation_checkpointing": ["Block"]},
        {**HSDP, "shard_ranks": 1},
        {**HSDP, "shard_ranks": 8},
    ]

    def job(options):
        norms = []
        # A plugin that may change the gradients has their norm measured a second time.
        watcher = plugin(on_gradients=lambda run: norms.append(run.grad_norm))
        run = train(task, watcher, clip_norm=0.3, sections=SGD, **PLAIN, **options)
        head = run.model.head.weight
        place = len(local_shard(head)), is_replica(head)
        return whole_weights(run), run.metrics["val/loss"], norms, place

    model, val_loss = plain_loop(task, in_steps(task.data("train"), 8) * 2, 0.3)
    one_ranks_norms = job(HSDP)[2]
    assert max(one_ranks_norms) > 0.3
    by_case = list(zip(*on_ranks(4, lambda: list(map(job, cases))), strict=True))
    for results in by_case:
        for weights, loss, norms, _ in results:
            assert torch.equal(weights, results[0][0])
            torch.testing.assert_close(weights, whole_weights(model), atol=1e-5, rtol=0)
            assert (loss, *norms) == pytest.approx((val_loss, *one_ranks_norms), abs=1e-5)
    assert [[place for *_, place in results] for results in by_case[1:]] == [
        [(2, False), (1, False), (2, True), (1, True)],
        [(3, False), (3, True), (3, True), (3, True)],
        [(1, False), (1, False), (1, False), (0, False)],
    ]


def test_the_groups_meet_once_an_update_unless_a_plugin_looks_sooner(monkeypatch):
    sums, all_reduce = [], dist.all_reduce

    def counting(tensor, *arguments, group=None, **options):
        sums.append(group is not None and group.size() == 2 and tensor.numel() > 1)
        return all_reduce(tensor, *arguments, group=group, **options)

    monkeypatch.setattr(dist, "all_reduce", counting)

    def loss(model, batch):
        """The update's last batches call the second part, and the others the first."""
        return model[int(batch.sum()) % 3 // 2](batch).square().mean()

    def fit(*plugins):
        task = hookloop.Task(
            model=lambda: nn.ModuleList([nn.Linear(1, 3), nn.Linear(1, 3)]),
            train=torch.arange(24.0)[:, None],
            loss=loss,
        )
        sums.clear()
        options = {"batch_size": 12, "micro_batch_size": 1, "shuffle": False, "clip_norm": 1}
        return whole_weights(train(task, *plugins, steps=2, sections=SGD, **options, **HSDP))

    def job():
        looks = plugin(on_batch_end=lambda: None)
        return [(fit(*plugins), sum(sums)) for plugins in ([], [looks])]

    for (late, few), (early, many) in on_ranks(4, job):
        torch.testing.assert_close([late, early], [fit()] * 2, atol=1e-5, rtol=0)
        assert (few, many) == (4, 6)


def test_one_rank_runs_out_of_memory_in_groups_of_any_size():
    task = Tagging(samples=17)

    def job():
        def fit(size):
            scarcity = Scarcity(1, "backward", lambda run: (run.rank, run.step) == (1, 1))
            options = PLAIN | HSDP | {"shard_ranks": size, "epochs": 1, "timeout": 60}
            run = train(task, scarcity, micro_batch_size="auto", sections=SGD, **options)
            return whole_weights(run), scarcity.retries

        return fit(1), fit(2)

    model, _ = plain_loop(task, in_steps(task.data("train"), 8))
    for weights, retries in itertools.chain(*on_ranks(4, job)):
        torch.testing.assert_close(weights, whole_weights(model), atol=1e-5, rtol=0)
        assert retries == [(1, "train", 1)]


def tied_task():
    def model():
        layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 1))
        layers[3].bias = layers[2].bias  # It has one row, so most ranks hold none of it.
        return layers

    data = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
    return hookloop.Task(
        model=model, train=data, val=data, loss=lambda model, batch: model(batch).square().mean()
    )


def test_a_checkpoint_moves_between_hsdp_fsdp_ddp_and_one_rank():
    def launch(folder, until=None, **options):
        sections = {
            "run": {"dir": folder},
            "optimizer": {"use": "adamw", "lr": 0.01},
            "plugins": {"checkpoint": {"keep": "all"}, "ema": {"decay": 0.9}},
        }
        pauses = [pause_after(until)] if until else []
        train(tied_task(), *pauses, sections=sections, steps=8, batch_size=6, **options)

    def on_a_rank():
        launch("straight", **HSDP)
        launch("resumed", 3, **HSDP)
        launch("resumed", **HSDP)
        for until, options in enumerate([HSDP, {"strategy": "fsdp"}, HSDP, {}, HSDP], start=2):
            launch("mixed", until, **options)

    def ending(folder):
        state = load(folder)
        assert state["step"] == 8
        average = state["rank"]["plugins"]["ema"]["weights"]
        return state["model"], state["optimizers"][0]["state"], average

    launch("alone")
    launch("mixed", 1)
    on_ranks(4, on_a_rank)
    launch("mixed")
    torch.testing.assert_close(ending("resumed"), ending("straight"), atol=0, rtol=0)
    for folder in ("straight", "mixed"):
        torch.testing.assert_close(ending(folder), ending("alone"), atol=1e-5, rtol=0)

    saved = Path("straight/checkpoints/step-00000008")
    files = [load_file(saved / f"rank-0000{rank}.safetensors") for rank in range(4)]
    assert [len(file.get("model/0.weight", ())) for file in files] == [4, 3, 0, 0]
    assert files[2:] == [{}, {}]
    weights = json.loads((saved / "state.json").read_text())["model"]
    assert weights["0.weight"]["$tensor"]["shards"] == 2


def test_muon_steps_as_on_one_rank():
    def job():
        task = hookloop.Task(
            model=lambda: nn.Sequential(nn.Linear(4, 5, bias=False), nn.Linear(5, 1, bias=False)),
            train=torch.eye(4),
            loss=lambda model, batch: model(batch).square().mean(),
        )
        sections = {"optimizer": {"use": "muon", "lr": 0.02}}
        return whole_weights(train(task, steps=3, sections=sections, **HSDP))

    for found in on_ranks(4, job):
        torch.testing.assert_close(found, job(), atol=1e-5, rtol=0)


def test_the_groups_wait_as_long_as_the_job_does():
    def job():
        mesh = next(train(steps=1, timeout=5000, **HSDP).model.parameters()).device_mesh
        groups = dist.group.WORLD, *mesh.get_all_groups()
        return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}

    for (timeout,) in on_ranks(4, job):
        assert timeout.total_seconds() > 5000


def test_a_groups_collectives_count_when_the_watchdog_looks_for_the_rank_that_is_behind():
    def job():
        dist.init_process_group("gloo")
        topology = Topology()
        shards = topology.mesh(torch.device("cpu"), 2).get_group("shard")
        before = topology.collectives_entered()
        if topology.rank < 2:
            dist.all_reduce(torch.ones(1), group=shards)
        entered = topology.collectives_entered() > before
        topology.barrier()
        return entered

    assert on_ranks(4, job) == [True, True, False, False]


def test_groups_that_do_not_come_out_even_are_refused():
    for outcome in outcomes_on_ranks(3, lambda: train(steps=1, **HSDP)):
        assert isinstance(outcome.error, ConfigError)
        assert "3 ranks cannot form groups of 2. Choose from: 1, 3." in str(outcome.error)
