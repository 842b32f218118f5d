"""What a task or a model holds beside its weights, and changes as the training goes on."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel

from hookloop import hookimpl
from support import Regression, plugin, train, weights


def launch(folder, task, pause=None):
    sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {"background": False}}}
    pauser = plugin(on_step_end=lambda run: run.pause("test") if run.step == pause else None)
    return train(task, pauser, sections=sections, steps=12)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def assert_resumes_exactly(make_task, caplog):
    for pause in (3, 7, 8, None):
        run = launch("run", make_task(), pause)
    assert torch.equal(weights(run), weights(launch("whole", make_task())))
    assert not warnings_in(caplog)


CHANGED_IN_PLACE = {
    "dict": (lambda: {"kl": 1}, lambda x: x.update(kl=x["kl"] / 2), lambda x: x["kl"]),
    "config": (lambda: SimpleNamespace(t=1), lambda x: setattr(x, "t", x.t / 2), lambda x: x.t),
    "tensor": (lambda: torch.ones(()), lambda x: x.mul_(0.5), float),
    "array": (lambda: np.ones(2), lambda x: x.fill(x[0] / 2), lambda x: x[0]),
    "set": (set, lambda x: x.add(len(x)), lambda x: 1 / len(x)),
}


@pytest.mark.parametrize("on_model", [False, True])
@pytest.mark.parametrize("kind", CHANGED_IN_PLACE)
def test_what_an_epoch_event_changes_in_place_is_restored_in_place(kind, on_model, caplog):
    make, change, read = CHANGED_IN_PLACE[kind]
    elsewhere = []

    class Annealed(Regression):
        @hookimpl
        def build_model(self):
            model = super().build_model()
            elsewhere.append(make())
            (model if on_model else self).held = elsewhere[-1]
            return model

        @hookimpl
        def on_epoch_start(self):
            change(elsewhere[-1])

        @hookimpl
        def compute_loss(self, model, batch):
            return super().compute_loss(model, batch) * read(elsewhere[-1])

    assert_resumes_exactly(Annealed, caplog)


def test_a_buffer_that_is_not_persistent_and_what_a_state_dict_leaves_out_are_restored(caplog):
    class Forgetful(Regression):
        beta = 1.0

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

        @hookimpl
        def build_model(self):
            model = super().build_model()
            model.register_buffer("scale", torch.ones(()), persistent=False)
            return model

        @hookimpl
        def on_epoch_start(self, run):
            self.beta, self.losses = 0.5**run.epoch, []
            run.model.scale = run.model.scale * 0.9

        @hookimpl
        def compute_loss(self, model, batch):
            loss = super().compute_loss(model, batch) * self.beta * model.scale
            self.losses.append(loss.detach())
            return loss

    assert_resumes_exactly(Forgetful, caplog)


def test_what_writers_and_loggers_do_in_an_epoch_event_is_no_state(caplog):
    class Writer:
        def __init__(self):
            self.queue = []

        def flush(self):
            self.queue.append(object())

    class Chatty(Regression):
        def __init__(self):
            super().__init__()
            self.writer, self.log = Writer(), logging.Logger("chatty")

        @hookimpl
        def on_epoch_end(self):
            self.log.addHandler(logging.NullHandler())
            self.writer.flush()

    assert_resumes_exactly(Chatty, caplog)


def test_a_generator_of_the_task_or_of_a_module_carries_on(caplog):
    class Noisy(Regression):
        @hookimpl
        def build_model(self):
            model = super().build_model()
            self.noise, model.noise = torch.Generator().manual_seed(0), np.random.default_rng(0)
            return model

        @hookimpl
        def compute_loss(self, model, batch):
            scale = torch.rand((), generator=self.noise) + model.noise.random()
            return super().compute_loss(model, batch) * scale

    assert_resumes_exactly(Noisy, caplog)


class Busy(Regression):
    """Updates three objects by itself, and holds a frozen teacher and the run's own scheduler."""

    @hookimpl
    def build_optimizer(self, model):
        self.model, self.average, self.teacher = model, AveragedModel(model), nn.Linear(2, 2)
        self.centre = nn.Parameter(torch.ones(()))
        self.own = torch.optim.SGD([self.centre], lr=0.1, momentum=0.9)
        self.decay = StepLR(self.own, 2)
        self.main = torch.optim.SGD(model.parameters(), lr=0.05)
        return self.main

    @hookimpl
    def build_scheduler(self, optimizer):
        self.scheduler = StepLR(optimizer, 4)
        return self.scheduler

    @hookimpl
    def on_step_end(self):
        self.average.update_parameters(self.model)
        self.centre.grad = torch.ones(())
        self.own.step()
        self.decay.step()


def test_a_second_model_scheduler_or_optimizer_that_starts_afresh_is_named(caplog):
    launch("run", Busy(), pause=3)
    assert not warnings_in(caplog)
    launch("run", Busy())
    (warning,) = warnings_in(caplog)
    assert warning.startswith("task.average, task.own, task.decay had changed")


def test_they_are_not_named_once_the_task_saves_them(caplog):
    class Saving(Busy):
        def state_dict(self):
            parts = {name: getattr(self, name).state_dict() for name in ("average", "own", "decay")}
            return {**parts, "centre": self.centre.detach()}

        def load_state_dict(self, state):
            self.centre.data.copy_(state["centre"])
            for name in ("average", "own", "decay"):
                getattr(self, name).load_state_dict(state[name])

    assert_resumes_exactly(Saving, caplog)


class HooksOnce(Regression):
    done = False

    @hookimpl
    def on_epoch_start(self, run):
        if not self.done:
            self.done = True
            run.model.register_forward_hook(lambda module, inputs, output: output * 2)


def test_a_flag_does_not_keep_a_hook_from_being_added_again(caplog):
    launch("run", HooksOnce(), pause=5)
    assert torch.equal(weights(launch("run", HooksOnce())), weights(launch("whole", HooksOnce())))
    assert not warnings_in(caplog)


def test_a_hook_that_is_missing_for_the_rest_of_the_epoch_is_named(caplog):
    for pause in (7, None):
        launch("run", HooksOnce(), pause)
    (warning,) = warnings_in(caplog)
    assert warning.startswith("model._forward_hooks")
