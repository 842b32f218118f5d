"""Fires the build hooks, and connects what they return into a loop.

This is the one place that knows every owner. Each is whole once it is made, and is given only the
others that it uses.
"""

import functools
from collections.abc import Callable, Mapping

import attrs
import torch
from torch import nn

from hookloop._checkpoints.attributes import EpochAttributes
from hookloop._checkpoints.form_table import FormTable
from hookloop._checkpoints.model import ModelState
from hookloop._checkpoints.optimizers import OptimizerState
from hookloop._checkpoints.outside import OutsideParameters
from hookloop._checkpoints.plugins import PluginStates
from hookloop._checkpoints.state import RunState
from hookloop._data.feed import Feed
from hookloop._data.randomness import Randomness
from hookloop._data.source import Source
from hookloop._data.splits import build_sources
from hookloop._distributed.reduction import Reduction, reduction_for
from hookloop._distributed.wrapping import shards_model
from hookloop._launch.changes import maths_of
from hookloop._launch.defaults import LoopDefaults
from hookloop._launch.dry_pass import DryPass
from hookloop._launch.recipe import Recipe
from hookloop._launch.shared_folder import SharedFolder
from hookloop._loop.batches import Batches
from hookloop._loop.closure import Closure
from hookloop._loop.evaluation import Evaluator
from hookloop._loop.events import Events, places_to_seed
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.length_check import LengthCheck
from hookloop._loop.loop import Loop
from hookloop._loop.owners import Owners
from hookloop._loop.rescue import Rescue
from hookloop._loop.row_writer import RowWriter
from hookloop._loop.run import Run
from hookloop._loop.saver import Saver
from hookloop._loop.sharded_calls import ShardedCalls, collective_modules
from hookloop._loop.step import Step
from hookloop._loop.transaction import Transaction
from hookloop._model.buffers import Buffers
from hookloop._model.build import build_model
from hookloop._model.modules import of_classes, require_module
from hookloop._model.recomputation import RecomputedForward
from hookloop._optim.checks import checked_optimizers, checked_scheduler, may_draw, needs_closure
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.rates import Rates
from hookloop._optim.scheduling import Schedule
from hookloop._optim.update import Update
from hookloop._plugins.registry import Hooks


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """Owns the built pieces that a launch drives or closes. Nothing in the loop sees it."""

    model: nn.Module
    feeds: Mapping[str, Feed]
    events: Events
    batches: Batches
    forward: Forward
    update: Update
    footprint: Footprint
    attributes: EpochAttributes
    evaluator: Evaluator


