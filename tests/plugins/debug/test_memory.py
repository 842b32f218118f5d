import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import hookloop
from hookloop_debug import Debug, replay
from scarcity import Scarcity
from support import plugin, train
from tagging import Tagging


def too_much():
    return torch.empty(2**55)


def test_running_out_on_the_cpu_is_reported_and_the_job_still_fails(config, report, caplog):
    with pytest.raises(RuntimeError, match="allocate"):
        hookloop.train(config, overrides=["task.fault=memory"])
    (found,) = report("out-of-memory-rank-0")
    assert [found[key] for key in ("phase", "epoch", "step", "rank")] == ["forward", 0, 3, 0]
    assert found["fields"]["x"] == {"dtype": "float32", "shape": [8, 4]}
    assert found["longest"] == {"x_len": [123, 122, 121, 120, 119]}
    assert found["try"] == {"train.micro_batch_size": 4}
    assert 2**20 < found["bytes"]["allocated"] <= found["bytes"]["reserved"]
    assert found["bytes"]["peak"] > 2**20
    assert "out of memory on rank 0, in epoch 0 at step 3 (forward)" in caplog.text
    assert "Try train.micro_batch_size=4." in caplog.text
    assert [finding.module for finding in replay("runs/run")] == ["fault"]


@pytest.mark.parametrize(
    ("hook", "phase", "step", "advice"),
    [
        ("build_optimizer", "setup", 0, {}),
        ("backward", "backward", 1, {"train.micro_batch_size": 2}),
        ("optimizer_step", "optimizer", 1, {}),
        ("on_eval_batch_start", "evaluation", 2, {"eval.batch_size": 2}),
    ],
)
def test_the_advice_fits_the_phase(report, hook, phase, step, advice):
    with pytest.raises(RuntimeError, match="allocate"):
        train(None, Debug(), plugin(**{hook: too_much}), steps=2)
    (found,) = report("out-of-memory-rank-0")
    assert (found["phase"], found["step"], found["try"]) == (phase, step, advice)


def test_pythons_own_memory_error_counts_and_one_sample_cannot_be_halved(report):
    with pytest.raises(MemoryError):
        train(None, Debug(), plugin(backward=lambda: bytearray(2**58)), steps=1, micro_batch_size=1)
    assert report("out-of-memory-rank-0")[0]["advice"].startswith("One sample is too much.")


def test_another_error_is_not_taken_for_it():
    with pytest.raises(RuntimeError, match="size"):
        train(None, Debug(), plugin(backward=lambda: torch.ones(2) + torch.ones(3)), steps=1)
    assert not list(Path("runs/run/debug").glob("out-of-memory*"))


@pytest.mark.cuda
def test_cuda_adds_a_snapshot(report):
    greedy = plugin(backward=lambda run: torch.empty(2**40, device=run.device))
    with pytest.raises(torch.OutOfMemoryError):
        train(None, Debug(), greedy, steps=1, device="cuda")
    assert report("out-of-memory-rank-0")[0]["bytes"]["allocated"] > 0
    assert json.loads(Path("runs/run/debug/cuda-snapshot-rank-0-step-1.json").read_text())[
        "segments"
    ]


def test_a_batch_that_is_tried_again_is_described_once(report):
    train(Tagging(), Debug(batches=2), Scarcity(2), steps=1, micro_batch_size="auto")
    assert [line["size"] for line in report("data")] == [2, 2]


def test_an_incident_has_only_the_batches_of_the_last_attempt():
    def compute_loss(run):
        if 5 in (run.batch_indices or ()):
            raise MemoryError
        return (yield)

    hungry = plugin(compute_loss=compute_loss)
    options = {"steps": 1, "batch_size": 8, "shuffle": False, "micro_batch_size": "auto"}
    with pytest.raises(MemoryError, match="not even one sample fits"):
        train(Tagging(), Debug(), hungry, **options)
    [folder] = Path("runs/run/debug/incidents").iterdir()
    with safe_open(folder / "rank-0.safetensors", "pt") as stored:
        assert len(stored.keys()) == 2 * 6  # the tokens and the labels of samples 0 to 5
