"""The storage under several ranks: real gloo processes, which call the plugin's hooks directly."""

import functools
import os
import resource
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hookloop._cli.main import main
from hookloop_checkpoint import Checkpoint, CheckpointError, _writer, load

WHOLE = {
    "uneven": torch.arange(7_000.0).reshape(7, 1000),
    "one row": torch.ones(1, 3, dtype=torch.bfloat16),
    "four": torch.arange(4),
}
BUFFER = torch.arange(5_000.0)


def state_of(run, step):
    mesh = init_device_mesh("cpu", (run.world_size,))
    shards = {name: distribute_tensor(whole, mesh, [Shard(0)]) for name, whole in WHOLE.items()}
    copied = distribute_tensor(BUFFER, mesh, [Replicate()])
    return {
        "step": step,
        "metrics": {},
        "model": shards | {"tied": shards["one row"], "buffer": copied},
        "optimizers": [{"state": {"four": {"step": torch.tensor(3.0), "m": torch.ones(4)}}}],
        "rank": {"mine": torch.tensor([run.rank]), "average": shards["four"] * 2},
    }


def all_gather(value):
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def start_training(run, plugin):
    """From here on the ranks gather nothing but what their models hold, and these are empty."""
    state = plugin.load_checkpoint(run)
    plugin.on_train_start(run)
    run.all_gather = lambda found: [found] if found == set() else pytest.fail("a collective")
    return state


@pytest.fixture
def on_ranks(forked, tmp_path):
    def launch(world_size, work, strategy="ddp", timeout=60, **options):
        def one(rank):
            dist.init_process_group(
                "gloo",
                init_method=f"file://{tmp_path}/store",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=60),
            )
            config = SimpleNamespace(train=SimpleNamespace(strategy=strategy, timeout=timeout))
            run = SimpleNamespace(dir=Path("run"), rank=rank, world_size=world_size, config=config)
            # With a plugin that wraps the hook, a tensor is left unread only for its shards' sake.
            run.plugins = {"wrapper": SimpleNamespace(load_checkpoint=None)}
            run.model, run.optimizers, run.step, run.ending = torch.nn.Module(), (), 0, None
            run.holds_dir, run.all_gather = lambda: True, all_gather
            run.broadcast = lambda value: all_gather(value)[0]
            plugin = Checkpoint(**options)
            plugin.on_run_start()
            work(run, plugin)

        (tmp_path / "store").unlink(missing_ok=True)
        codes = forked(*(functools.partial(one, rank) for rank in range(world_size)))
        assert codes == [0] * world_size

    return launch


def save_two(run, plugin):
    assert start_training(run, plugin) is None
    states = [state_of(run, step) for step in (1, 2)]
    dist.destroy_process_group()  # writing must need no collective
    for state in states:
        path = plugin.save_checkpoint(run, state).result()
        assert load(path)["step"] == state["step"]


