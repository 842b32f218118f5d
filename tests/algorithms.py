"""Algorithms with several updates or passes in a step: each as a task, and as a plain loop."""

import attrs
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from hookloop import hookimpl

_generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(*(torch.randn(45, size, generator=_generator) for size in (3, 2, 1)))
"""Real samples, the noise for fake ones, and a target. Draws of the data's own keep a plain loop
comparable with any batching."""
BATCH, STEPS, CLIP = 9, 10, 0.5


def steps():
    for step in range(STEPS):
        start = step * BATCH % len(DATA)
        yield step, DATA[start : start + BATCH]


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def fresh_gradient(optimizer, loss):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    nn.utils.clip_grad_norm_(parameters, CLIP)
    return loss


@attrs.define
class Algorithm:
    dropout: float = 0.0

    @hookimpl
    def build_dataset(self, split):
        return DATA if split == "train" else None

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Dropout(self.dropout), mlp(3, 1))

    @hookimpl
    def compute_loss(self, model, batch):
        return functional.mse_loss(model(batch[0]), batch[2])

    def plain_loop(self):
        torch.manual_seed(0)
        model = self.build_model()
        optimizer = self.build_optimizer(model)
        for step, batch in steps():
            self.plain_step(step, model, optimizer, batch)
        return model


@attrs.define
class Gan(Algorithm):
    """Five updates of the critic to one of the generator, with a gradient penalty."""

    penalty: float = 10.0

    @hookimpl
    def build_model(self):
        generator = nn.Sequential(nn.Dropout(self.dropout), mlp(2, 3))
        return nn.ModuleDict({"critic": mlp(3, 1), "generator": generator})

    @hookimpl
    def build_optimizer(self, model):
        return {name: torch.optim.SGD(model[name].parameters(), 0.1, 0.5) for name in model}

    @hookimpl
    def train_step(self, run):
        run.update("critic")
        if run.step % 5 == 4:
            run.update("generator")

    @hookimpl
    def compute_loss(self, model, batch, update):
        real, fake = batch[0], model.generator(batch[1])
        if update == "generator":
            return -model.critic(fake).mean()
        loss = model.critic(fake).mean() - model.critic(real).mean()
        if not self.penalty:
            return loss
        between = torch.lerp(real, fake.detach().float(), batch[2].sigmoid()).requires_grad_()
        [slope] = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        return loss + self.penalty * (slope.norm(dim=1) - 1).square().mean()

    def plain_step(self, step, model, optimizers, batch):
        for name in ["critic", "generator"][: 1 + (step % 5 == 4)]:
            fresh_gradient(optimizers[name], self.compute_loss(model, batch, name))
            optimizers[name].step()


class Sam(torch.optim.SGD):
    """Steps from where it stands, with the gradient of a point a little uphill."""

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        climbs = [0.05 * p.grad.sign() for p in parameters]
        for parameter, climb in zip(parameters, climbs, strict=True):
            parameter.data += climb
        with torch.enable_grad():
            closure()
        for parameter, climb in zip(parameters, climbs, strict=True):
            parameter.data -= climb
            parameter -= self.param_groups[0]["lr"] * parameter.grad


class SamByClosure(Algorithm):
    @hookimpl
    def build_optimizer(self, model):
        return Sam(model.parameters(), lr=0.1)

    def plain_step(self, step, model, optimizer, batch):
        def closure():
            return fresh_gradient(optimizer, self.compute_loss(model, batch))

        closure()
        optimizer.step(closure)


class SamByHook(SamByClosure):
    @hookimpl
    def optimizer_step(self, run):
        run.optimizers[0].step(run.recompute)


class Lbfgs(SamByClosure):
    @hookimpl
    def build_optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=2, history_size=1)

    def plain_step(self, step, model, optimizer, batch):
        optimizer.step(lambda: fresh_gradient(optimizer, self.compute_loss(model, batch)))


class TwoPasses(Algorithm):
    """Two updates on one batch, as PPO makes on a rollout."""

    @hookimpl
    def build_optimizer(self, model):
        return {"policy": torch.optim.SGD(model.parameters(), 0.1, 0.9)}

    @hookimpl
    def train_step(self, run):
        for _ in range(2):
            run.update("policy")

    def plain_step(self, step, model, optimizers, batch):
        for _ in range(2):
            fresh_gradient(optimizers["policy"], self.compute_loss(model, batch))
            optimizers["policy"].step()
