"""State comes back from a checkpoint in the types, layouts and dtypes in which it was given."""

import enum
import json
import sys
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from pathlib import Path
from types import MappingProxyType

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import IterableDataset, TensorDataset

from augmenting import JsonStore, load_json, pause_after
from hookloop import Task, hookimpl
from support import Regression, plugin, train, weights

Best = namedtuple("Best", "step loss")
Stage = enum.IntEnum("Stage", "WARM COOL")
Name = enum.StrEnum("Name", "LOSS")
Colour = enum.Enum("Colour", {"RED": (1, 0)})
Flags = enum.Flag("Flags", "A B")


class Dotted(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class Window(list):
    def __init__(self, size):
        self.size = size


class Image(torch.Tensor):
    pass


class Keeper:
    def __init__(self, give=dict):
        self.give, self.got = give, None

    @hookimpl
    def on_step_end(self):
        pass

    def state_dict(self):
        return {"kept": self.give()}

    def load_state_dict(self, state):
        self.got = state["kept"]


def launch(*plugins, task=None, folder="run", steps=2):
    return train(task, JsonStore(), *plugins, sections={"run": {"dir": folder}}, steps=steps)


def round_trip(value):
    launch(Keeper(lambda: value), pause_after(1))
    launch(keeper := Keeper())
    return keeper.got


def edit_checkpoint(change):
    state = json.loads(Path("run/state.json").read_text())
    change(state)
    Path("run/state.json").write_text(json.dumps(state))


def drop_forms(state):
    """Leaves what the first release wrote."""
    for part in (state, state["rank"]):
        part.pop("forms", None)
    for optimizer in state["optimizers"]:
        del optimizer["parameter_forms"]


def assert_same_weights(make_task, make_plugins=list, between=lambda: None):
    straight = launch(*make_plugins(), task=make_task(), folder="straight", steps=4)
    launch(*make_plugins(), pause_after(2), task=make_task(), steps=4)
    between()
    resumed = launch(*make_plugins(), task=make_task(), steps=4)
    assert torch.equal(weights(resumed), weights(straight))
    return straight, resumed


def test_types_come_back_and_nothing_is_warned_of(caplog):
    local = namedtuple("Local", "a")
    given = [
        defaultdict(list, {1: [Best(1, 2.0)]}),
        defaultdict(None, a=defaultdict(int, b=1)),
        OrderedDict(b=Stage.COOL, a={Stage.WARM}),
        {Name.LOSS: Name.LOSS, "plain": Colour.RED},
        {Best(0, 1): Flags.A | Flags.B},
        deque([local(torch.Size([2, 3]))], maxlen=2),
        Dotted({"a": 1}),
        UserDict(a=1),
        MappingProxyType({"a": 1}),
        nn.Parameter(torch.ones(2)),
        nn.Parameter(torch.ones(2), requires_grad=False),
        torch.ones(2, requires_grad=True),
        torch.ones(2).as_subclass(Image),
        torch.ones(2, 2).max(0),
        nn.UninitializedParameter(),
        np.str_("text"),
    ]
    got = round_trip(given)
    assert [(type(value), repr(value)) for value in got] == [(type(v), repr(v)) for v in given]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_layouts_come_back():
    values = torch.arange(120.0).view(2, 3, 4, 5)
    given = [values.permute(3, 0, 2, 1), values.to(memory_format=torch.channels_last)]
    *got, array, part = round_trip([*given, values.numpy().T, values[:, ::2]])
    torch.testing.assert_close(got, given, check_stride=True, rtol=0, atol=0)
    assert array.flags.f_contiguous
    assert np.array_equal(array, values.numpy().T)
    assert torch.equal(part, values[:, ::2])


def test_a_modules_state_dict_keeps_its_versions():
    def build():
        return nn.utils.spectral_norm(nn.Linear(3, 3))

    saved, fresh = build(), build()
    fresh.load_state_dict(round_trip(saved.state_dict()))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict())


def test_the_stored_state_stays_plain():
    launch(Keeper(lambda: OrderedDict(w=nn.Parameter(torch.ones(2, 3).T))))
    state = load_json("run")
    assert type(state["rank"]["plugins"]["keeper"]["kept"]["w"]) is torch.Tensor
    assert {type(weight) for weight in state["model"].values()} == {torch.Tensor}


def test_a_lambda_factory_is_taken_from_the_new_instance():
    @attrs.define
    class Counts:
        seen: dict = attrs.field(init=False, factory=lambda: defaultdict(lambda: 10))

        @hookimpl
        def on_step_end(self, run):
            self.seen[run.step] += 1

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    launch(Counts(), pause_after(1))
    launch(counts := Counts())
    assert counts.seen == {1: 11, 2: 11}


@pytest.mark.parametrize("value", [np.ma.array([1.0], mask=[1]), Window(3), defaultdict(lambda: 0)])
def test_a_form_that_cannot_be_kept_is_named_once_before_the_first_step(value, caplog):
    before = []
    watcher = plugin(
        on_step_start=lambda run: before.append(caplog.text) or run.request_checkpoint()
    )
    launch(Keeper(lambda: value), watcher)
    message = f"the state_dict() of 'keeper'['kept'] is a {type(value).__name__}"
    assert message in before[0]
    assert caplog.text.count(message) == 1


