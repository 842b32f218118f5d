"""Each faulty plugin has one mistake, of a kind that authors make, and the check must name it."""

import io
import random
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import attrs
import pytest
import torch

from hookloop import Mean, hookimpl
from hookloop.testing import TinyTask, _leftovers, check_plugin
from support import plugin


def faulty(observer=False, **hooks):
    return type("Faulty", (type(plugin(**hooks)),), {"observer": observer})


@attrs.define
class Sound:
    """Halves the rate every few steps."""

    every: int = attrs.field(default=5, validator=attrs.validators.ge(1))
    _waited: int = attrs.field(init=False, default=0)

    @hookimpl
    def on_step_end(self, run):
        self._waited = (self._waited + 1) % self.every
        if not self._waited:
            run.lr_scale /= 2

    def state_dict(self):
        return {"waited": self._waited}

    def load_state_dict(self, state):
        self._waited = state["waited"]


class Stateless:
    every, _waited, on_step_end = 5, 0, Sound.on_step_end


class ResetsAfterTheLoad(Sound):
    @hookimpl
    def on_train_start(self):
        self._waited = 0


class Unstorable(Sound):
    def state_dict(self):
        return {"waited": object()}


@attrs.define
class PrivateOption(Sound):
    _best: float = 0.0


@attrs.define
class FunctionOption(Sound):
    rule: Callable = min


class CountsInARow:
    observer, steps = True, 0

    @hookimpl
    def on_step_end(self, run):
        self.steps += 1
        run.log("seen/steps", self.steps)


class ForgetfulTask(TinyTask):
    batches = 0

    @hookimpl
    def compute_loss(self, model, batch):
        self.batches += 1
        return super().compute_loss(model, batch) * self.batches


class AssumesAStart:
    @hookimpl
    def on_run_start(self):
        self.file = io.StringIO()

    @hookimpl
    def on_run_end(self):
        self.file.close()


def swallows():
    try:
        yield
    except Exception:
        return


def replaces():
    try:
        return (yield)
    except Exception:
        raise KeyError("lost") from None


def swaps_without_finally(run):
    bias = run.model[0].bias.detach()
    trained = bias.clone()
    bias.zero_()
    yield
    bias.copy_(trained)


def scales_gradients(run):
    next(run.model.parameters()).grad.neg_()


def draws_before_dropout():
    torch.rand(1)
    return (yield)


def unseeded(run):
    run.lr_scale = random.SystemRandom().random()


def marks_failure(run):
    Path(run.dir, "failed").touch()


def heeds_mark(run):
    run.lr_scale = 0.5 if Path(run.dir, "failed").exists() else 1


def doubles(loss):
    if isinstance(loss, dict):
        return loss | {"loss": doubles(loss["loss"])}
    return Mean(2 * loss.value, loss.weight) if isinstance(loss, Mean) else 2 * loss


def changes_the_loss(tensor=doubles, mean=doubles, mapping=doubles):
    def compute_loss():
        loss = yield
        return {Mean: mean, dict: mapping}.get(type(loss), tensor)(loss)

    return faulty(compute_loss=compute_loss)


FAULTS = {
    "fails where the loss is a Mean: TypeError": changes_the_loss(mean=lambda loss: 2 * loss),
    "fails where the loss is a mapping": changes_the_loss(mapping=lambda loss: loss.value),
    "trains differently where the loss is a mapping": changes_the_loss(mapping=lambda loss: loss),
    "drops the weight": changes_the_loss(mean=lambda loss: 2 * loss.value),
    "drops the other entries": changes_the_loss(mapping=lambda loss: doubles(loss["loss"])),
    "does not load:.*Did you mean 'on_step_end'": faulty(on_step_ended=lambda: None),
    "_best is private, and yet the option 'best'": PrivateOption,
    "cannot hold the option 'rule'": FunctionOption,
    r"resumed after the steps \[1, 4, 6, 9\] differs: run.lr_scale is 0.25 straight": Stateless,
    "differs: state.ResetsAfterTheLoad.waited is 2 straight, and 3 resumed": ResetsAfterTheLoad,
    "differs: row.2.seen/steps is 2.0 straight, and 1.0 resumed": CountsInARow,
    "resumed after the steps .* differs: model.0.weight": ForgetfulTask,
    "two runs of one config differ: run.lr_scale": faulty(on_step_end=unseeded),
    "changes the weights: model.0.weight": faulty(True, on_gradients=scales_gradients),
    "changes the weights": faulty(True, compute_loss=draws_before_dropout),
    "changes the weights: model.0.running_mean": faulty(
        True, on_batch_end=lambda run, batch: run.model(batch[0])
    ),
    "clean-up raises AttributeError.* after a failure in on_run_start": AssumesAStart,
    "swallows a failure in optimizer_step": faulty(optimizer_step=swallows),
    "turns a failure in compute_loss into KeyError": faulty(compute_loss=replaces),
    "a failure in a validation leaves other weights": faulty(evaluate=swaps_without_finally),
    "resumed after a failure in compute_loss differs": faulty(
        on_error=marks_failure, on_step_start=heeds_mark
    ),
}


