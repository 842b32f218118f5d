"""Fires `build_scheduler`, and makes the updates of the optimizers that have been built."""

import functools
import logging

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hookloop._distributed.reduction import Reduction
from hookloop._launch.recipe import Recipe
from hookloop._launch.task import Task
from hookloop._loop.events import Events
from hookloop._loop.owners import Owners
from hookloop._model.buffers import Buffers
from hookloop._optim.checks import (
    checked_scheduler,
    warn_if_meant_for_epochs,
)
from hookloop._optim.deferral import Deferral
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.rates import Rates
from hookloop._optim.scheduling import Schedule
from hookloop._optim.update import Shared, Update
from hookloop._optim.updates import Updates
from hookloop._plugins.registry import Hooks, Registry

logger = logging.getLogger("hookloop")


def build_updates(
    recipe: Recipe, own: Owners, model: nn.Module, events: Events, reduction: Reduction | None
) -> Updates:
    hooks, optimizers, result = events.hooks, own.setup.optimizers, own.setup.update
    options, steered = recipe.config.train, recipe.registry.may_steer("on_gradients")
    plugins, speaks = recipe.registry.instances, own.topology.rank == 0
    rates = Rates(_schedules(recipe, own, hooks), own.setup.named)
    mistakes = Mistakes(model, optimizers, plugins, lambda: result.is_stepping, speaks=speaks)
    deferral = _deferral(recipe.registry, own, model)
    shared = Shared(
        options=options,
        optimizers=optimizers,
        rates=rates,
        result=result,
        buffers=Buffers(model) if steered or options.skip_nonfinite else None,
        backward=lambda loss: hooks.backward(loss=loss),
        optimizer_step=functools.partial(events.fire, "optimizer_step"),
        plugins_steer=steered,
        mistakes=mistakes,
        reduction=reduction,
        deferral=deferral,
        metrics=own.metrics,
        topology=own.topology,
        device=own.setup.device,
    )
    updates: dict[str | None, Update] = {None: Update(None, optimizers, shared)}
    for name, members in own.setup.named.items():
        updates[name] = Update(name, members, shared)
    if speaks and recipe.purpose.trains and len(own.setup.named) > 1:
        _warn_if_names_go_unused(recipe.registry)
    return Updates(updates, rates, result, mistakes, own.metrics, deferral)


def _deferral(registry: Registry, own: Owners, model: nn.Module) -> Deferral:
    losses = [plugin for plugin in registry.implementers("compute_loss") if not plugin.observes]
    # No repeat undoes what a plugin has done with a batch's gradient.
    is_possible = own.setup.device.type != "cpu" and not registry.sees_each_batch
    return Deferral(model, losses, own.topology, is_possible=is_possible)


def _warn_if_names_go_unused(registry: Registry) -> None:
    losses = [each for each in registry.order("compute_loss") if not each.wrapper]
    asks_for_name = any(
        # A `Task` takes the name whether or not its loss function does.
        "update" in each.argnames and not isinstance(registry.instances[each.plugin_name], Task)
        for each in losses
    )
    if asks_for_name and not (registry.implementers("train_step") or registry.optimizes_manually):
        logger.warning(
            "compute_loss asks for the update's name, which is always None: with no train_step, "
            "the named optimizers all step together on one loss. Implement train_step, and call "
            "run.update(name) in it for each."
        )


def _schedules(recipe: Recipe, own: Owners, hooks: Hooks) -> list[Schedule]:
    clock, speaks = recipe.schedule.clock(own.position), own.topology.rank == 0

    def build(optimizer: Optimizer) -> LRScheduler | None:
        if not (recipe.purpose.trains or recipe.registry.replaces("build_scheduler")):
            return None  # Core's own schedule may need the run's length.
        return checked_scheduler(hooks.build_scheduler(optimizer=optimizer), clock)

    schedules = []
    for optimizer in own.setup.optimizers:
        scheduler = recipe.purpose.for_training("a schedule", functools.partial(build, optimizer))
        schedules.append(Schedule(optimizer, scheduler, clock, speaks=speaks))
    if speaks and recipe.schedule.interval is None:
        warn_if_meant_for_epochs([each.scheduler for each in schedules], own.position)
    if speaks and clock.interval == "epoch" and recipe.registry.implementers("build_rollout"):
        logger.warning(
            "rollouts have no epochs, so the schedule will never advance. Set schedule.interval "
            "to step."
        )
    return schedules
