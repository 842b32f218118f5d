"""Connects a built job to the state that is saved, and to the training loop.

Each piece is whole once it is made, and is given only the owners that it uses.
"""

from collections.abc import Callable

import attrs

from hookloop._checkpoints.form_table import FormTable
from hookloop._checkpoints.frozen import FrozenWeights
from hookloop._checkpoints.gradients import KeptGradients
from hookloop._checkpoints.model import ModelState
from hookloop._checkpoints.optimizers import OptimizerState
from hookloop._checkpoints.outside import OutsideParameters
from hookloop._checkpoints.plugins import PluginStates
from hookloop._checkpoints.state import RunState
from hookloop._data.randomness import Randomness
from hookloop._data.rollouts import Rollouts
from hookloop._launch.build import Job
from hookloop._launch.changes import maths_of
from hookloop._launch.recipe import Recipe
from hookloop._launch.shared_folder import SharedFolder
from hookloop._loop.closure import Closure
from hookloop._loop.length_check import LengthCheck
from hookloop._loop.loop import Loop
from hookloop._loop.manual_step import ManualStep
from hookloop._loop.owners import Owners
from hookloop._loop.prefetch import Prefetch
from hookloop._loop.quiet_steps import HOOKS_AFTER_TALLY, QuietSteps
from hookloop._loop.rescue import Rescue
from hookloop._loop.retried_update import RetriedUpdate
from hookloop._loop.row_writer import RowWriter
from hookloop._loop.saver import Saver
from hookloop._loop.step import Step
from hookloop._loop.step_batches import StepBatches
from hookloop._loop.token_budget import TokenBudget
from hookloop._loop.train_step import TrainStep
from hookloop._loop.transaction import Transaction
from hookloop._model.buffers import Buffers
from hookloop._optim.manual import ManualGradients
from hookloop._optim.stepping import takes_closure


