"""Fires `build_rollout`, with the model ready to act."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import torch

from hookloop._config.schema import TrainOptions
from hookloop._data.randomness import Randomness
from hookloop._distributed.wrapping import gathered
from hookloop._loop.forward import autocast
from hookloop._loop.owners import Owners
from hookloop._model.modules import eval_mode
from hookloop._plugins.registry import Hooks


@attrs.frozen(kw_only=True, eq=False)
class Rollout:
    """Owns the conditions under which a task makes a step's samples."""

    _hooks: Hooks
    _owners: Owners
    _options: TrainOptions
    _randomness: Randomness
    _gathers: bool
    """Whether core has sharded the model. A plugin's own sharding is left as it is."""

    def __call__(self, size: int) -> Any:
        own, randomness, model = self._owners, self._randomness, self._owners.setup.model
        assert model is not None
        own.activity.enter("data")
        whole: AbstractContextManager[None] = gathered(model) if self._gathers else nullcontext()
        precision = autocast(self._options.precision, own.setup.device)
        with whole, eval_mode(model), torch.no_grad(), precision:
            randomness.set(randomness.seed_at("rollout", own.position.step, own.topology.data_rank))
            return self._hooks.build_rollout(model=model, size=size)
