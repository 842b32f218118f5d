"""Asks `build_sampler` for each epoch's order, and keeps that order for a resume."""

import copy
import logging
import zlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch

from hookloop._config.problems import ConfigError
from hookloop._data.feed import Feed
from hookloop._data.indexed import Indexed
from hookloop._data.randomness import Randomness
from hookloop._data.sampled import Indices, read_indices
from hookloop._data.source import Batching, announce_epoch
from hookloop._distributed.topology import Topology
from hookloop._loop.position import Position
from hookloop._optim.rates import Rates
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")

_NOT_INDEXABLE = (
    "build_sampler needs an indexable dataset, and the training data is a stream or a loader, "
    "which orders itself. Give hookloop the dataset, or return None from build_sampler."
)


def count_steps(position: Position, batching: Batching, samples: int) -> None:
    """Lays the run out for epochs of that many samples."""
    position.count_steps([batching.steps_for(samples)], batching.surplus_steps(samples))


class Sampling:
    """Owns the length of the first epoch's order, by which the run's steps are counted.

    An order may have come from the model, so it is saved and never drawn a second time.
    """

    def __init__(
        self,
        hooks: Hooks,
        feed: Feed,
        position: Position,
        topology: Topology,
        randomness: Randomness,
    ) -> None:
        self._hooks = hooks
        self._feed = feed
        self._position = position
        self._topology = topology
        self._randomness = randomness
        self._first_length: int | None = None
        self._is_foreseen = False

    def foresee_length(self, stateful: Sequence[Any]) -> None:
        """Asks early, for code that needs the run's length before the first epoch begins.

        The `stateful` plugins get their state back afterwards.
        """
        if not isinstance(source := self._feed.source, Indexed):
            return
        states = [copy.deepcopy(plugin.state_dict()) for plugin in stateful]
        length, self._is_foreseen = None, True
        try:
            with self._randomness.preserved():
                if (sampler := self._ask()) is not None:
                    length = len(sampler) if isinstance(sampler, Sized) else sum(1 for _ in sampler)
        except Exception:  # It may need what on_epoch_start sets. A real fault shows again then.
            logger.debug("build_sampler cannot be asked before the first epoch", exc_info=True)
        for plugin, state in zip(stateful, states, strict=True):
            plugin.load_state_dict(state)
        if (length := self._topology.broadcast(length)) and source.batching.steps_for(length):
            count_steps(self._position, source.batching, length)

    def start_epoch(self, rates: Rates) -> None:
        """The first epoch's order fixes the run's length, which the `rates` then follow."""
        source, position = self._feed.source, self._position
        if not isinstance(source, Indexed):
            self._require_no_sampler()
            return
        self._feed.set_epoch(position.epoch)  # The dataset's length may follow from that.
        indices = None
        if (sampler := self._ask()) is not None:
            announce_epoch(position.epoch, sampler)
            indices = read_indices(sampler, len(source.data))
        self._require_agreement(indices)
        source.follow(indices)
        length = len(source.data if indices is None else indices)
        if source.steps_left({}) == 0:
            raise ConfigError(
                f"epoch {position.epoch} has {length} samples, too few for a step. Have "
                "build_sampler give at least one, or a whole step's under train.drop_last."
            )
        if position.step == 0:
            self._first_length, assumed = length, position.total_steps
            count_steps(self._position, source.batching, length)
            if position.total_steps != assumed:
                rates.follow_total()
                self._warn_if_foreseen(assumed)

    def _warn_if_foreseen(self, assumed: int | None) -> None:
        if self._is_foreseen and self._topology.rank == 0:
            logger.warning(
                "the run has %d steps by its sampler, but run.total_steps was %d in "
                "build_scheduler and on_train_start. If they rely on it, set train.steps instead "
                "of train.epochs, or let build_sampler give that length before on_epoch_start too.",
                *(self._position.total_steps, assumed),
            )

    def _ask(self) -> Any:
        self._randomness.set(self._randomness.seed_at("build_sampler", self._position.epoch))
        return self._hooks.build_sampler(dataset=self._feed.source.data)

    def _require_no_sampler(self) -> None:
        try:
            sampler = self._ask()
        except Exception as error:
            error.add_note(_NOT_INDEXABLE)
            raise
        if sampler is not None:
            raise ConfigError(_NOT_INDEXABLE)

    def _require_agreement(self, indices: Indices | None) -> None:
        marks = self._topology.gather(None if indices is None else zlib.crc32(indices.data))
        for rank, mark in enumerate(marks):
            if mark != marks[0]:
                raise ConfigError(
                    f"build_sampler gave rank 0 and rank {rank} different orders for epoch "
                    f"{self._position.epoch}. Give every rank the whole epoch's indices, which "
                    "hookloop shares out: use no DistributedSampler, draw from the global "
                    "generators, and pass what only one rank knows through run.broadcast."
                )

    def state_dict(self) -> dict[str, Any]:
        source, position = self._feed.source, self._position
        is_needed = position.epoch_started and not position.epoch_over
        indices = source.sampled if isinstance(source, Indexed) and is_needed else None
        order = None if indices is None else torch.from_numpy(indices)
        return {"first_length": self._first_length, "order": order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """This follows the position's own `load_state_dict`."""
        if not isinstance(source := self._feed.source, Indexed):
            return
        self._first_length, order = state["first_length"], state["order"]
        source.follow(None if order is None else order.numpy())
        if self._first_length is not None:
            count_steps(self._position, source.batching, self._first_length)
            if not self._position.epoch_started:
                source.expect(self._first_length)
