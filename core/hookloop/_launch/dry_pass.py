"""Shapes lazy modules by a forward pass that does not count, where something needs their shapes.

DDP and FSDP do, and so do optimizers such as Adagrad and Muon. Otherwise the first step shapes
them, as in any loop.
"""

import copy
import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.data import IterableDataset

from hookloop._config.problems import ConfigError
from hookloop._config.schema import TrainOptions
from hookloop._data.nested import to_device
from hookloop._data.randomness import Randomness
from hookloop._data.source import LoadedBatch, Resizable, Source
from hookloop._data.transfer import Transfer
from hookloop._loop.batches import Batch
from hookloop._loop.forward import Forward
from hookloop._loop.owners import Owners
from hookloop._model.buffers import Buffers
from hookloop._model.lazy import lazy_buffers_kept, lazy_modules
from hookloop._model.modules import is_meta, of_classes
from hookloop._plugins.markers import hookimpl
from hookloop._plugins.registry import Hooks, Registry

logger = logging.getLogger("hookloop")

_FIX = "Call the model on a dummy batch in build_model, or give the module its sizes."


@attrs.frozen(kw_only=True, eq=False)
class DryPass:
    """Owns one forward pass over the first batch, with the seed of the run's first batch.

    It leaves no trace in the buffers, the data's order or the metrics, and no observer sees it.
    """

    _model: nn.Module
    _source: Source
    _options: TrainOptions
    _hooks: Hooks
    """The hooks of every plugin but the observers."""
    _registry: Registry
    _owners: Owners
    _randomness: Randomness

    def before_wrapping(self) -> None:
        """Runs the pass if the model's lazy modules cannot wait for the first step."""
        model, options = self._model, self._options
        if not (lazy := lazy_modules(model)):
            return
        if is_meta(model):
            name = next(iter(lazy))
            raise ConfigError(f"train.meta_init: the module '{name}' is lazy. Give it its sizes.")
        # A recomputation would not repeat the draws that shaping makes, and so get other dropout.
        names = options.activation_checkpointing
        recomputed = of_classes(model, names, "train.activation_checkpointing")
        may_retry = options.micro_batch_size == "auto"  # A retry cannot unshape a module.
        if self._owners.topology.size > 1 or may_retry or any(map(lazy_modules, recomputed)):
            self._run()
        if self._owners.topology.size > 1 and (left := lazy_modules(model)):
            raise ConfigError(
                f"the first batch does not reach the lazy module '{next(iter(left))}', and "
                f"several ranks cannot share weights that have no shape. {_FIX}"
            )

    def if_needed_by(self, build: Callable[[], object]) -> object:
        """Calls `build`, and if that fails on a lazy model, once more after the pass."""
        try:
            return build()
        except (ValueError, RuntimeError, ConfigError):
            if not lazy_modules(self._model):
                raise
        self._run()
        return build()

    def _run(self) -> None:
        own, randomness, device = self._owners, self._randomness, self._owners.setup.device
        hooks, model = self._hooks, self._model.to(device)
        precision = self._options.precision
        forward = Forward(model, Buffers(model), precision, device, hooks, randomness, own.metrics)
        seed = randomness.seed_at("train", 0, 0, 0)
        with randomness.preserved(), own.metrics.muted(), lazy_buffers_kept(model):
            # A plugin that wraps `fetch_batch` may change the batch's shape.
            stop_serving = self._registry.add_defaults(_OneBatch(self._first_batch()))
            data = hooks.fetch_batch(split="train")
            stop_serving()
            try:
                forward.without_trace(Batch(data, seed, samples=0))
            except Exception as error:
                error.add_note(f"This pass shapes lazy modules, before on_train_start. {_FIX}")
                raise
        model.zero_grad()

    def _first_batch(self) -> Any:
        """Every rank uses the batch of the first rank that has one, to reach the same modules."""
        topology = self._owners.topology
        source = _stand_in(self._source)
        if self._options.micro_batch_size == "auto" and isinstance(source, Resizable):
            source = copy.copy(source)
            source.resize(2)  # The whole step may not fit, and batch norm needs two samples.
        with closing(source.batches(0, {})) as batches:
            first: LoadedBatch | None = next(batches, None)
        having = topology.gather(first is not None and first.samples != 0)
        if not any(having):
            raise ConfigError("the 'train' data gave no batch, from which to shape lazy modules.")
        mine = first and to_device(first.data, torch.device("cpu"))
        return Transfer(self._owners.setup.device).move(
            topology.broadcast(mine, having.index(True))
        )


@attrs.frozen(eq=False)
class _OneBatch:
    """Owns the batch that `fetch_batch` gives in a dry pass."""

    _batch: Any

    @hookimpl
    def fetch_batch(self) -> Any:
        return self._batch


def _stand_in(source: Source) -> Source:
    """A source that can be read without moving a stream's or a loader's own state."""
    if not source.shards_itself:
        return source
    dataset = getattr(source.data, "dataset", None)
    not_copied = {} if isinstance(dataset, IterableDataset) else {id(dataset): dataset}
    try:
        return copy.deepcopy(source, not_copied)
    except Exception as error:  # whatever the user's objects raise
        logger.warning(
            "lazy modules are shaped by the first batch, and the training data cannot be copied "
            "for that (%s). If it does not start over, training will miss its first batches. %s",
            error,
            _FIX,
        )
        return source
