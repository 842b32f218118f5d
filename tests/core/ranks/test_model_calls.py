"""A plugin's own call to a model whose forward pass is a collective works, or fails at once."""

import copy
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hookloop
from processes import on_ranks, outcomes_on_ranks
from support import ROOT, Regression, plugin, train

INPUTS = torch.ones(1, 4)
FSDP = {"strategy": "fsdp", "shard": ["Linear"], "steps": 2}


def call(run):
    with torch.no_grad():
        return run.model(INPUTS).item()


def call_on_rank_zero(run):
    if run.rank == 0:
        call(run)


def assert_refused(outcomes, *words):
    assert [outcome.code for outcome in outcomes] == [1] * len(outcomes)
    for outcome in outcomes:
        assert all(each in outcome.trace for each in words), outcome.trace


@pytest.mark.parametrize("hook", ["on_step_end", "on_eval_end"])
def test_a_call_on_one_rank_is_refused(hook):
    outcomes = outcomes_on_ranks(
        2, lambda: train(None, plugin(**{hook: call_on_rank_zero}), **FSDP)
    )
    assert_refused(outcomes, f"Rank 0 has called it in {hook}, but rank 1", "on every rank")


@pytest.mark.parametrize("hook", ["on_batch_start", "on_eval_batch_end"])
def test_a_call_for_each_of_unequal_numbers_of_batches_is_refused(hook):
    caller, sections = plugin(**{hook: call}), {"eval": {"batch_size": 1}}
    size = 3 if hook == "on_batch_start" else 4
    outcomes = outcomes_on_ranks(
        2,
        lambda: train(None, caller, batch_size=size, micro_batch_size=1, sections=sections, **FSDP),
    )
    assert_refused(outcomes, f"has called it in {hook}", "Call the model in compute_loss")


def test_calls_in_step_work_however_late_a_rank_comes_and_leave_nothing_behind():
    def job(strategy):
        results = []

        def on_step_end(run):
            if run.step == 1:  # gloo counts these with its collectives, so rank 0 seems ahead.
                for peer in (1, 2) if run.rank == 0 else (0,):
                    (dist.send if run.rank == 0 else dist.recv)(torch.ones(1), peer)
                time.sleep(1 if run.rank == 0 and strategy == "fsdp" else 0)
            results.append(call(run))

        caller, sections = plugin(on_step_end=on_step_end), {"run": {"dir": strategy}}
        run = train(None, caller, sections=sections, **FSDP | {"strategy": strategy})
        hooks = [*run.model._forward_pre_hooks.values(), *run.model._forward_hooks.values()]
        assert not any("hookloop" in type(hook).__module__ for hook in hooks)
        assert not any("hookloop" in thread.name for thread in threading.enumerate())
        return results

    for sharded, whole in on_ranks(3, lambda: (job("fsdp"), job("ddp"))):
        assert sharded == pytest.approx(whole, abs=1e-6)


def test_with_a_plugins_own_sharding_only_the_ranks_that_share_the_shards_must_call():
    def job(shape, folder):
        def parallelize(model):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
            return fully_shard(model, mesh=mesh, reshard_after_forward=True)

        own = plugin(parallelize=parallelize, on_step_end=call_on_rank_zero)
        return train(None, own, steps=2, sections={"run": {"dir": folder}}).step

    assert on_ranks(2, lambda: job((2, 1), "replicated")) == [2, 2]
    assert_refused(outcomes_on_ranks(2, lambda: job((1, 2), "sharded")), "the model is sharded")


class SyncedOnCpu(nn.SyncBatchNorm):
    """torch's own does not run on the CPU."""

    def forward(self, inputs):
        if self.training:
            dist.all_reduce(torch.ones(1))
        return inputs * self.weight + self.bias


def test_a_sync_batch_norm_needs_all_ranks_in_training_mode_only():
    def build_model():
        return nn.Sequential((yield), SyncedOnCpu(1))

    def on_step_end(run):
        if run.rank == 0:
            copy.deepcopy(run.model).eval()(INPUTS)

    def job(folder, **hooks):
        own = plugin(build_model=build_model, parallelize=lambda model: model, **hooks)
        return train(None, own, steps=2, sections={"run": {"dir": folder}}).step

    assert on_ranks(2, lambda: job("a", on_eval_end=call_on_rank_zero, on_step_end=on_step_end))
    outcomes = outcomes_on_ranks(2, lambda: job("b", on_step_end=call_on_rank_zero))
    assert_refused(outcomes, "the model has a SyncBatchNorm")


def test_the_median_of_the_docs_is_right_under_fsdp():
    page, scope = (ROOT / "docs/your-model.md").read_text(), {"hookloop": hookloop}
    exec(re.search(r"^class Median:.*?\n\n\n", page, re.M | re.S)[0], scope)
    inputs, targets = Regression().build_dataset("val").tensors  # seven, on two ranks

    def job():
        run = train(None, scope["Median"](), sections={"eval": {"batch_size": 1}}, **FSDP)
        return run.metrics["val/median_error"], (run.model(inputs) - targets).abs().median().item()

    for reported, expected in on_ranks(2, job):
        assert reported == pytest.approx(expected, abs=1e-6)
