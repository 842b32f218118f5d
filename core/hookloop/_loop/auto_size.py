"""`train.micro_batch_size: auto`: work that runs out of memory is done again in smaller batches."""

import gc
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hookloop._data.feed import Feed
from hookloop._data.source import Resizable
from hookloop._distributed.gates import AbandonedError, Gates
from hookloop._distributed.topology import Topology
from hookloop._loop.position import Position
from hookloop._metrics.metrics import Metrics
from hookloop.kit import is_out_of_memory

logger = logging.getLogger("hookloop")

T = TypeVar("T")

_AT_ONE_SAMPLE = (
    "train.micro_batch_size is auto, but not even one sample fits. Try shorter samples, "
    "train.activation_checkpointing, train.precision=bf16 or train.strategy=fsdp."
)
_OF_LOADER = (
    "train.micro_batch_size is auto, but that cannot resize the batches of a loader of your own. "
    "Make them smaller, or give hookloop the dataset."
)


class AutoSize:
    """Owns each split's batch size, which only ever shrinks, and the retries that shrink it.

    Ranks that move in lock step retry together. Any other rank retries by itself, and keeps a size
    of its own: its passes make no collective, so the others merely wait for its gradients.
    """

    def __init__(
        self,
        *,
        feeds: Mapping[str, Feed],
        gates: Gates | None,
        announce: Callable[..., object],
        metrics: Metrics,
        position: Position,
        topology: Topology,
        device: torch.device,
        conditions: str,
    ) -> None:
        """`gates` is None unless the ranks move in lock step. `announce` fires `on_retry`.

        `conditions` describes what, apart from the model and the data, decides how much fits.
        """
        self._sources = {
            split: feed.source
            for split, feed in feeds.items()
            if isinstance(feed.source, Resizable)
        }
        self._gates = gates
        self._announce = announce
        self._metrics = metrics
        self._position = position
        self._topology = topology
        self._device = device
        self._conditions = conditions
        self._tried: dict[str, int] = {}
        """The latest size of each split that has run out of memory."""
        self._found: dict[str, int] = {}
        """The latest that has worked. A launch that fails at every size saves none of those."""

    @property
    def retries_alone(self) -> bool:
        """Whether this rank is one of several, and they do not move in lock step."""
        return self._topology.size > 1 and self._gates is None

    def fit(self, feed: Feed, passes: Callable[[], T], undo: Callable[[], None]) -> T:
        """Calls `passes`, which goes over one step of `feed`, until memory suffices for it.

        `undo` takes back what a failed call has left anywhere but in the metrics and the feed.
        """
        undo_metrics = self._metrics.undo_point()
        while not (outcome := self._attempt(feed, passes)):
            # By here the error has gone, and with it the frames that held the pass's tensors.
            if self._gates:
                self._gates.recover()
            undo()
            undo_metrics()
            self._shrink(feed)
        self._found |= self._tried
        return outcome[0]

    def fit_evaluation(self, feed: Feed, step: int, passes: Callable[[Feed, int], T]) -> T:
        """`passes` gets the number of the step's first batch, from which its draws follow."""

        def numbered() -> T:
            if (source := self._sources.get(feed.split)) is None:
                return passes(feed, step)
            batching = source.batching
            batches = math.ceil(batching.step_size / batching.world_size / batching.batch_size)
            return passes(feed, step * batches)

        return self.fit(feed, numbered, undo=lambda: None)

    def _attempt(self, feed: Feed, passes: Callable[[], T]) -> list[T]:
        """The result in a list, or an empty list if memory has run out."""
        try:
            with self._gates.standing() if self._gates else nullcontext():
                return [passes()]
        except AbandonedError:
            return []
        except Exception as error:
            if not self._can_retry(feed, error):
                raise
            if self._gates:
                self._gates.abandon()
            return []

    def _can_retry(self, feed: Feed, error: Exception) -> bool:
        """Where it cannot, the error gets a note on what `auto` has had to do with it."""
        if isinstance(error, dist.DistError):  # The other ranks are inside that collective.
            return False
        if not is_out_of_memory(error):
            if size := self._tried.get(feed.split):  # Batch norm, for one, fails on a lone sample.
                error.add_note(f"For want of memory, train.micro_batch_size has shrunk to {size}.")
            return False
        if feed.split not in self._sources:
            error.add_note(_OF_LOADER)
            return False
        if feed.largest_batch() <= 1:
            error.add_note(_AT_ONE_SAMPLE)
            return False
        return feed.can_repeat_step

    def explain_in_recompute(self, error: Exception) -> None:
        size = self._sources["train"].batching.batch_size
        if is_out_of_memory(error) and size > 1:
            error.add_note(
                "train.micro_batch_size is auto, but an optimizer that computes the gradient again "
                f"must get the same batches, of up to {size} samples. Set it to {size // 2}."
            )

    def _shrink(self, feed: Feed) -> None:
        source, split = self._sources[feed.split], feed.split
        failed = feed.largest_batch()
        size = self._tried[split] = math.ceil(failed / 2)
        logger.info(
            "%sout of memory %s, with %d samples in a batch. Trying again with %d",
            f"rank {self._topology.rank} is " if self.retries_alone else "",
            f"at step {self._position.step + 1}" if split == "train" else f"on '{split}'",
            *(failed, size),
        )
        self._announce(split=split, batch_size=size)
        gc.collect()  # A traceback is part of a cycle.
        if self._device.type != "cpu":
            getattr(torch.get_device_module(self._device), "empty_cache", lambda: None)()
        source.resize(size)
        feed.repeat_step()

    def smallest_in_training(self) -> int:
        """The smallest size on any rank. Every rank must call this."""
        return -self._topology.maximum([-self._sources["train"].batching.batch_size])[0]

    def state_dict(self) -> dict[str, Any]:
        return {"conditions": self._conditions, "sizes": dict(self._found)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Under other conditions more may fit, so the search then begins again."""
        is_same = state.get("conditions") == self._conditions
        if all(self._topology.gather(is_same)):
            for split in state["sizes"].keys() & self._sources.keys():
                self._found[split] = self._tried[split] = state["sizes"][split]
                self._sources[split].resize(self._found[split])
