"""Weights that `on_train_end` changes, as SWA does, are kept beside the trained ones."""

import functools
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import update_bn

import hookloop
import processes
import support
from augmenting import JsonStore
from hookloop import hookimpl
from hookloop._cli.main import main
from hookloop.kit import local_shard
from hookloop.testing import check_plugin
from hookloop_checkpoint import Best, Checkpoint, CheckpointError, load


@attrs.define
class Normed(support.Regression):
    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))


def halve(run):
    local_shard(run.model[0].weight).data.mul_(0.5)


def estimate_statistics(run):
    update_bn([torch.arange(16.0).view(4, 4)], run.model)


def train(*plugins, change=halve, folder="run", steps=4, storage=None, **options):
    plugins = storage or Checkpoint(), support.plugin(on_train_end=change), *plugins
    sections = {"run": {"dir": folder}}
    return support.train(
        Normed(test_samples=9), *plugins, sections=sections, steps=steps, **options
    )


def weights(run):
    state = run.model.state_dict()
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in state.items()}


assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("change", [halve, estimate_statistics])
def test_every_reader_gives_them_and_a_longer_run_resumes_from_the_trained_ones(change, capsys):
    run, started = train(change=change), []
    final = weights(run)
    assert_same(load("run")["model"], final)
    assert main(["export", "run"]) == main(["checkpoints", "run"]) == 0
    assert "ok, final weights, last" in capsys.readouterr().out
    assert_same(load_file("run/model.safetensors"), final)
    scores = hookloop.evaluate("run/config.yaml", load("run"), task=Normed(test_samples=9))
    assert scores["test/loss"] == run.metrics["test/loss"]
    note = support.plugin(on_train_start=lambda run: started.append(weights(run)))
    train(note, folder="tuned", storage=Checkpoint(init_from=Path("run")))
    assert_same(started, [final])

    again = train(change=change)
    assert again.ending == "already_finished"
    assert_same(weights(again), final)
    longer = train(change=change, steps=7)
    assert_same(weights(longer), weights(train(change=change, folder="unbroken", steps=7)))


def test_the_best_checkpoint_has_the_weights_that_were_scored():
    run = train(storage=Checkpoint(best=Best()))
    assert_same(load("run", "best")["model"]["0.weight"] / 2, run.model[0].weight.detach())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks(strategy):
    def launches():
        options = {"strategy": strategy, "batch_size": 8}
        final, again = weights(train(**options)), weights(train(**options))
        stored = load("run")["model"]
        torch.distributed.barrier()
        longer = weights(train(steps=6, **options))
        return final, again, stored, longer, weights(train(folder="unbroken", steps=6, **options))

    final, again, stored, longer, unbroken = processes.on_ranks(2, launches)[0]
    assert_same([again, stored, longer], [final, final, unbroken])


def test_a_change_in_one_ranks_shard_alone_is_saved():
    def launch():
        run = train(change=lambda run: run.rank == 1 and halve(run), strategy="fsdp", batch_size=8)
        return weights(run)["0.weight"]

    final = processes.on_ranks(2, launch)[0]
    assert_same(load("run")["model"]["0.weight"], final)


@pytest.mark.parametrize(("change", "saves"), [(halve, 2), (lambda run: run.model.eval(), 1)])
def test_only_a_change_makes_an_extra_save(change, saves):
    recorder, events = support.event_recorder(["on_checkpoint_saved"])
    train(recorder, change=change)
    assert events == [("on_checkpoint_saved", 4)] * saves
    assert Path("run/checkpoints/step-00000004/final").exists() == (saves == 2)


def pause_in_the_test():
    return support.plugin(on_eval_start=lambda run, split: split == "test" and run.pause("test"))


def test_a_kill_before_each_call_on_the_disk_ends_as_the_unbroken_run(forked):
    def in_place():
        return Checkpoint(background=False)

    unbroken = train(folder="unbroken", steps=2)
    # The launch to be killed has both to discard final weights and to save them again.
    assert not train(pause_in_the_test(), steps=2).finished

    def doomed(nth):
        calls = itertools.count()

        def audit(event, _):
            if event in ("os.mkdir", "os.rename", "os.rmdir") and next(calls) == nth:
                os.kill(os.getpid(), signal.SIGKILL)

        arm = support.plugin(on_train_start=lambda: sys.addaudithook(audit))
        train(arm, folder=f"kill-{nth}", steps=2, storage=in_place())

    for nth in itertools.count():
        folder = shutil.copytree("run", f"kill-{nth}")
        [code] = forked(functools.partial(doomed, nth))
        assert code in (0, -signal.SIGKILL)
        assert_same(weights(train(folder=folder, steps=2)), weights(unbroken))
        assert_same(load(folder)["model"], weights(unbroken))
        assert support.rows(folder) == support.rows(unbroken)
        if code == 0:
            break
    assert nth >= 5


def test_those_of_an_interrupted_launch_go_if_the_next_one_changes_nothing():
    train(pause_in_the_test())
    run = train(change=lambda: None)
    assert_same(load("run")["model"], weights(run))


def test_damage_to_them_is_named_and_stops_no_longer_run(flip, caplog):
    train()
    flip(Path("run/checkpoints/step-00000004/final/state.safetensors"))
    with pytest.raises(CheckpointError, match=r"final/state\.safetensors"):
        load("run")
    assert_same(weights(train(steps=6)), weights(train(folder="unbroken", steps=6)))
    assert "passing over damaged final weights" in caplog.text


def test_another_storage_plugin_keeps_the_trained_weights_and_that_is_said(caplog):
    train(storage=JsonStore())
    assert caplog.text.count("they are not saved") == 1
    longer = train(storage=JsonStore(), steps=6)
    assert_same(weights(longer), weights(train(folder="unbroken", steps=6)))


def test_check_plugin_finds_no_fault_in_such_a_plugin(caplog):
    check_plugin(type(support.plugin(on_train_end=halve)))
    assert "they are not saved" not in caplog.text


def test_a_model_that_is_rebuilt_at_the_end_is_not_saved_and_that_is_said(caplog):
    train(change=lambda run: run.model.pop(1))
    assert "they no longer fit the model" in caplog.text
    assert "1.weight" in load("run")["model"]
    assert json.loads(Path("run/run.json").read_text())["finished_at"] == 4
