"""Replay from Python, on the models and batches that could mislead it."""

import dataclasses
import enum
import math
from collections import UserDict, namedtuple
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hookloop
from hookloop import ConfigError, Mean, hookimpl
from hookloop_debug import Debug, replay
from support import Regression, plugin, scored_by, train


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rows(**special):
    """Twelve samples of ones, but for those such as `row6=0`."""
    data = torch.ones(12, 2)
    for name, value in special.items():
        data[int(name.removeprefix("row"))] = value
    return list(data)


def chain(*layers):
    """Fresh models that begin with a layer whose output has the sign of its input."""

    def build():
        first = nn.Linear(2, 2, bias=False)
        nn.init.ones_(first.weight)
        return nn.Sequential(first, *(layer() for layer in layers))

    return build


def traced(model, data, loss=lambda model, x: model(x).mean(), collate=None, **options):
    """Trains until it fails. Returns the phase, module and samples that the replay finds."""
    task = hookloop.Task(model=model, train=data, loss=loss, collate=collate)
    with pytest.raises((FloatingPointError, IndexError, RuntimeError)):
        train(task, Debug(), **{"steps": 3, "shuffle": False} | options)
    (found,) = replay("runs/run", task=task)
    return found.phase, found.module, [each.get("index", each["row"]) for each in found.samples]


def log():
    return Apply(torch.log)


def test_a_nan_that_never_reaches_the_loss_takes_no_blame():
    def harmless():
        return Apply(lambda x: x + (-x.detach().abs()).log().nan_to_num() * 0)

    assert traced(chain(harmless, log), rows(row6=-1)) == ("forward", "2", [6])


def test_a_mask_of_minus_infinity_is_innocent_until_a_row_is_all_masked(capsys):
    def mask():
        return Apply(lambda x: x.masked_fill((x < 0) | torch.tensor([True, False]), -math.inf))

    assert traced(chain(mask, lambda: nn.Softmax(1)), rows(row6=-1)) == ("forward", "2", [6])
    assert "mask of -inf, which arose in the forward pass of 1 (Apply)" in capsys.readouterr().out


def test_a_running_mean_that_the_step_spoilt_takes_no_blame():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, x):
            centred = x - self.mean.clone()
            self.mean.copy_(x.detach().mean())
            return centred

    assert traced(chain(log, Centre), rows(row6=-1)) == ("forward", "1", [6])


def test_the_draws_are_those_of_the_run():
    """Dropout makes a zero in one place, some steps into the run, and its log is -inf."""
    losses = []

    def loss(model, x):
        losses.append(model(x).detach())
        return model[0](x).mean() + losses[-1].mean()

    found = traced(chain(lambda: nn.Dropout(0.02), log), rows(), loss, steps=99, shuffle=True)
    failed = [each for each in losses if not each.isfinite().all()]
    assert found[:2] == ("forward", "2")
    assert losses[0] is not failed[0]
    assert torch.equal(failed[0], failed[1])


def test_backward_through_recomputed_activations():
    def loss(model, x):
        return checkpoint(model, x, use_reentrant=False).mean()

    model = chain(lambda: Apply(torch.sqrt), nn.Tanh)
    assert traced(model, rows(row6=0), loss) == ("backward", "1", [6])


def test_a_custom_backward():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient / 0)

    assert traced(chain(lambda: Apply(Broken.apply), nn.Tanh), rows()) == ("backward", "1", [])


def test_an_overflow_under_fp16():
    model = chain(lambda: nn.Linear(2, 2))
    assert traced(model, rows(row6=5e4), precision="fp16") == ("forward", "0", [6])


def test_a_nan_in_the_loss_function_is_outside_the_model():
    assert traced(chain(), rows(row6=-1), lambda m, x: m(x).log().mean()) == ("forward", None, [6])


def test_a_nan_in_the_weights():
    def spoil(run):
        run.model[3].weight.data[0, 5] = math.nan

    with pytest.raises(FloatingPointError):
        train(None, Debug(), plugin(on_step_end=spoil), steps=3)
    (found,) = replay("runs/run", task=Regression())
    assert (found.phase, found.module, found.samples) == ("weights", "3", [])


def test_a_norm_that_overflows(capsys):
    assert traced(chain(), rows(row6=1e30)) == ("backward", "0", [6])
    assert "their norm overflows: 0.weight" in capsys.readouterr().out


def test_a_token_that_is_out_of_range():
    tokens = [1, 2, 3, 4, 5, 6, 99, 7]
    assert traced(lambda: nn.Sequential(nn.Embedding(9, 2)), tokens) == ("forward", "0", [6])


def test_a_result_that_was_overwritten_before_its_backward_pass():
    assert traced(chain(nn.Sigmoid, lambda: nn.ReLU(inplace=True)), rows()) == ("backward", "1", [])


def test_lazy_modules():
    assert traced(chain(log, nn.LazyBatchNorm1d), rows(row6=-1)) == ("forward", "1", [6])


