"""The command under real launchers. Each test here starts several interpreters."""

import logging
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hookloop
from hookloop._cli.main import main
from hookloop.kit import read_warnings
from processes import finish, free_port, hookloop_command, in_a_process, start, start_python
from support import ROOT, plugin, rows, train

CONFIG = """
task: tagging:Tagging
train: {epochs: 2, batch_size: 8, device: cpu, shard: [Block], log_every: 2}
plugins:
  progress:
  throughput:
  checkpoint: {every: 2}
  mishap: {use: mishap.py:Mishap}
"""
MISHAP = """
import os, signal, time
from pathlib import Path
from hookloop import hookimpl

class Mishap:
    observer = True

    @hookimpl
    def on_batch_start(self, run):
        if run.step == 4 and Path("warned").exists():  # Slurm signals every process of a step.
            os.kill(os.getppid(), signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGUSR1)
        plan = Path("mishap")
        if (run.rank, run.step) == (1, 4) and plan.exists():
            kind = plan.read_text()
            plan.unlink()
            if kind == "raise":
                raise ValueError("planted")
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            os.kill(os.getppid(), signal.SIGTERM)
            while kind == "stick":
                time.sleep(0.5)
                os.kill(os.getppid(), signal.SIGTERM)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


@pytest.fixture
def expected():
    """The same job on one rank."""
    Path("job.yaml").write_text(CONFIG)
    Path("mishap.py").write_text(MISHAP)
    return hookloop.train("job.yaml", overrides=["run.dir=alone"])


def assert_finished_as(expected):
    last = rows("runs/job")[-1]
    assert (last["step"], last["count/samples"]) == (6, 42)
    assert last["val/loss"] == pytest.approx(expected.metrics["val/loss"], abs=1e-5)


def test_nproc_names_a_failure_last_and_the_same_command_carries_on(expected):
    command = "train", "job.yaml", "train.strategy=fsdp", "--nproc", "2"
    Path("mishap").write_text("raise")
    failed = hookloop_command(*command)
    assert failed.returncode == 1
    assert failed.stdout.endswith("rank 1 failed at step 5 (forward): ValueError: planted\n")
    assert failed.stdout.count("Traceback") == 1

    Path("mishap").write_text("kill")
    killed = hookloop_command(*command)
    assert killed.returncode == 1
    assert "rank 1 died at step 5" in killed.stdout.splitlines()[-1]
    assert killed.stdout.endswith("(SIGKILL)\n")
    assert read_warnings("runs/job")[-1]["message"].endswith("(SIGKILL)")

    done = hookloop_command(*command)
    assert (done.returncode, done.stdout.count("resumed at step")) == (0, 1)
    assert_finished_as(expected)
    assert "perf/samples_per_sec_per_device" in rows("runs/job")[-1]

    assert main(["export", "runs/job", "--output", "model.safetensors"]) == 0
    torch.testing.assert_close(
        load_file("model.safetensors"), dict(expected.model.state_dict()), atol=1e-5, rtol=0
    )


@pytest.mark.usefixtures("expected")
def test_a_signal_to_nproc_saves_and_exits_with_its_number():
    Path("mishap").write_text("signal the launcher")
    paused = hookloop_command("train", "job.yaml", "train.epochs=100000", "--nproc", "2")
    assert paused.returncode == 128 + signal.SIGTERM, paused.stdout
    step = int(paused.stdout.split("paused at step ")[1].split()[0])
    assert os.path.isdir(f"runs/job/checkpoints/step-{step:08d}")


@pytest.mark.usefixtures("expected")
def test_a_repeated_signal_to_nproc_ends_a_stuck_job(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    Path("mishap").write_text("stick")
    ended = in_a_process(lambda: main(["train", "job.yaml", "--nproc", "2"]))
    said = capfd.readouterr().err
    assert ended.value == 128 + signal.SIGTERM, said + ended.trace
    assert "SIGTERM was repeated" in said


def test_torchrun_restarts_a_script_and_it_resumes(expected):
    Path("script.py").write_text("import hookloop\nhookloop.train('job.yaml')\n")
    Path("mishap").write_text("kill")
    endpoint = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = finish(
        start_python(*TORCHRUN, *endpoint, "--nproc-per-node=2", "--max-restarts=1", "script.py")
    )
    assert done.returncode == 0, done.stdout
    assert "resumed at step" in done.stdout
    assert_finished_as(expected)


def run_slurm_script(srun, *arguments, **variables):
    stand_ins = {
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; echo 127.0.0.1; else echo "$@"; fi',
        "srun": srun,
        "torchrun": f'exec "{sys.executable}" {" ".join(TORCHRUN)} "$@"',
    }
    for name, script in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    variables |= {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": 2}
    variables["PATH"] = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
    settings = [f"{name}={value}" for name, value in variables.items()]
    script = ROOT / "sample_configs/slurm/train.sbatch"
    return finish(start("env", *settings, "bash", script, *arguments))


def test_the_slurm_script_saves_on_two_nodes_when_warned_and_requeues(expected):
    Path("warned").touch()
    on_two_nodes = 'shift; "$@" >a 2>&1 & "$@" >b 2>&1; code=$?; wait; cat a b; exit $code'
    done = run_slurm_script(on_two_nodes, "job.yaml", RANKS_PER_NODE=1, RENDEZVOUS_PORT=free_port())
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "requeue 7"), done.stdout
    assert "on cpu, 2 ranks" in done.stdout
    assert os.path.isdir("runs/job/checkpoints/step-00000005")
    Path("warned").unlink()
    hookloop.train("job.yaml")
    assert_finished_as(expected)


@pytest.mark.parametrize(
    ("number", "saves", "code"),
    [(None, True, 0), (None, True, 1), (signal.SIGTERM, True, 1), (signal.SIGUSR1, False, 1)],
)
def test_the_slurm_script_requeues_in_no_other_case(number, saves, code, capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hookloop"), "propagate", False)
    signalling = plugin(on_step_end=lambda: number and os.kill(os.getpid(), number))
    sections = {"plugins": {"checkpoint": {}}} if saves else {}
    in_a_process(lambda: train(None, signalling, steps=2, sections=sections).step)
    Path("said").write_text(said := capfd.readouterr().err)
    assert ("paused at step 1" in said) == (number is not None)
    done = run_slurm_script(
        f'cat said; for last; do :; done; echo "$last"; exit {code}', "a b.yaml"
    )
    assert (done.returncode, done.stdout) == (code, f"{said}a b.yaml\n")
