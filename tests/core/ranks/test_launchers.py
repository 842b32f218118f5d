"""Ranks under launchers other than torchrun. The variables are those of a real Slurm 22.05."""

import logging
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hookloop
from hookloop._distributed import siblings
from hookloop._distributed.launchers import find_sibling, meeting_point, own_gpu
from hookloop._distributed.network import interfaces_meant
from hookloop._distributed.rendezvous import _require_own_gpus
from hookloop.kit import lock_run_folder
from processes import free_port, in_environments, on_ranks, outcomes_on_ranks, values_of
from support import plugin, train, weights


def srun(count):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    step |= {"SLURM_NTASKS": str(count), "SLURM_STEP_NUM_TASKS": str(count)}
    step["MASTER_PORT"] = str(free_port())
    return [step | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n % 2)} for n in range(count)]


def mpirun(count):
    """Inside a Slurm job, whose srun has started one daemon on each of two nodes."""
    job = srun(2)[1] | {"MASTER_ADDR": "127.0.0.1", "OMPI_COMM_WORLD_SIZE": str(count)}
    names = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
    return [job | dict.fromkeys(names, str(rank)) for rank in range(count)]


def train_in(folder, *plugins):
    run = train(None, *plugins, steps=3, sections={"run": {"dir": folder}})
    return run.rank, run.world_size, weights(run)


def set_variables(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)


@pytest.mark.parametrize("launcher", [srun, mpirun])
def test_processes_with_one_folder_train_as_one_job(launcher):
    def job():
        train_in("first")
        return train_in("second")

    found, expected = values_of(in_environments(launcher(3), job)), train_in("alone")[2]
    assert [each[:2] for each in found] == [(0, 3), (1, 3), (2, 3)]
    for each in found:
        torch.testing.assert_close(each[2], expected)


def test_a_plugin_can_start_the_group_under_srun():
    def init_distributed():
        dist.init_process_group("gloo")
        return True

    def job():
        return train_in("run", plugin(init_distributed=init_distributed))[:2]

    assert values_of(in_environments(srun(2), job)) == [(0, 2), (1, 2)]


def test_processes_with_a_folder_each_train_apart_and_need_not_meet_again(caplog):
    def job():
        task = int(os.environ["SLURM_PROCID"])
        places = [train_in(f"{task}-{trial}")[:2] for trial in range(task + 1)]
        return places, [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]

    assert values_of(in_environments(srun(2), job)) == [([(0, 1)], []), ([(0, 1)] * 2, [])]


def test_a_folder_that_only_some_processes_share_is_refused_by_all():
    outcomes = in_environments(srun(3), lambda: train_in(f"run-{os.environ['SLURM_LOCALID']}"))
    for outcome in outcomes:
        assert isinstance(outcome.error, hookloop.ConfigError), outcome.trace
        assert "run-1 in process 1" in str(outcome.error)


def test_a_process_whose_sibling_has_taken_the_folder_is_told_how_to_join_it(monkeypatch):
    set_variables(monkeypatch, srun(2)[1] | {"RANK": "0", "WORLD_SIZE": "1"})  # as by --nproc
    Path("run").mkdir()
    with lock_run_folder("run"), pytest.raises(hookloop.ConfigError, match="leave out --nproc"):
        train_in("run")


def test_a_job_with_a_process_missing_is_refused():
    verdict = siblings._verdict({0: "run", 2: "run"}, SimpleNamespace(launcher="srun", size=3))
    assert "process 1 of srun's 3 has not joined" in verdict


@pytest.mark.parametrize(("task", "reason"), [(0, "not all have come"), (1, "cannot reach rank 0")])
def test_a_process_that_meets_no_other_says_so_and_trains_alone(task, reason, monkeypatch, caplog):
    monkeypatch.setattr(siblings, "_PATIENCE", 0.5)
    with socket.socket() as silent:  # It keeps any other test from listening on the port.
        silent.bind(("127.0.0.1", 0))
        port = {"MASTER_PORT": str(silent.getsockname()[1])} if task else {}
        [(size, said)] = values_of(
            in_environments([srun(2)[task] | port], lambda: (train_in("run")[1], caplog.text))
        )
    assert size == 1
    assert reason in said or "cannot open port" in said  # A slow machine may not start it in time.
    assert "WORLD_SIZE=1" in said


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, id="sbatch"),
        pytest.param(srun(2)[0] | {"SLURM_PTY_PORT": "1"}, id="srun --pty"),
        pytest.param(srun(2)[1] | {"WORLD_SIZE": "1"}, id="opted out"),
        pytest.param(srun(2)[1] | {"WORLD_SIZE": "1", "RANK": "0"}, id="srun torchrun"),
    ],
)
def test_a_lone_process_in_a_slurm_job_waits_for_nobody(variables, monkeypatch):
    set_variables(monkeypatch, variables)
    monkeypatch.setattr(dist, "TCPStore", None)
    assert train_in("run")[:2] == (0, 1)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("big", "big"),
        ("big,gpu[1-2]", "big"),
        ("gpu[07-09,12],big", "gpu07"),
        ("gpu[3,5]", "gpu3"),
        ("rack[1-2]-node[08-11]", "rack1-node08"),
    ],
)
def test_under_srun_they_meet_on_the_first_node_at_a_port_of_the_step(nodes, first, monkeypatch):
    points = set()
    for job, step in [(7, 0), (8, 0), (7, 1), (4_000_000, 0)]:
        ids = {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step), "MASTER_PORT": ""}
        set_variables(monkeypatch, srun(2)[1] | ids | {"SLURM_STEP_NODELIST": nodes})
        points.add(meeting_point(find_sibling()))
    assert len(points) == 4
    assert all(host == first and 1024 <= port < 32768 for host, port in points)