class Graph:
    def __init__(self, samples):
        self.parts = {"x": torch.stack(samples), "owner": self}


def test_a_batch_of_the_users_class_that_points_back_at_itself():
    found = traced(chain(log), rows(row6=-1), lambda m, graph: m(graph.parts["x"]).mean(), Graph)
    assert found == ("forward", "1", [6])


def test_a_mistake_that_core_explains_is_no_incident():
    with pytest.raises(ValueError, match="must be one number"):
        train(scored_by(lambda model, batch: model(batch[0])), Debug(), steps=1)
    assert not Path("runs/run/debug/incidents").exists()


def test_a_batch_of_no_weight_takes_no_blame():
    def loss(model, x):
        return Mean(model(x).mean(), float(x[0, 0] != -2))

    found = traced(chain(log), rows(row4=-2, row7=-1), loss, micro_batch_size=2)
    assert found == ("forward", "1", [7])


def test_a_task_that_changes_its_batches():
    def loss(model, batch):
        return model(batch.pop("x").neg_()).mean()

    data = [{"x": -x} for x in rows(row6=-1)]
    assert traced(chain(log), data, loss) == ("forward", "1", [6])


def test_a_task_that_begins_to_change_its_batches_is_pointed_out(capsys):
    def loss(model, x):
        return model(x.mul_(2) if x.min() < 0 else x).mean()

    traced(chain(log), rows(row6=-1), loss)
    assert "note: a batch seems to have been changed in place" in capsys.readouterr().out


def test_a_loaders_batch_has_rows_but_no_indices():
    loader = torch.utils.data.DataLoader(rows(row6=-1), batch_size=4)
    task = hookloop.Task(model=chain(log), train=loader, loss=lambda model, x: model(x).mean())
    with pytest.raises(FloatingPointError):
        hookloop.train({"train": {"steps": 3, "device": "cpu"}}, task=task, plugins=[Debug()])
    assert replay("runs/run", task=task)[0].samples == [{"row": 2}]


def test_a_packed_batch_is_named_as_a_whole(capsys):
    def pack(samples):
        return torch.stack([*samples, *samples[:3]])

    assert traced(chain(log), rows(row6=-1), collate=pack) == ("forward", "1", [])
    assert "The batch has samples 4, 5, 6, 7." in capsys.readouterr().out


@attrs.define
class Cooling(Regression):
    temperature: float = attrs.field(init=False, default=3.0)

    @hookimpl
    def compute_loss(self, run, model, batch):
        return model(batch[0]).mean() / (self.temperature * run.step + self.temperature)

    @hookimpl
    def on_step_end(self):
        self.temperature -= 1

    def state_dict(self):
        return {"temperature": self.temperature}

    def load_state_dict(self, state):
        self.temperature = state["temperature"]


def test_the_task_gets_its_state_back_and_must_be_passed_again():
    with pytest.raises(FloatingPointError, match="step 4"):
        train(Cooling(), Debug(), steps=9)
    assert [found.phase for found in replay("runs/run", task=Cooling())] == ["forward"]
    with pytest.raises(ConfigError, match="passed from Python"):
        replay("runs/run")


Pair = namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor


def test_a_batch_of_any_structure_comes_back_as_it_was():
    base = torch.arange(8.0)
    tensors = {
        "views": [base, base[2:], base.view(2, 4).T, base],
        "kinds": (base.bfloat16(), base > 2, base * 1j, base.to_sparse(), torch.ones(0, 3)),
        "arrays": Pair(np.arange(3), np.float32(2)),
    }
    others = [Colour.RED, b"\xff", Path("a.wav"), {1: None, (2, 3): math.inf}, {"a"}, "\udc80"]
    batch = UserDict(tensors=tensors, others=others, record=Record(base), names=np.array(["a"]))
    seen = []

    def compute_loss(batch):
        seen.append(batch)
        raise IndexError

    collate = plugin(build_collate=lambda: lambda _: batch)
    with pytest.raises(IndexError):
        train(scored_by(compute_loss), Debug(), collate, steps=1)
    replay("runs/run", task=scored_by(compute_loss))
    again = seen[1]
    assert again is not batch
    assert (type(again), type(again["tensors"]["arrays"])) == (UserDict, Pair)
    torch.testing.assert_close(again["tensors"], tensors)
    assert (again["others"], again["names"].tolist()) == (others, ["a"])
    assert type(again["record"]) is Record
    assert torch.equal(again["record"].values, base)


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = chain(log)()
        self.spare = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())

    def forward(self, x):
        return self.used(x)


def test_a_lazy_module_that_has_never_run():
    assert traced(WithSpare, rows(row6=-1)) == ("forward", "used.1", [6])


def test_a_failure_before_a_lazy_module_has_its_first_input():
    def lookup():
        return Apply(lambda x: x + torch.ones(3)[x.long()])

    model = chain(lookup, lambda: nn.LazyLinear(2), nn.LazyBatchNorm1d)
    assert traced(model, rows(row1=9)) == ("forward", "1", [1])
