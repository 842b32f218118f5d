"""Fires the hooks that give the data, and makes a feed of each split."""

from collections.abc import Mapping

import attrs
from torch import nn

from hookloop._data.feed import Feed
from hookloop._data.indexed import Indexed
from hookloop._data.ramp import ramp_of
from hookloop._data.randomness import Randomness
from hookloop._data.source import Source
from hookloop._data.splits import build_sources
from hookloop._data.staleness import StalenessCheck
from hookloop._distributed.wrapping import shards_model
from hookloop._launch.recipe import Recipe
from hookloop._loop.owners import Owners
from hookloop._loop.rollout import Rollout
from hookloop._loop.sampling import Sampling, count_steps
from hookloop._plugins.registry import Hooks
from hookloop.kit._devices import can_pin


@attrs.frozen(eq=False)
class DataBuilder:
    """Owns the choice of a source for each split. The feeds follow once the model is wrapped."""

    _recipe: Recipe
    _owners: Owners
    _hooks: Hooks
    _randomness: Randomness

    def sources(self, *, resumable: bool) -> dict[str, Source]:
        own, recipe = self._owners, self._recipe
        self._randomness.seed_for_building()
        stateful = [plugin.instance for plugin in recipe.registry.plugins if plugin.has_state]
        rollout = self._rollout()
        sources = build_sources(
            self._hooks,
            recipe.config,
            own.topology,
            pin_memory=can_pin(own.setup.device),
            resumable=resumable,
            stateful=stateful,
            roll_out=rollout,
            datasets=recipe.purpose.datasets(self._hooks, has_rollouts=rollout is not None),
            ramp=ramp_of(recipe.config.train, lambda: own.position.step),
            has_sampler=bool(recipe.registry.implementers("build_sampler")),
        )
        if isinstance(source := sources["train"], Indexed):
            count_steps(own.position, source.batching, len(source.data))
        else:
            own.position.count_steps(own.topology.gather(source.steps_left({})))
        if recipe.purpose.trains and not recipe.registry.replaces("build_scheduler"):
            recipe.schedule.check_total(recipe.schedule.clock(own.position))
        return sources

    def _rollout(self) -> Rollout | None:
        own, registry, options = self._owners, self._recipe.registry, self._recipe.config.train
        if not registry.replaces("build_rollout"):
            return None
        return Rollout(
            hooks=self._hooks,
            owners=own,
            options=options,
            randomness=self._randomness,
            gathers=shards_model(options, own.topology) and not registry.replaces("parallelize"),
        )

    def sampling(self, feed: Feed) -> Sampling | None:
        own, recipe, registry = self._owners, self._recipe, self._recipe.registry
        if not (plugins := registry.implementers("build_sampler")) or not recipe.purpose.trains:
            return None
        sampling = Sampling(self._hooks, feed, own.position, own.topology, self._randomness)
        is_needed = recipe.schedule.fixes_total or registry.may_steer(
            "build_scheduler", "on_train_start"
        )
        if is_needed and recipe.config.train.epochs is not None:
            sampling.foresee_length([plugin.instance for plugin in plugins if plugin.has_state])
        return sampling

    def feeds(
        self, sources: Mapping[str, Source], model: nn.Module, *, lock_step: bool
    ) -> dict[str, Feed]:
        own, is_wrapped = self._owners, self._recipe.registry.may_steer("fetch_batch")
        feeds = {}
        for split, source in sources.items():
            reads_ahead = split == "train" and source.shards_itself
            feeds[split] = Feed(
                split,
                source,
                own.setup.device,
                own.topology,
                lock_step=lock_step,
                is_wrapped=is_wrapped,
                staleness=StalenessCheck(model) if reads_ahead else None,
            )
        return feeds