def test_a_sound_plugin_passes_and_leaves_no_file():
    check_plugin(Sound, {"every": 4})
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("words", "cls"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_fault_is_named(words, cls):
    with pytest.raises(AssertionError, match=f"(?s){words}"):
        check_plugin(cls)


def test_a_plugin_that_handles_every_form_of_loss_passes():
    check_plugin(changes_the_loss())


def test_a_plugin_for_one_task_meets_only_that_tasks_form_of_loss():
    check_plugin(changes_the_loss(mean=None), overrides="task.use=hookloop.testing:TinyTask")


def test_a_bad_option_is_named():
    with pytest.raises(AssertionError, match=r"plugins\.Sound\.every"):
        check_plugin(Sound, {"every": 0})


def test_an_error_of_the_plugins_own_keeps_its_traceback():
    with pytest.raises(TypeError, match="a checkpoint cannot hold"):
        check_plugin(Unstorable)


def test_varies_excuses_only_what_it_names():
    check_plugin(CountsInARow, varies=["row.*.seen/*"])
    with pytest.raises(AssertionError, match=r"run\.lr_scale"):
        check_plugin(Stateless, varies=["row.*"])


def test_one_pattern_needs_no_list():
    with pytest.raises(AssertionError, match="differs"):  # its last letter would match all
        check_plugin(Stateless, varies="row.*")


def test_an_override_cannot_move_the_runs_into_one_folder():
    check_plugin(Sound, overrides="run.dir=mine")
    assert not Path("mine").exists()


def test_overrides_reach_a_fault_that_comes_late():
    late = type("Late", (Stateless,), {"every": 13})
    with pytest.raises(AssertionError, match=r"steps \[1, 4, 7, 10\]"):
        check_plugin(late, overrides=["train.steps=14"])


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a local class needs a fork")
def test_a_fault_of_one_rank_takes_ranks():
    class OnRankOne(Stateless):
        @hookimpl
        def on_step_end(self, run):
            self._waited += run.rank
            run.log("waited", self._waited)

    with pytest.raises(AssertionError, match=r"(?s)rank 0 exited with 1.*row\.2\.waited"):
        check_plugin(OnRankOne, ranks=2)


class AveragesItsBatches:
    @hookimpl
    def on_step_start(self):
        self.sizes = []

    @hookimpl
    def on_batch_end(self, batch):
        self.sizes.append(len(batch[0]))

    @hookimpl
    def on_step_end(self, run):
        run.log("mean_size", sum(self.sizes) / len(self.sizes))


class AssumesEqualShares(AveragesItsBatches):
    @hookimpl
    def on_step_end(self, run):
        batches = torch.tensor(len(self.sizes))
        if run.world_size > 1:
            torch.distributed.all_reduce(batches)
        assert run.step > 1 or batches == len(self.sizes) * run.world_size, "a batch is missing"


@pytest.mark.parametrize(
    ("cls", "words"),
    [(AveragesItsBatches, "ZeroDivisionError"), (AssumesEqualShares, "a batch is missing")],
)
def test_ranks_have_unequal_numbers_of_batches(cls, words):
    with pytest.raises(AssertionError, match=f"(?s){words}.*unequal numbers of batches"):
        check_plugin(cls, ranks=2)


class TaskWithBatchNorm(TinyTask):
    @hookimpl
    def build_model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(4), super().build_model())


def test_a_task_with_batch_norm_gets_no_batch_of_one_sample():
    check_plugin(TaskWithBatchNorm, ranks=2)


def a_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="uploader")
    thread.start()
    return lambda: (done.set(), thread.join())


def a_file():
    return Path("log.txt").open("w").close


def a_process():
    process = subprocess.Popen(["sleep", "600"])
    return lambda: (process.kill(), process.wait())


def a_stream():
    before, sys.stdout = sys.stdout, io.StringIO()
    return lambda: setattr(sys, "stdout", before)


LISTS_CHILDREN = any(Path("/proc/self/task").glob("*/children"))


@pytest.mark.parametrize(
    ("acquire", "words"),
    [
        (a_thread, "the thread 'uploader' running"),
        (a_file, r"\S+ open"),
        (a_stream, "sys.stdout replaced"),
        pytest.param(
            a_process,
            r"the process \d+ running",
            marks=pytest.mark.skipif(not LISTS_CHILDREN, reason="the system does not list them"),
        ),
    ],
)
def test_what_a_failure_leaves_is_named(acquire, words, monkeypatch):
    monkeypatch.setattr(_leftovers, "GRACE_SECONDS", 0)
    releases, failed = [], []
    leaky = faulty(
        on_run_start=lambda: releases.append(acquire()),
        on_error=lambda: failed.append(True),
        on_run_end=lambda: None if failed else releases.pop()(),
    )
    try:
        with pytest.raises(AssertionError, match=f"a failure in build_model leaves {words}"):
            check_plugin(leaky)
    finally:
        for release in releases:
            release()