def test_a_form_that_appears_later_is_named_when_it_is_first_saved(caplog):
    kept = []
    adder = plugin(on_step_end=lambda run: kept.append(Window(3)) or run.request_checkpoint())
    launch(Keeper(lambda: kept), adder)
    assert caplog.text.count("is a Window") == 1


@pytest.mark.parametrize("name", ["this:Best", "subprocess:Popen"])
def test_a_checkpoint_imports_nothing_and_names_only_containers(name, caplog):
    launch(Keeper(lambda: Best(1, 2)), pause_after(1))
    edit_checkpoint(lambda state: state["rank"]["forms"][0][1].update({"class": name}))
    launch(keeper := Keeper())
    assert (type(keeper.got), keeper.got) == (tuple, (1, 2))
    assert f"holds a {name}, which comes back in a plain type" in caplog.text
    assert "this" not in sys.modules


def test_a_stream_a_scheduler_and_a_module_get_their_types():
    class Stream(IterableDataset):
        place = Best(0, 0.0)

        def __iter__(self):
            while True:
                self.place = self.place._replace(step=self.place.step + 1)
                yield torch.tensor([self.place.step / 10]), torch.ones(1)

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    class Model(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.calls = defaultdict(lambda: 1)

        def forward(self, inputs):
            self.calls[len(self.calls)] += 1
            return super().forward(inputs) * len(self.calls)

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, state):
            self.calls = state

    class Schedule(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.floor = Best(2, 0.1)
            super().__init__(optimizer)

        def get_lr(self):
            return [self.floor.loss / (self.last_epoch + 1)]

    assert_same_weights(
        lambda: Task(model=Model, train=Stream(), loss=mse_loss),
        lambda: [plugin(build_scheduler=lambda optimizer: Schedule(optimizer))],
    )


def images(memory_format=torch.channels_last, dtype=torch.float32):
    inputs = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    return Task(
        model=lambda: nn.Conv2d(3, 2, 3).to(dtype, memory_format=memory_format),
        train=TensorDataset(inputs, inputs[:, :2, :2, :2]),
        loss=mse_loss,
    )


class OwnOptimizer:
    """Trains a second model beside the run's."""

    def __init__(self):
        torch.manual_seed(0)
        self.probe = nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.probe.parameters(), fused=True)

    @hookimpl
    def on_batch_end(self, batch):
        self.optimizer.zero_grad()
        mse_loss(self.probe(batch[0]), batch[1]).backward()
        self.optimizer.step()

    def state_dict(self):
        return {"probe": self.probe.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.probe.load_state_dict(state["probe"])
        self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize("change", [lambda state: None, drop_forms], ids=["forms", "no forms"])
def test_fused_optimizers_resume_a_channels_last_model(change):
    runs = assert_same_weights(images, lambda: [OwnOptimizer()], lambda: edit_checkpoint(change))
    assert runs[1].optimizers[0].defaults["fused"]
    assert torch.equal(*(weights(run.find_plugin(OwnOptimizer).probe) for run in runs))


def test_moments_follow_a_parameter_whose_layout_and_dtype_have_changed():
    before = launch(pause_after(1), task=images())
    seen = {}

    def look(run):
        seen.update(run.optimizers[0].state[run.model.weight])
        run.pause("test")

    launch(plugin(on_train_start=look), task=images(torch.contiguous_format, torch.float64))
    expected = before.optimizers[0].state[before.model.weight]["exp_avg"].double().contiguous()
    torch.testing.assert_close(seen["exp_avg"], expected, check_stride=True, rtol=0, atol=0)


class Particular(torch.optim.Optimizer):
    """Keeps all that torch's `load_state_dict` would cast, garble or refuse."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] = self.state[p] or {
                "master": [p.double().contiguous()],
                "votes": {"up": torch.full_like(p, 2**30 + 1, dtype=torch.int32)},
                "flat": torch.zeros(p.shape),
                "recent": deque(maxlen=1),
                "rule": "add_",
                "scale": Best(0, np.ones(1)),
            }
            state["votes"]["up"] += p.grad > 0
            state["recent"].append(p.grad.clone())
            state["flat"].view(-1).add_(sum(state["recent"]).flatten())
            change = state["flat"] * (state["votes"]["up"] % 3) * state["scale"].loss[0]
            p.copy_(getattr(state["master"][0], state["rule"])(change, alpha=-0.01))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = Particular(parameters)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


@pytest.mark.parametrize(
    "build", [Particular, Wrapper, lambda parameters: torch.optim.LBFGS(parameters, max_iter=2)]
)
def test_any_optimizers_state_comes_back_as_it_was(build):
    layout = torch.channels_last if isinstance(build, type) else torch.contiguous_format
    assert_same_weights(
        lambda: images(layout),
        lambda: [plugin(build_optimizer=lambda model: build(model.parameters()))],
    )


@pytest.mark.cuda
def test_a_tensor_goes_back_to_the_accelerator():
    given = [torch.ones(1, device="cuda"), torch.ones(1)]
    options = {"steps": 2, "device": "cuda"}
    train(Regression(), JsonStore(), Keeper(lambda: given), pause_after(1), **options)
    train(Regression(), JsonStore(), keeper := Keeper(), **options)
    assert [tensor.device.type for tensor in keeper.got] == ["cuda", "cpu"]
