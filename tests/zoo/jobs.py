"""Turns a case into a task and a config, and records what hookloop does with them."""

import copy

import attrs
import torch
from torch import nn

import hookloop
from hookloop import Mean, hookimpl
from zoo import optimizers
from zoo.cases import OBSERVERS, STEERING
from zoo.data import build_data
from zoo.models import anneal, build_model


class Objective:
    """The loss of a case. It owns the parameter that lives outside the model, if there is one."""

    def __init__(self, case):
        self._weighted, self.dtype = case.weighted, getattr(torch, case.dtype)
        self._outside = {}
        if case.outside_parameter:
            self._outside["outside"] = nn.Parameter(torch.ones(1, dtype=self.dtype))

    def parameters(self, model):
        return dict(model.named_parameters()) | self._outside

    def __call__(self, model, batch):
        """Returns the batch's mean loss, and its weight."""
        outputs = model(batch["x"])[:, 0] * self._outside.get("outside", 1)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        errors = (outputs - batch["y"].to(outputs.dtype)).square()
        weights = batch["weight"] if self._weighted else torch.ones_like(batch["weight"])
        return (errors * weights).sum() / weights.sum(), weights.sum()


class Task:
    """The data, model and loss of a case."""

    def __init__(self, case):
        self.case, self.objective = case, Objective(case)

    @hookimpl
    def build_dataset(self, run, split):
        size, noise = (self.case.samples, 0.1) if split == "train" else (5, 0)
        where = {"rank": run.rank, "ranks": run.world_size}
        data = build_data(self.case.data, size, self.objective.dtype, noise=noise, **where)
        return None if split == "test" else data

    @hookimpl
    def build_model(self):
        return build_model(self.case.blocks, self.objective.dtype)

    @hookimpl
    def compute_loss(self, model, batch):
        loss, weight = self.objective(model, batch)
        return Mean(loss, weight) if self.case.weighted else loss

    @hookimpl
    def on_step_end(self, run):
        anneal(run.model)


class TaskWithOptimizers(Task):
    """Builds the optimizers and schedulers that the config does not describe."""

    @hookimpl
    def build_optimizer(self, model):
        parameters = self.objective.parameters(model)
        return optimizers.build_optimizers(self.case.optimizer, self.case.options, parameters)

    @hookimpl
    def build_scheduler(self, optimizer):
        return optimizers.build_scheduler(self.case.scheduler, optimizer)


def whole(tensors):
    """Copies of a mapping's values, with shards joined. Every rank must call it."""

    def copied(value):
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        return getattr(value.detach(), "full_tensor", value.detach)().clone()

    return {name: copied(value) for name, value in tensors.items()}


@attrs.define
class Step:
    """What one rank saw of one step."""

    epoch: int
    batches: list = attrs.Factory(list)
    """Each batch, with the seed of its forward pass."""
    evaluations: list = attrs.Factory(list)
    """The loss and the clipped gradients: once, or once for each call of a closure."""
    lr_scale: float = 1.0
    fused: bool = False
    before: dict = attrs.Factory(dict)
    """The parameters before the update."""
    after: dict = attrs.Factory(dict)
    """The parameters and buffers after it."""


class Recorder:
    """Owns the record of a launch: the buffers that it began with, and its steps."""

    observer = True

    def __init__(self):
        self.first_buffers, self.steps = {}, []

    @hookimpl
    def on_train_start(self, run):
        self.first_buffers = whole(dict(run.model.named_buffers()))

        def watch_closure(optimizer, arguments, keywords):
            closure = keywords.get("closure") or arguments[1]
            return (optimizer, lambda: self._note_gradients(run, closure())), {}

        if isinstance(run.optimizers[0], torch.optim.LBFGS):
            run.optimizers[0].register_step_pre_hook(watch_closure)

    @hookimpl
    def on_step_start(self, run):
        self.steps.append(Step(run.epoch))

    @hookimpl
    def on_batch_start(self, run, batch):
        self.steps[-1].batches.append((whole(batch), run.batch_seed))

    @hookimpl(wrapper=True)
    def optimizer_step(self, run):
        step, optimizer = self.steps[-1], run.optimizers[0]
        step.before, step.lr_scale = whole(parameters_of(run)), run.lr_scale
        step.fused = bool(optimizer.defaults.get("fused"))
        if not isinstance(optimizer, torch.optim.LBFGS):
            self._note_gradients(run, run.loss)
        return (yield)

    @hookimpl
    def on_step_end(self, run):
        self.steps[-1].after = whole(parameters_of(run) | dict(run.model.named_buffers()))

    def _note_gradients(self, run, loss):
        gradients = {name: p.grad for name, p in parameters_of(run).items() if p.grad is not None}
        self.steps[-1].evaluations.append((float(loss), whole(gradients)))
        return loss


def parameters_of(run):
    return run.plugins["task"].objective.parameters(run.model)


class PlantedError(Exception):
    """The exception that stops a case."""


def stopper(case):
    """A plugin that stops the launch at the case's event, from the last rank alone."""

    def stop(self, run):
        if run.step >= case.stop_step and run.rank == run.world_size - 1:
            if case.stop_by == "exception":
                raise PlantedError
            run.pause("the zoo's stop")

    return type("Stopper", (), {"observer": True, case.stop_event: hookimpl(stop)})()


def launch(case, folder, *plugins, extras):
    """Trains a case, with or without the extras that must change no bit of the result."""
    options = ("steps", "clip_norm", "precision", "strategy")
    options += ("accumulate",) if case.data == "loader" else ("batch_size", "micro_batch_size")
    train = {name: getattr(case, name) for name in options}
    config = {
        "run": {"dir": str(folder), "seed": case.seed},
        "train": train | {"device": "cpu", "shard": ["Block"], "timeout": 60},
        "plugins": {name: STEERING[name] for name in case.steering},
    }
    if case.in_config:
        config["optimizer"] = {"use": case.optimizer, "lr": optimizers.RATE, **case.options}
    if case.in_config and case.scheduler:
        config["schedule"] = {"use": f"torch.optim.lr_scheduler:{case.scheduler}"}
        config["schedule"] |= optimizers.scheduler_options(case.scheduler, case.optimizer)
    if extras or {"plateau", "early-stop"} & set(case.steering):
        config["eval"] = {"every": case.eval_every}
    if extras:
        recomputed = ["Block"] if case.recompute else []
        config["train"] |= {"activation_checkpointing": recomputed, "workers": case.workers}
        config["train"]["log_every"] = 2
        config["plugins"] |= {name: OBSERVERS[name] for name in case.observers}
        config["plugins"]["checkpoint"] = {"every": case.save_every, "background": case.background}
    task = Task(case) if case.in_config else TaskWithOptimizers(case)
    return hookloop.train(config, task=task, plugins=plugins)


def ending(run):
    """All that must be the same, bit for bit, however the run got to its end."""
    metrics = {name: run.metrics[name] for name in ("val/loss", "count/samples")}
    return whole(run.model.state_dict() | parameters_of(run)) | metrics | {"step": run.step}