@attrs.frozen(kw_only=True, eq=False)
class Builder:
    """Owns the order in which a launch's pieces are built."""

    _recipe: Recipe
    _owners: Owners
    _run: Run
    _hooks: Hooks
    _randomness: Randomness
    _saves: bool
    """Whether this launch will store checkpoints."""
    _at_end: Callable[[Callable[[], object]], None]
    """Takes a clean-up that must run when the launch ends."""

    def job(self) -> Job:
        """Builds the data, the model and the optimizers, in that order."""
        own, hooks, options = self._owners, self._hooks, self._recipe.config.train
        randomness, device = self._randomness, own.setup.device
        sources = self._sources()
        model = self._model()
        dry_pass = self._dry_pass(model, sources["train"])
        dry_pass.before_wrapping()
        wrapped = require_module(hooks.parallelize(model=model), "parallelize")
        reduction = reduction_for(wrapped, model, own.topology, device)
        if own.topology.size > 1 and (modules := collective_modules(wrapped)):
            guards = self._recipe.registry.guards
            self._at_end(ShardedCalls(modules, own.topology, guards, own.activity).close)
        if options.compile:
            wrapped = require_module(torch.compile(wrapped), "torch.compile")
        built = dry_pass.if_needed_by(lambda: hooks.build_optimizer(model=model))
        optimizers = checked_optimizers(built, own.topology.size)
        own.setup.optimizers = optimizers

        lock_step = reduction is not None and reduction.lock_step
        is_wrapped = self._recipe.registry.may_steer("fetch_batch")
        feeds = {
            split: Feed(
                split, source, device, own.topology, lock_step=lock_step, is_wrapped=is_wrapped
            )
            for split, source in sources.items()
        }
        for feed in feeds.values():
            self._at_end(feed.close)
        seeded = places_to_seed(
            self._recipe.registry, optimizers_draw=any(map(may_draw, optimizers))
        )
        events = Events(hooks, seeded, randomness, own.position, own.activity)
        update = self._update(model, events, reduction)
        own.setup.update = update.result
        needing_closure = list(filter(needs_closure, optimizers))
        batches = Batches(
            hooks,
            randomness,
            own.position,
            own.activity,
            own.metrics,
            own.topology,
            keep=bool(needing_closure),
        )
        forward = Forward(
            wrapped, Buffers(model), options.precision, device, hooks, randomness, own.metrics
        )
        footprint = Footprint(model, optimizers, self._recipe.registry, enabled=self._rescues)
        evaluator = Evaluator(
            model=model,
            feeds=feeds,
            batches=batches,
            forward=forward,
            events=events,
            randomness=randomness,
            position=own.position,
            requests=own.requests,
            activity=own.activity,
            metrics=own.metrics,
            rows=own.rows,
            footprint=footprint,
        )
        closure = Closure(
            batches=batches,
            forward=forward,
            gradients=update.gradients,
            clip_norm=options.clip_norm,
            metrics=own.metrics,
            position=own.position,
        )
        defaults = LoopDefaults(
            feeds=feeds,
            evaluator=evaluator,
            closure=closure,
            needing_closure=needing_closure,
            events=events,
            activity=own.activity,
            topology=own.topology,
        )
        self._at_end(self._recipe.registry.add_defaults(defaults))
        return Job(
            model=model,
            feeds=feeds,
            events=events,
            batches=batches,
            forward=forward,
            update=update,
            footprint=footprint,
            attributes=self._attributes(model, sources["train"]),
            evaluator=evaluator,
        )

    @property
    def _rescues(self) -> bool:
        """A save needs every rank, and no collective may follow a failure."""
        return self._saves and self._owners.topology.size == 1

    @property
    def _plugins(self) -> dict[str, object]:
        return {plugin.name: plugin.instance for plugin in self._recipe.registry.plugins}

    def _attributes(self, model: nn.Module, source: Source) -> EpochAttributes:
        registry = self._recipe.registry
        if not registry.may_steer("on_epoch_start", "on_epoch_end"):
            return EpochAttributes({}, watch=False)
        steering = (plugin for plugin in registry.plugins if not plugin.observes)
        stateless = {plugin.name: plugin.instance for plugin in steering if not plugin.has_state}
        return EpochAttributes(
            {**stateless, "model": model, "data": source.data}, watch=self._saves
        )

    def _sources(self) -> dict[str, Source]:
        own, recipe = self._owners, self._recipe
        self._randomness.seed_for_building()
        pin = own.setup.device.type == "cuda"
        stateful = [plugin.instance for plugin in recipe.registry.plugins if plugin.has_state]
        sources = build_sources(
            self._hooks,
            recipe.config,
            own.topology,
            pin_memory=pin,
            resumable=self._saves,
            stateful=stateful,
        )
        own.position.count_steps(own.topology.gather(sources["train"].steps_left({})))
        if not recipe.registry.replaces("build_scheduler"):
            recipe.schedule.check_total(own.position.total_steps)
        return sources

    def _model(self) -> nn.Module:
        own, options = self._owners, self._recipe.config.train
        own.activity.enter("setup")
        self._randomness.seed_for_building()
        device = None if shards_model(options, own.topology) else own.setup.device
        own.setup.model = model = build_model(self._hooks.build_model, options, device)
        classes = options.activation_checkpointing
        for module in of_classes(model, classes, "train.activation_checkpointing"):
            self._at_end(RecomputedForward(module, own.metrics.muted).remove)
        return model

    def _dry_pass(self, model: nn.Module, source: Source) -> DryPass:
        return DryPass(
            model=model,
            source=source,
            options=self._recipe.config.train,
            hooks=self._recipe.registry.bind(self._run, observers=False),
            registry=self._recipe.registry,
            owners=self._owners,
            randomness=self._randomness,
        )

    def _update(self, model: nn.Module, events: Events, reduction: Reduction | None) -> Update:
        own, hooks, optimizers = self._owners, self._hooks, self._owners.setup.optimizers
        speaks, schedules = own.topology.rank == 0, []
        for optimizer in optimizers:
            scheduler = hooks.build_scheduler(optimizer=optimizer)
            scheduler = checked_scheduler(scheduler, own.position.total_steps)
            schedules.append(Schedule(optimizer, scheduler, speaks=speaks))
        mistakes = Mistakes(model, optimizers, self._plugins, speaks=speaks)
        self._at_end(mistakes.close)
        return Update(
            model,
            optimizers,
            Rates(schedules),
            self._recipe.config.train,
            backward=hooks.backward,
            optimizer_step=functools.partial(events.fire, "optimizer_step"),
            plugins_steer=self._recipe.registry.may_steer("on_gradients"),
            mistakes=mistakes,
            reduction=reduction,
            metrics=own.metrics,
            topology=own.topology,
            device=own.setup.device,
        )

    def state(self, job: Job) -> RunState:
        own, recipe, feed = self._owners, self._recipe, job.feeds["train"]
        maths = maths_of(recipe, with_defaults=False) | feed.source.fixed_facts()
        if feed.source.shards_itself:
            maths["the ranks, over which the data shards itself"] = own.topology.data_size
        outside, schedules = OutsideParameters(self._plugins), job.update.rates.schedules
        return RunState(
            position=own.position,
            requests=own.requests,
            metrics=own.metrics,
            rows=own.rows,
            update=job.update,
            feed=feed,
            data=feed.source.data,
            plugins=PluginStates(recipe.registry, job.model),
            attributes=job.attributes,
            model=ModelState(job.model),
            optimizers=[OptimizerState(job.model, schedule, outside) for schedule in schedules],
            forms=FormTable(own.setup.device, speaks=own.topology.rank == 0),
            config=recipe.config.to_dict(),
            maths=maths,
            world_size=own.topology.size,
        )

    def loop(self, job: Job, state: RunState | None, folder: SharedFolder) -> tuple[Loop, Rescue]:
        own, feed = self._owners, job.feeds["train"]
        position, requests, activity = own.position, own.requests, own.activity
        stored = state if self._saves else None
        saver = Saver(
            stored,
            self._hooks,
            position,
            requests,
            own.rows,
            activity,
            own.topology,
            registry=self._recipe.registry,
            prepare_folder=folder.prepare_for_save,
        )
        transaction = Transaction(
            position=position,
            requests=requests,
            metrics=own.metrics,
            rows=own.rows,
            feed=feed,
            batches=job.batches,
            update=job.update,
            footprint=job.footprint,
        )
        step = Step(
            feed=feed,
            batches=job.batches,
            forward=job.forward,
            update=job.update,
            events=job.events,
            requests=requests,
            position=position,
            activity=activity,
            footprint=job.footprint,
        )
        row_writer = RowWriter(
            append=folder.write_row,
            metrics=own.metrics,
            rows=own.rows,
            rates=job.update.rates,
            mistakes=job.update.mistakes,
            events=job.events,
            position=position,
            activity=activity,
        )
        loop = Loop(
            config=self._recipe.config,
            position=position,
            requests=requests,
            feed=feed,
            events=job.events,
            transaction=transaction,
            step=step,
            evaluator=job.evaluator,
            row_writer=row_writer,
            length_check=self._length_check(),
            saver=saver,
            attributes=job.attributes,
        )
        rescue = Rescue(
            enabled=self._rescues,
            model=job.model,
            registry=self._recipe.registry,
            position=position,
            requests=requests,
            activity=activity,
            transaction=transaction,
            footprint=job.footprint,
            saver=saver,
        )
        return loop, rescue

    def _length_check(self) -> LengthCheck:
        own, recipe = self._owners, self._recipe
        plugin_schedules = recipe.registry.replaces("build_scheduler")
        shapes = plugin_schedules or recipe.schedule.follows_total
        return LengthCheck(own.position, shapes_schedule=shapes, speaks=own.topology.rank == 0)
