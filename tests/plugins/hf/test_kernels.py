"""Kernels from the hub are chosen once. A layer of the test's own stands in for the hub's."""

import kernels
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

import hookloop
from hookloop import ConfigError
from processes import on_stand_in

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(4, 52).view(8, 6)]


class Repository:
    """Offers a kernel that notes its name, and whether the model was training."""

    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def load(self):
        name, calls = self.name, self.calls
        if name == "offline":
            raise ConnectionError("the hub is out of reach")

        class Norm(nn.Module):
            def forward(self, hidden_states):
                calls.add((name, self.training))
                return type(self).forward(self, hidden_states)

        return Norm


@pytest.fixture
def offer(monkeypatch):
    """Offers a kernel for each mode, and returns the set of their calls."""

    def offer(training="training"):
        calls = set()
        modes = {kernels.Mode.TRAINING: training, kernels.Mode.INFERENCE: "inference"}
        mapping = {"RMSNorm": {"cpu": {mode: Repository(n, calls) for mode, n in modes.items()}}}
        monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
        return calls

    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield offer


def train(model, plugins, device="cpu"):
    config = {"train": {"steps": 2, "batch_size": 4, "device": device}, "eval": {"every": 1}}
    task = hookloop.Task(model=model, train=DATA, val=DATA, loss=lambda m, batch: m(**batch).loss)
    return hookloop.train(config | {"plugins": plugins}, task=task)


@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        ({}, {("training", True), ("inference", False)}),  # transformers, left to itself
        ({"hf": {}}, set()),
        ({"hf": {"use_kernels": True, "lora": {}}}, {("training", True), ("training", False)}),
    ],
    ids=["unsettled", "off", "on"],
)
def test_the_plugin_settles_the_kernels(offer, base, plugins, expected):
    calls = offer()
    train(lambda: AutoModelForCausalLM.from_pretrained(base), plugins)
    assert calls == expected


def test_the_task_settles_the_kernels(offer, tune):
    calls = offer()
    tune("run.dir=off")
    assert not calls
    tune(model_options={"use_kernels": True})
    assert calls == {("training", True), ("training", False)}


def test_kernels_that_cannot_be_fetched_fail_before_the_first_step(offer, base):
    offer(training="offline")
    with pytest.raises(ConfigError, match=r"Leave out use_kernels.*out of reach"):
        train(lambda: AutoModelForCausalLM.from_pretrained(base), {"hf": {"use_kernels": True}})


def test_a_device_that_has_no_kernels_trains_and_validates(base):
    def job(waits):
        device = torch.accelerator.current_accelerator().type
        model = AutoModelForCausalLM.from_pretrained(base).to(device)
        return "val/loss" in train(model, {"hf": {}}, device).metrics

    assert on_stand_in(job) == [True]