@pytest.mark.parametrize(
    ("variables", "visible", "chosen", "expected"),
    [
        ({"LOCAL_RANK": "3"}, 4, None, 3),
        ({"LOCAL_RANK": "3"}, 1, None, 0),
        ({}, 1, None, 0),
        ({}, 4, None, 2),
        ({}, 4, 1, 1),
        (srun(8)[6], 4, None, 0),
        (srun(2)[0], 4, None, 2),  # The task has started ranks of its own.
    ],
)
def test_the_gpu_of_rank_six(variables, visible, chosen, expected, monkeypatch):
    set_variables(monkeypatch, {"RANK": "6", "WORLD_SIZE": "8"} | variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: chosen is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    assert own_gpu() == expected


def test_ranks_on_one_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu))

    def job():
        dist.init_process_group("gloo")
        _require_own_gpus("abc"[dist.get_rank()])
        with pytest.raises(hookloop.ConfigError, match="ranks 0 and 2 both have the GPU a on"):
            _require_own_gpus("aba"[dist.get_rank()])

    on_ranks(3, job)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"RANK": "1"}, "Also set MASTER_ADDR"), ({"RANK": "2"}, "runs from 0 to 1")],
)
def test_variables_that_make_no_job_are_explained(variables, message, monkeypatch):
    set_variables(monkeypatch, variables | {"WORLD_SIZE": "2"})
    with pytest.raises(hookloop.ConfigError, match=message):
        train(steps=1)


def test_a_taken_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"] = str(taken.getsockname()[1])
        [outcome] = in_environments([job], lambda: train(steps=1))
    assert "If it is taken, set MASTER_PORT" in outcome.trace


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("eth", ["eth1", "eth10"]),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^docker,eth", ["ib0", "lo"]),
        ("^=lo,eth1,docker0", ["eth10", "ib0"]),
        ("bond,", []),
    ],
)
def test_nccls_setting_is_read_as_nccl_reads_it(setting, expected):
    assert interfaces_meant(setting, ["lo", "docker0", "eth1", "eth10", "ib0"]) == expected


def test_gloo_follows_nccl_to_an_interface_that_exists(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent,lo")
    found = on_ranks(2, lambda: (train(steps=1).world_size, os.environ["GLOO_SOCKET_IFNAME"][:2]))
    assert found == [(2, "lo")] * 2


def test_gloos_own_setting_stands_and_its_failure_is_explained(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent")
    traces = [outcome.trace for outcome in outcomes_on_ranks(2, lambda: train(steps=1))]
    assert "through the interface absent. On each node, set GLOO_SOCKET_IFNAME" in traces[0]
    assert not Path("runs").exists()


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients_need_no_sparse_collective(optimizer, monkeypatch):
    """SparseAdam moves every row that a gradient names, so a stray row of zeros would show."""
    all_reduce = dist.all_reduce

    def as_nccl_does(tensor, *arguments, **options):
        assert not tensor.is_sparse
        return all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(dist, "all_reduce", as_nccl_does)

    def job():
        task = hookloop.Task(
            model=lambda: nn.Embedding(9, 2, sparse=True),
            train=[0, 3, 3, 5, 7, 5, 8, 8, 1],  # The last step leaves two ranks with nothing.
            loss=lambda model, batch: model(batch).square().mean(),
        )
        build = plugin(build_optimizer=lambda model: optimizer(model.parameters(), lr=0.1))
        with torch.sparse.check_sparse_tensor_invariants():
            return weights(train(task, build, epochs=2, shuffle=False))

    for found in on_ranks(3, job):
        torch.testing.assert_close(found, job())


def test_sparse_gradients_under_fsdp_are_refused_at_the_start():
    def job():
        task = hookloop.Task(
            model=lambda: nn.Sequential(nn.Embedding(9, 2, sparse=True)),
            train=range(5),
            loss=lambda model, batch: model(batch).mean(),
        )
        with pytest.raises(hookloop.ConfigError, match="'0' has sparse gradients"):
            train(task, steps=1, strategy="fsdp")

    on_ranks(2, job)
