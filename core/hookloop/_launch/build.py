"""Fires the build hooks, and makes of what they return the pieces that run forward passes."""

from collections.abc import Callable, Mapping

import attrs
from torch import nn

from hookloop._checkpoints.attributes import EpochAttributes
from hookloop._checkpoints.held import HeldObjects
from hookloop._config.schema import CompileOptions
from hookloop._data.feed import Feed
from hookloop._data.randomness import Randomness
from hookloop._data.source import Source
from hookloop._distributed.reduction import Reduction, reduction_for
from hookloop._distributed.sparse import refuse_sharded_sparse
from hookloop._distributed.wrapping import shards_model
from hookloop._launch.build_auto_size import build_auto_size
from hookloop._launch.build_data import DataBuilder
from hookloop._launch.build_updates import build_updates
from hookloop._launch.defaults import LoopDefaults
from hookloop._launch.dry_pass import DryPass
from hookloop._launch.recipe import Recipe
from hookloop._launch.tf32 import hint_at_tf32, set_tf32
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.batches import Batches
from hookloop._loop.evaluation import Evaluator
from hookloop._loop.events import Events, places_to_seed
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.owners import Owners
from hookloop._loop.prediction import Predictor
from hookloop._loop.run import Run
from hookloop._loop.sampling import Sampling
from hookloop._loop.sharded_calls import ShardedCalls, collective_modules
from hookloop._model import cuda_graphs
from hookloop._model.buffers import Buffers
from hookloop._model.build import build_model
from hookloop._model.compiling import CompiledForward, compiled
from hookloop._model.modules import of_classes, require_module
from hookloop._model.recomputation import RecomputedForward
from hookloop._optim.checks import (
    checked_optimizers,
    may_use_randomness,
)
from hookloop._optim.modes import OptimizerModes
from hookloop._optim.rates import Rates
from hookloop._optim.stepping import ClosureStepper, takes_closure
from hookloop._optim.updates import Updates
from hookloop._plugins.registry import Hooks


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """Owns the built pieces that a launch drives or closes. Nothing in the loop sees it."""

    model: nn.Module
    feeds: Mapping[str, Feed]
    events: Events
    batches: Batches
    sampling: Sampling | None
    forward: Forward
    updates: Updates
    reduction: Reduction | None
    modes: OptimizerModes
    footprint: Footprint
    attributes: EpochAttributes
    held: HeldObjects
    evaluator: Evaluator
    predictor: Predictor | None
    auto_size: AutoSize | None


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
        registry, randomness, device = self._recipe.registry, self._randomness, own.setup.device
        if options.tf32 is not None:
            self._at_end(set_tf32(options.tf32))
        data = DataBuilder(self._recipe, own, hooks, randomness)
        sources = data.sources(resumable=self._saves)
        model = self._model()
        dry_pass = self._dry_pass(model, sources["train"])
        dry_pass.before_wrapping()
        wrapped = require_module(hooks.parallelize(model=model), "parallelize")
        if self._recipe.purpose.trains:
            refuse_sharded_sparse(model)
        reduction = reduction_for(
            wrapped, model, own.topology, device, sees_each_batch=registry.sees_each_batch
        )
        if own.topology.size > 1 and (modules := collective_modules(wrapped)):
            guards = registry.guards
            self._at_end(ShardedCalls(modules, own.topology, guards, own.activity).close)
        if options.compile and not self._compiling.blocks:
            wrapped = compiled(wrapped, model, self._compiling)
        optimizers, named = self._recipe.purpose.for_training(
            "an optimizer",
            lambda: checked_optimizers(
                dry_pass.if_needed_by(lambda: hooks.build_optimizer(model=model))
            ),
        ) or ((), {})
        own.setup.note_optimizers(optimizers, named)
        manual = registry.optimizes_manually
        if named and not manual:
            self._refuse_unmarked("train_step", "or the named optimizers all step together")

        lock_step = reduction is not None and (reduction.lock_step or manual)
        feeds = data.feeds(sources, model, lock_step=lock_step)
        auto_size = build_auto_size(self._recipe, own, hooks, wrapped, feeds, lock_step=lock_step)
        for feed in feeds.values():
            self._at_end(feed.close)
        seeded = places_to_seed(registry, optimizers_draw=any(map(may_use_randomness, optimizers)))
        events = Events(hooks, seeded, randomness, own.position, own.activity)
        sampling = data.sampling(feeds["train"])
        updates = build_updates(self._recipe, own, model, events, reduction)
        self._at_end(updates.mistakes.close)
        batches = Batches(hooks, randomness, own.position, own.activity, own.metrics, own.topology)
        forward = Forward(
            *(wrapped, Buffers(model), options.precision, device, hooks, randomness, own.metrics),
            needs_loss=not manual,
            graphs=self._cuda_graphs(model),
        )
        # A save needs every rank, and no collective may follow a failure.
        rescues = self._saves and own.topology.size == 1
        footprint = Footprint(model, optimizers, registry, enabled=rescues)
        modes = OptimizerModes(optimizers)
        evaluator = Evaluator(
            model=model,
            modes=modes,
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
            auto_size=auto_size,
        )
        predictor = self._predictor(model, feeds.get("predict"), batches, forward, auto_size)
        defaults = LoopDefaults(
            feeds=feeds,
            evaluator=predictor or evaluator,
            with_closure={each: ClosureStepper(each) for each in optimizers if takes_closure(each)},
            events=events,
            activity=own.activity,
            topology=own.topology,
        )
        self._at_end(registry.add_defaults(defaults))
        self._at_end(registry.speed_up(hooks, self._run))
        return Job(
            model=model,
            feeds=feeds,
            events=events,
            batches=batches,
            sampling=sampling,
            forward=forward,
            updates=updates,
            reduction=reduction,
            modes=modes,
            footprint=footprint,
            attributes=self._attributes(model, sources["train"]),
            held=self._held(model, sources, updates.rates),
            evaluator=evaluator,
            predictor=predictor,
            auto_size=auto_size,
        )

    def _predictor(
        self,
        model: nn.Module,
        feed: Feed | None,
        batches: Batches,
        forward: Forward,
        auto_size: AutoSize | None,
    ) -> Predictor | None:
        if feed is None:
            return None
        self._refuse_unmarked("predict_batch", "or the model's raw output is returned")
        return Predictor(
            model=model,
            feed=feed,
            batches=batches,
            forward=forward,
            hooks=self._recipe.registry.bind(self._run, observers=False),
            activity=self._owners.activity,
            metrics=self._owners.metrics,
            topology=self._owners.topology,
            auto_size=auto_size,
        )

    def _model(self) -> nn.Module:
        own, options = self._owners, self._recipe.config.train
        own.activity.enter("setup")
        self._randomness.seed_for_building()
        device = None if shards_model(options, own.topology) else own.setup.device
        model = build_model(self._hooks.build_model, options, device)
        own.setup.note_model(model)
        classes = options.activation_checkpointing
        for module in of_classes(model, classes, "train.activation_checkpointing"):
            recomputed = RecomputedForward(module, own.metrics.muted, self._randomness.undo_point)
            self._at_end(recomputed.remove)
        for module in of_classes(model, self._compiling.blocks, "train.compile.blocks"):
            self._at_end(CompiledForward(module, self._compiling, self._in_batch).remove)
        if own.topology.rank == 0 and self._recipe.purpose.trains:
            hint_at_tf32(options, model, own.setup.device)
        return model

    @property
    def _compiling(self) -> CompileOptions:
        chosen = self._recipe.config.train.compile
        return chosen if isinstance(chosen, CompileOptions) else CompileOptions()

    def _cuda_graphs(self, model: nn.Module) -> cuda_graphs.CudaGraphs | None:
        if self._compiling.mode not in cuda_graphs.MODES:
            return None
        groups = (group for each in self._owners.setup.optimizers for group in each.param_groups)
        trained = (parameter for group in groups for parameter in group["params"])
        return cuda_graphs.CudaGraphs([*model.parameters(), *trained])

    def _in_batch(self) -> bool:
        return self._owners.activity.phase in ("forward", "evaluation")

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

    def _refuse_unmarked(self, hook: str, otherwise: str) -> None:
        registry = self._recipe.registry
        for plugin in () if registry.replaces(hook) else registry.plugins:
            for method in plugin.methods:
                if method.name == hook and method.options is None:
                    fix = f"Mark it with @hookimpl, {otherwise}."
                    raise plugin.error(f"would never run. {fix}", method)

    def _attributes(self, model: nn.Module, source: Source) -> EpochAttributes:
        registry = self._recipe.registry
        if not registry.may_steer("on_epoch_start", "on_epoch_end"):
            return EpochAttributes({}, watch=False)
        roots = {**self._steering, "model": model, "data": source.data}
        stateful = [plugin.name for plugin in registry.plugins if plugin.has_state]
        return EpochAttributes(roots, stateful=stateful, watch=self._saves)

    def _held(self, model: nn.Module, sources: Mapping[str, Source], rates: Rates) -> HeldObjects:
        own = self._owners
        return HeldObjects(
            self._steering if self._saves else {},
            stateful=[plugin.name for plugin in self._recipe.registry.plugins if plugin.has_state],
            model=model,
            optimizers=own.setup.optimizers,
            schedulers=[schedule.scheduler for schedule in rates.schedules],
            data=[source.contents for source in sources.values()],
            ranks=(own.topology.rank, own.topology.size),
        )

    @property
    def _steering(self) -> dict[str, object]:
        plugins = self._recipe.registry.plugins
        return {plugin.name: plugin.instance for plugin in plugins if not plugin.observes}
