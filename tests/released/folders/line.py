"""The task of the run folders beside this file. They depend on it, so it must not change."""

import random

import attrs
import torch
from torch import nn

from hookloop import Mean, hookimpl


class Length(nn.Module):
    def forward(self, x):
        return x.square().sum(1).sqrt()


@attrs.define
class Line:
    """Its only draws are uniform ones, which are the same on every type of CPU."""

    noise: float = 0.0
    zero_sample: int | None = None
    """The index of a sample of zeros, whose length has no finite gradient."""
    steps_seen: int = attrs.field(init=False, default=0)

    @hookimpl
    def build_model(self):
        first, second = nn.Linear(2, 3, bias=False), nn.Linear(3, 2, bias=False)
        return nn.Sequential(first, nn.Tanh(), second, Length())

    @hookimpl
    def build_dataset(self, split):
        size = {"train": 14, "val": 5, "test": 3}[split]
        points = torch.tensor([[index / 8 - 1, index % 3 + 0.5] for index in range(size)])
        if split == "train" and self.zero_sample is not None:
            points[self.zero_sample] = 0
        return [{"id": f"point-{index}", "x": point} for index, point in enumerate(points)]

    @hookimpl
    def compute_loss(self, run, model, batch):
        x = batch["x"]
        run.count("tokens", x.numel())
        target = x.sum(1).abs() + self.steps_seen / 100
        if model.training:
            target = target + self.noise * (torch.rand(len(x)) + random.random())
        errors = model(x) - target
        return {"loss": errors.square().mean(), "error": Mean(errors.abs().mean(), len(x))}

    @hookimpl
    def on_step_end(self):
        self.steps_seen += 1

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state):
        self.steps_seen = state["steps_seen"]


class Pause:
    """Pauses after step 5, which is in the middle of an epoch and of a row of metrics."""

    observer = True

    @hookimpl
    def on_step_end(self, run):
        if run.step == 5:
            run.pause("half way")