@attrs.frozen(kw_only=True, eq=False)
class Wiring:
    """Owns the order in which the training loop's pieces are connected."""

    _job: Job
    _recipe: Recipe
    _owners: Owners
    _randomness: Randomness
    _saves: bool
    """Whether this launch will store checkpoints."""
    _at_end: Callable[[Callable[[], object]], None]
    """Takes a clean-up that must run when the launch ends."""

    def state(self) -> RunState:
        job, own, recipe = self._job, self._owners, self._recipe
        feed = job.feeds["train"]
        maths = maths_of(recipe, with_defaults=False) | feed.source.fixed_facts()
        if feed.source.shards_itself:
            maths["the ranks, over which the data shards itself"] = own.topology.data_size
        own.setup.note_maths(maths)
        outside, schedules = (
            OutsideParameters(recipe.registry.instances),
            job.updates.rates.schedules,
        )
        frozen = FrozenWeights(job.model, own.topology, save_frozen=recipe.config.train.save_frozen)
        return RunState(
            position=own.position,
            requests=own.requests,
            metrics=own.metrics,
            rows=own.rows,
            update=job.updates,
            feed=feed,
            sampling=job.sampling,
            data=feed.source.data,
            plugins=PluginStates(recipe.registry, job.model),
            attributes=job.attributes,
            held=job.held,
            auto_size=job.auto_size,
            model=ModelState(job.model, frozen),
            optimizers=[OptimizerState(job.model, schedule, outside) for schedule in schedules],
            gradients=KeptGradients(job.model) if recipe.registry.optimizes_manually else None,
            modes=job.modes,
            forms=FormTable(own.setup.device, speaks=own.topology.rank == 0),
            config=recipe.config.to_dict(),
            maths=maths,
            world_size=own.topology.size,
        )

    def loop(self, state: RunState | None, folder: SharedFolder) -> tuple[Loop, Rescue]:
        job, own, feed = self._job, self._owners, self._job.feeds["train"]
        position, requests, activity = own.position, own.requests, own.activity
        stored = state if self._saves else None
        saver = Saver(
            stored,
            job.events.hooks,
            position,
            requests,
            own.rows,
            activity,
            own.topology,
            registry=self._recipe.registry,
            prepare_folder=folder.prepare_for_save,
        )
        batches = self._step_batches()
        transaction = Transaction(
            position=position,
            requests=requests,
            metrics=own.metrics,
            rows=own.rows,
            feed=feed,
            batches=batches,
            updates=job.updates,
            footprint=job.footprint,
        )
        row_writer = RowWriter(
            append=folder.write_row,
            metrics=own.metrics,
            rows=own.rows,
            rates=job.updates.rates,
            mistakes=job.updates.mistakes,
            events=job.events,
            position=position,
            activity=activity,
            auto_size=job.auto_size,
        )
        loop = Loop(
            config=self._recipe.config,
            position=position,
            requests=requests,
            quiet_steps=self._quiet_steps(),
            feed=feed,
            events=job.events,
            transaction=transaction,
            sampling=job.sampling,
            train_step=self._train_step(batches),
            rates=job.updates.rates,
            modes=job.modes,
            evaluator=job.evaluator,
            row_writer=row_writer,
            length_check=self._length_check(),
            saver=saver,
            attributes=job.attributes,
            held=job.held,
        )
        rescue = Rescue(
            enabled=job.footprint.enabled,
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

    def _step_batches(self) -> StepBatches:
        job, own, registry = self._job, self._owners, self._recipe.registry
        return StepBatches(
            job.batches,
            job.feeds["train"],
            job.events,
            own.activity,
            own.metrics,
            job.updates.deferral,
            own.topology.data_rank,
            several_updates=registry.may_steer("train_step"),
            recomputes=registry.may_steer("optimizer_step")
            or any(map(takes_closure, own.setup.optimizers)),
        )

    def _train_step(self, batches: StepBatches) -> TrainStep:
        job, own, registry = self._job, self._owners, self._recipe.registry
        closure = Closure(
            batches=batches,
            forward=job.forward,
            updates=job.updates,
            randomness=self._randomness,
            metrics=own.metrics,
            position=own.position,
            auto_size=job.auto_size,
        )
        step = Step(
            batches=batches,
            forward=job.forward,
            updates=job.updates,
            events=job.events,
            requests=own.requests,
            position=own.position,
            activity=own.activity,
            footprint=job.footprint,
            budget=TokenBudget(own.position, own.metrics, own.topology, job.updates.result),
            closure=closure,
            prefetch=self._prefetch(),
            retried=self._retried_update(batches),
        )
        source = job.feeds["train"].source
        train_step = TrainStep(
            is_implemented=bool(registry.implementers("train_step")),
            rollouts=source if isinstance(source, Rollouts) else None,
            step=step,
            manual=self._manual_step(batches) if registry.optimizes_manually else None,
            closure=closure,
            events=job.events,
            requests=own.requests,
            activity=own.activity,
            metrics=own.metrics,
            guards=registry.guards,
        )
        own.setup.begin_training(train_step)
        self._at_end(own.setup.end_training)
        return train_step

    def _manual_step(self, batches: StepBatches) -> ManualStep:
        job, own, hooks = self._job, self._owners, self._job.events.hooks
        if plugins := self._recipe.registry.implementers("train_step"):
            raise plugins[0].error("train_step has no place in manual optimization. Remove it.")
        gradients = ManualGradients(
            job.updates, lambda loss: hooks.backward(loss=loss), job.reduction, own.topology
        )
        return ManualStep(
            batches=batches,
            forward=job.forward,
            gradients=gradients,
            updates=job.updates,
            events=job.events,
            randomness=self._randomness,
            requests=own.requests,
            position=own.position,
            activity=own.activity,
            metrics=own.metrics,
            footprint=job.footprint,
            device=own.setup.device,
        )

    def _quiet_steps(self) -> QuietSteps | None:
        job, own, registry = self._job, self._owners, self._recipe.registry
        if job.reduction is None or any(map(registry.implementers, HOOKS_AFTER_TALLY)):
            return None
        tally = job.reduction.tally
        self._at_end(lambda: tally.carry(None))
        return QuietSteps(tally, own.requests, job.feeds["train"], own.setup.optimizers)

    def _prefetch(self) -> Prefetch | None:
        own, recipe, feed = self._owners, self._recipe, self._job.feeds["train"]
        if own.setup.device.type == "cpu" or isinstance(feed.source, Rollouts):
            return None
        return Prefetch(
            feed, recipe.config, recipe.registry, own.position, own.activity, self._randomness
        )

    def _retried_update(self, batches: StepBatches) -> RetriedUpdate | None:
        job = self._job
        if job.auto_size is None:
            return None
        return RetriedUpdate(
            auto_size=job.auto_size,
            feed=job.feeds["train"],
            batches=batches,
            buffers=Buffers(job.model),
        )

    def _length_check(self) -> LengthCheck:
        own, recipe = self._owners, self._recipe
        plugin_schedules = recipe.registry.replaces("build_scheduler")
        shapes = plugin_schedules or recipe.schedule.follows_total
        return LengthCheck(own.position, shapes_schedule=shapes, speaks=own.topology.rank == 0)
