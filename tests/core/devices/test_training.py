"""Core and the plugins on a second device, against the plain loop on the CPU."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hookloop
from hookloop import ConfigError, Task
from hookloop.testing import differences, snapshot
from processes import on_stand_in
from support import Regression, plugin, rows, train, weights
from tagging import SGD, Tagging, in_steps, pad, plain_loop

DEVICE = "stand_in"
EVERY_PLUGIN = {
    "checkpoint": {"every": 2, "best": {}},
    "debug": {"gradients_every": 2},
    "early-stop": {"patience": 9},
    "ema": {"decay": 0.8},
    "mlflow": {"live": False},
    "plateau": {"patience": 1, "min_delta": 10},
    "progress": {},
    "telemetry": {"sample_every": 2},
    "tensorboard": {"gradients_every": 2, "weights_every": 2, "sensitivity_steps": 2},
    "throughput": {"peak_flops": "measure"},
    "wandb": {"live": False},
}


@pytest.mark.parametrize(("like", "ranks"), [("cuda", 1), ("mps", 1), ("cuda", 2), ("mps", 2)])
def test_it_trains_as_the_plain_loop_does(like, ranks):
    task = Tagging()
    expected, loss = plain_loop(task, in_steps(task.data("train"), 8) * 2, clip=0.5)
    labels = sum(int((labels >= 0).sum()) for _, labels in task.data("train"))

    def fit(_waits):
        options = {"batch_size": 8, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5}
        run = train(task, epochs=2, device=DEVICE, sections=SGD, **options)
        assert run.device == torch.device(DEVICE, 0) == next(run.model.parameters()).device
        return weights(run), dict(run.metrics)

    for found, metrics in on_stand_in(fit, like, ranks):
        torch.testing.assert_close(found, weights(expected))
        assert metrics["val/loss"] == pytest.approx(loss, rel=1e-5)
        assert metrics["count/tokens"] == 2 * labels


@pytest.mark.parametrize(("like", "ranks"), [("mps", 1), ("cuda", 2)])
def test_with_every_plugin_a_resumed_run_ends_as_an_unbroken_one(like, ranks):
    def fit(folder, *plugins, device=DEVICE):
        sections = {"run": {"dir": folder}, "eval": {"every": 2}, "plugins": EVERY_PLUGIN}
        options = {"steps": 6, "micro_batch_size": 1, "device": device, "sections": sections}
        return train(Regression(dropout=0.2, test_samples=3), *plugins, **options)

    def compare(_waits):
        straight = fit("straight")
        assert not fit(
            "resumed", plugin(on_step_end=lambda run: run.step == 3 and run.pause("a test"))
        ).finished
        states = [snapshot(run.model.state_dict()) for run in (straight, fit("resumed"))]
        assert not differences(*states)
        # The stand-in draws as the CPU does, so this shows that its generator is seeded.
        torch.testing.assert_close(weights(straight), weights(fit("cpu", device="cpu")))

    on_stand_in(compare, like, ranks)
    assert rows("resumed")[-1]["test/loss"] == rows("straight")[-1]["test/loss"]


def test_a_run_moves_between_the_device_and_the_cpu():
    def fit(folder, device, steps):
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}, "ema": {"decay": 0.5}}}
        pause = plugin(on_step_end=lambda run: run.step == steps < 6 and run.pause("a test"))
        return weights(train(None, pause, steps=6, device=device, sections=sections))

    def move(_waits):
        return [fit("moved", *launch) for launch in [(DEVICE, 2), ("cpu", 4), (DEVICE, 6)]][-1]

    torch.testing.assert_close(on_stand_in(move, "mps")[0], fit("stayed", "cpu", 6))


class Drawing(nn.Linear):
    def forward(self, inputs):
        scale = random.random() + np.random.rand() + torch.rand(()).item()
        return nn.functional.dropout(super().forward(inputs) * scale).tanh()


def test_a_recomputed_module_gets_the_same_draws_from_every_generator():
    task = Task(
        model=lambda: nn.Sequential(Drawing(4, 4), Drawing(4, 4)),
        train=torch.eye(4),
        loss=lambda model, batch: model(batch).mean(),
    )

    def fit(device, recomputed):
        options = {"device": device, "activation_checkpointing": recomputed, "sections": SGD}
        return weights(train(task, steps=2, **options))

    def compare(_waits):
        return [torch.equal(fit(each, []), fit(each, ["Drawing"])) for each in ("cpu", DEVICE)]

    assert on_stand_in(compare, "mps") == [[True, True]]


def test_half_precision_stays_near_the_plain_loop():
    task = Tagging()

    def fit(precision):
        applied, types = [], set()
        watcher = plugin(
            on_train_start=lambda run: run.model.register_forward_hook(
                lambda _module, _inputs, output: types.add(output.dtype)
            ),
            on_step_end=lambda run: applied.append(run.updated),
        )
        options = {"batch_size": 8, "micro_batch_size": 3, "shuffle": False, "sections": SGD}
        run = train(task, watcher, epochs=2, device=DEVICE, precision=precision, **options)
        return weights(run), applied, types

    (results,) = on_stand_in(lambda _waits: [fit("bf16"), fit("fp16")])
    for (found, applied, types), dtype in zip(
        results, (torch.bfloat16, torch.float16), strict=True
    ):
        steps = zip(in_steps(task.data("train"), 8) * 2, applied, strict=True)
        expected, _ = plain_loop(task, [step for step, is_applied in steps if is_applied])
        assert types == {dtype}
        assert sum(applied) >= 3
        torch.testing.assert_close(found, weights(expected), atol=2e-2, rtol=0)


@pytest.mark.parametrize(("like", "dtype"), [("cuda", torch.float64), ("mps", torch.float32)])
def test_python_floats_reach_the_device_in_the_widest_type_that_it_has(like, dtype):
    def loss(model, batch):
        assert (batch["y"].dtype, batch["y"].device.type) == (dtype, DEVICE)
        return (model(batch["x"])[:, 0] - batch["y"]).square().mean()

    def fit(_waits):
        data = [{"x": torch.ones(2), "y": 0.1 * index} for index in range(8)]
        task = Task(model=lambda: nn.LazyLinear(1), train=data, val=data, loss=loss)
        return train(task, steps=2, device=DEVICE).step

    assert on_stand_in(fit, like) == [2]


def test_it_evaluates_and_predicts_from_workers_and_loaders():
    task = Tagging()
    model, loss = plain_loop(task, [])

    def score(_waits):
        config = {"train": {"device": DEVICE, "workers": 1}}
        state, tokens = model.state_dict(), torch.arange(10).view(5, 2)
        loader = DataLoader(task.data("val"), 3, collate_fn=pad, pin_memory=True)
        own_loader = Task(model=model, val=loader, loss=task.compute_loss, predict=tokens)
        scores = hookloop.evaluate(config, {"model": state}, task=own_loader)
        return scores, list(hookloop.predict(config, {"model": state}, task=own_loader))

    expected = model(torch.arange(10).view(5, 2)).detach()
    ((scores, predictions),) = on_stand_in(score)
    assert scores["val/loss"] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(torch.stack(predictions), expected)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("gpu", "torch knows no device 'gpu'. Did you mean 'cuda'?"),
        ("cdua:0", "torch knows no device 'cdua:0'"),
        ("cuda:x", "'cuda:x' is no device"),
        ("xpu:99", "'xpu:99' is not available"),
        ("meta", "'meta' is not available"),
    ],
)
def test_a_device_that_cannot_be_had_is_a_config_error(name, error, tmp_path):
    with pytest.raises(ConfigError, match=rf"train\.device: {error}"):
        train(steps=1, device=name)
    assert not (tmp_path / "runs").exists()