@pytest.mark.parametrize("background", [True, False])
def test_each_rank_writes_its_own_rows_and_rank_0_what_all_share(on_ranks, background):
    on_ranks(3, save_two, background=background)
    folder = Path("run/checkpoints/step-00000002")
    files = [load_file(folder / f"rank-0000{rank}.safetensors") for rank in range(3)]
    assert [len(file["model/uneven"]) for file in files] == [3, 3, 1]
    assert [len(file) for file in files] == [5, 4, 2]  # neither empty shards nor tied ones
    assert torch.equal(load_file(folder / "state.safetensors")["model/buffer"], BUFFER)
    assert main(["export", "run"]) == 0
    expected = WHOLE | {"tied": WHOLE["one row"], "buffer": BUFFER}
    torch.testing.assert_close(load_file("run/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("world_size", "strategy"), [(3, "fsdp"), (2, "ddp"), (1, "fsdp")])
def test_it_loads_on_any_number_of_ranks(on_ranks, world_size, strategy):
    def check(run, plugin):
        state = plugin.load_checkpoint(run)
        assert state["rank"]["mine"].tolist() == [run.rank if world_size == 3 else 0]
        assert state["rank"]["average"][:].tolist() == [0, 2, 4, 6]
        for name, whole in WHOLE.items():
            lazy = state["model"][name]
            assert (lazy.shape, lazy.dtype) == (whole.shape, whole.dtype)
            for start in range(9):
                for stop in range(9):
                    assert torch.equal(lazy[start:stop], whole[start:stop])
        moments = state["optimizers"][0]["state"]["four"]
        assert moments["step"] == 3
        for value in (state["model"]["buffer"], moments["m"]):
            assert isinstance(value, torch.Tensor) == (world_size < 3)
        assert torch.equal(state["model"]["buffer"][10:20], BUFFER[10:20])

    on_ranks(3, save_two)
    on_ranks(world_size, check, strategy)


def test_rows_are_read_from_their_own_shards_alone(on_ranks):
    def check(run, plugin):
        lazy = plugin.load_checkpoint(run)["model"]["uneven"]
        Path("run/checkpoints/step-00000002/rank-00000.safetensors").unlink()
        assert torch.equal(lazy[4:], WHOLE["uneven"][4:])

    on_ranks(2, save_two)
    on_ranks(1, check)


def test_damage_that_one_rank_finds_is_passed_over_by_all(on_ranks, flip):
    def falls_back(run, plugin):
        assert plugin.load_checkpoint(run)["step"] == 1

    def fails(run, plugin):
        with pytest.raises(CheckpointError, match=r"rank-00001.json"):
            start_training(run, plugin)

    on_ranks(2, save_two)
    flip(Path("run/checkpoints/step-00000002/rank-00000.safetensors"))  # in rank 1's share
    on_ranks(2, falls_back)
    assert os.listdir("run/checkpoints/set-aside") == ["step-00000002-damaged-1"]
    flip(Path("run/checkpoints/step-00000001/rank-00001.json"))
    on_ranks(2, fails)


@pytest.mark.parametrize("unlucky", [0, 2])
def test_one_ranks_full_disk_fails_the_save_on_all_and_the_next_works(on_ranks, unlucky):
    def work(run, plugin):
        start_training(run, plugin)
        first, second = state_of(run, 1), state_of(run, 2)
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        if run.rank == unlucky:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        error = plugin.save_checkpoint(run, first).exception()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert ("too large" if run.rank == unlucky else f"rank {unlucky} could not") in str(error)
        plugin.save_checkpoint(run, second).result()

    on_ranks(3, work)
    assert [path.name for path in Path("run/checkpoints").glob("s*")] == ["step-00000002"]


@pytest.mark.parametrize(("absent", "failing"), [(0, False), (1, False), (1, True)])
def test_nothing_is_published_without_every_rank_even_beside_a_crashs_leftovers(
    on_ranks, monkeypatch, absent, failing
):
    def crash_before_publishing(run, plugin):
        start_training(run, plugin)
        state = state_of(run, 1)
        dist.barrier()
        monkeypatch.setattr(_writer.CheckpointWriter, "_publish", lambda *_: os._exit(0))
        monkeypatch.setattr(_writer.FileBarrier, "wait", lambda *_: None)
        plugin.save_checkpoint(run, state).result()

    def one_never_saves(run, plugin):
        assert start_training(run, plugin) is None
        state = state_of(run, 1)
        if run.rank != absent:
            future = plugin.save_checkpoint(run, state)
            if failing:
                plugin.on_error()
            with pytest.raises(TimeoutError, match=f"rank {absent} did not finish"):
                future.result()
        dist.barrier()

    on_ranks(2, crash_before_publishing)
    assert list(Path("run/checkpoints").glob(".scratch-*/rank-00001.sha256"))
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # so the leftovers stay
    monkeypatch.setattr(_writer, "_GRACE_SECONDS", 0)
    on_ranks(2, one_never_saves, timeout=10**6 if failing else 0.1)
    assert not list(Path("run/checkpoints").glob("step-*"))


def test_another_kind_of_sharding_is_refused(on_ranks):
    def work(run, plugin):
        start_training(run, plugin)
        state = state_of(run, 1)
        mesh = state["model"]["four"].device_mesh
        state["model"]["columns"] = distribute_tensor(torch.ones(2, 2), mesh, [Shard(1)])
        with pytest.raises(TypeError, match=r"model/columns .* along dimension 0"):
            plugin.save_checkpoint(run, state)
        dist.barrier()

    on_ranks(2, work)
