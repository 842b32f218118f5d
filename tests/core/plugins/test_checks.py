"""What pluggy would ignore or call wrongly is refused at load, with the fix."""

import abc
import functools
from typing import ClassVar

import attrs
import pytest
import torch
from torch import nn

import hookloop
import support
from hookloop import ConfigError, hookimpl


def refusal(*plugins, task=None):
    built = []
    watcher = support.plugin(on_run_start=lambda: built.append(True))
    with pytest.raises(ConfigError) as caught:
        support.train(task, watcher, *plugins, steps=1)
    assert not built
    return str(caught.value)


class Slips:
    """Each method has one mistake."""

    @hookimpl
    def on_step_ned(self): ...

    @hookimpl
    def whatever(self): ...

    def on_step_start(self): ...

    @hookimpl
    def on_step_end(self):
        yield

    @hookimpl
    def on_eval_start(self, split="val"): ...

    @hookimpl
    def on_eval_end(self, **kwargs): ...

    @hookimpl
    def on_batch_start(self, *args): ...

    @hookimpl
    def on_batch_end(self, *, batch): ...

    @hookimpl
    def on_metrics(self, metric): ...

    @hookimpl
    def on_epoch_start(run): ...  # noqa: N805

    @hookimpl
    def on_epoch_end(): ...

    @hookimpl
    async def on_train_start(self): ...

    @hookimpl(hookwrapper=True)
    def on_train_end(self):
        yield

    @hookimpl(wrapper=True)
    def backward(self): ...

    @hookimpl(wrapper=True)
    def compute_loss(self):
        yield

    @hookimpl(wrapper=True)
    def optimizer_step(self):
        yield
        yield

    @hookimpl(wrapper=True)
    def evaluate(self):
        for _ in range(2):
            yield

    @hookimpl
    def fetch_batch(self): ...

    @hookimpl
    def on_validation_end(self): ...


FIXES = {
    "on_validation_end": "is Lightning's hook. Its counterpart here is `on_eval_end`.",
    "on_step_ned": "is no hook. Did you mean 'on_step_end'?",
    "whatever": "add optionalhook=True",
    "on_step_start": "Mark it with @hookimpl",
    "on_step_end": "Mark it @hookimpl(wrapper=True)",
    "on_eval_start": "Remove the default",
    "on_eval_end": "takes **kwargs, which would arrive empty",
    "on_batch_start": "takes *args",
    "on_batch_end": "Remove the '*'",
    "on_metrics": "Did you mean 'metrics'?",
    "on_epoch_start": "Put 'self' first",
    "on_epoch_end": "Put 'self' first",
    "on_train_start": "Make it a plain def",
    "on_train_end": "Use wrapper=True",
    "backward": "never yields",
    "compute_loss": "would erase the hook's result. Write `return (yield)`",
    "optimizer_step": "yields twice",
    "evaluate": "yields twice",
    "fetch_batch": "can only be wrapped",
}


def test_each_trap_is_refused_at_once_with_the_plugin_the_method_and_the_fix():
    lines = refusal(Slips()).splitlines()
    for line, (method, fix) in zip(lines, sorted(FIXES.items()), strict=True):
        place = f"{__file__}:{getattr(Slips, method).__code__.co_firstlineno}"
        assert line.startswith(f"plugin 'slips': Slips.{method} ({place}) ")
        assert fix in line


def test_sound_but_unusual_hooks_load_and_run():
    seen = []

    class Unusual(nn.Module):
        @property
        def broken(self):
            raise AssertionError("a property was run")

        @hookimpl
        @functools.cache  # noqa: B019
        def on_run_start(self):
            seen.append("cached")

        @hookimpl
        @torch.no_grad()
        def on_step_start(self, run):
            seen.append(("decorated", run.step, torch.is_grad_enabled()))

        @hookimpl(specname="on_step_end")
        def renamed(self, run, /):
            seen.append(("renamed", run.step))

        @hookimpl
        @staticmethod
        def on_train_end(run):
            seen.append(("static", run.step))

        @classmethod
        @hookimpl
        def on_run_end(cls, run):
            seen.append((cls.__name__, run.step))

        @hookimpl(wrapper=True)
        def compute_loss(self, run):
            if run.split != "train":
                return (yield)
            try:
                with torch.autocast("nowhere"):
                    return (yield)
            except RuntimeError:
                return (yield)

        @hookimpl(wrapper=True)
        def backward(self, run):
            if run.step:
                yield
            else:
                yield

    support.train(None, Unusual(), steps=1)
    assert seen == [
        "cached",
        ("decorated", 0, False),
        ("renamed", 1),
        ("static", 1),
        ("Unusual", 1),
    ]


def test_two_replacements_of_one_hook():
    first, second = (support.plugin(optimizer_step=lambda: None) for _ in range(2))
    assert "replaces optimizer_step, and so does 'inline_2'" in refusal(first, second)
    assert "and so does 'task'" in refusal(support.plugin(build_model=lambda: None))


def test_a_task_must_be_whole_though_a_plugin_may_complete_it():
    whole = support.Regression()
    task = support.plugin(
        build_dataset=lambda split: whole.build_dataset(split),
        build_model=lambda: whole.build_model(),
    )
    assert "a task must implement compute_loss." in refusal(task=task)
    loss = support.plugin(compute_loss=lambda model, batch: whole.compute_loss(model, batch))
    assert support.train(task, loss, steps=1).finished


class HalfState:
    def state_dict(self): ...


class Idle:
    def step_end(self): ...


@attrs.define
class ObserverOption:
    observer: bool = True


class Meddler:
    observer: ClassVar[bool] = True

    @hookimpl
    def backward(self): ...


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([HalfState()], "Give it both state_dict and load_state_dict"),
        ([Idle()], "implements no hook"),
        ([ObserverOption()], "observer: ClassVar[bool] = True"),
        ([Meddler()], "only observes"),
        ([Idle], "Idle is a class. Pass Idle(...)"),
        ([Meddler()] * 2, "passed twice"),
    ],
)
def test_a_plugin_as_a_whole(plugins, message):
    assert message in refusal(*plugins)


class Abstract(abc.ABC):
    @abc.abstractmethod
    def missing(self): ...


class NeedsArguments(nn.Module):
    def __init__(self, width): ...

    def on_step_end(self): ...


@attrs.define
class Reserved:
    use: str = ""


@pytest.mark.parametrize(
    ("section", "messages"),
    [
        ({"use": Abstract}, ["abstract"]),
        ({"use": NeedsArguments}, ["@attrs.define", "Mark it with @hookimpl"]),
        ({"use": Idle, "width": 1}, ["takes no option 'width'"]),
        ({"use": Reserved}, ["'use', a reserved word"]),
        ({"use": Meddler, "optional": True}, ["an optional plugin may only observe"]),
        ({"use": refusal}, ["is a function. Name a class."]),
        ({"use": functools.partial(Idle)}, ["Name a class."]),
        ("mine.py:Mine", ["{use: ..."]),
    ],
)
def test_a_declared_class(section, messages):
    with pytest.raises(ConfigError) as caught:
        support.train(steps=1, sections={"plugins": {"mine": section}})
    assert str(caught.value).startswith("config: plugins.mine: ")
    assert all(message in str(caught.value) for message in messages)


@pytest.mark.parametrize("name", ["task", "core", "a/b"])
def test_a_name_that_cannot_be_a_plugins(name):
    with pytest.raises(ConfigError, match="choose another name"):
        hookloop.train({"plugins": {name: {"use": Idle}}})
