"""Batches from samples that the task makes anew for each step, with the model as it then is."""

import math
from collections.abc import Callable, Generator, Mapping, Sized
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from hookloop._data.contents import Contents
from hookloop._data.counting import Counted, collate_and_count, count_collated, is_default
from hookloop._data.nested import copy_of
from hookloop._data.source import Batching, Cursor, LoadedBatch
from hookloop._distributed.topology import Topology
from hookloop.kit import children, with_children

_FORMS = "Return a list of samples, or a dict or tuple of tensors with one row for each sample."


class Rollouts:
    """Owns this rank's batches of the step under way. Its one epoch never ends.

    Nothing is made ahead of its step, so there is no place in the data to save.
    """

    shards_itself = False
    readers = 0
    data = None
    can_repeat = True

    def __init__(
        self,
        roll_out: Callable[[int], Any],
        collate: Callable[[list[Any]], Any],
        batching: Batching,
        contents: Contents,
        topology: Topology,
        *,
        micro_batch_size: int | None,
    ) -> None:
        """`roll_out` takes the number of samples that are asked of this rank."""
        self.contents = contents
        self._roll_out = roll_out
        self._collate = collate
        self.batching = batching
        self._topology = topology
        self._size = micro_batch_size
        self._kept: Any = None
        """The step's rollout, if it may have to be cut again."""
        self._most_samples = 0
        """The most that any rank has in the step."""
        self._waiting: list[LoadedBatch] = []
        self._passes = 0, 0

    def make_step(self) -> None:
        """Makes the step's batches. The ranks may get different numbers of samples."""
        batching, self._kept = self.batching, None
        rollout = self._roll_out(len(batching.share(batching.size_at(batching.steps_done()))))
        self._most_samples = self._topology.maximum([_count(rollout, _fields_of(rollout))])[0]
        if self._most_samples == 0:
            raise RuntimeError(
                "build_rollout returned no sample on any rank. A step needs at least one, to "
                "which compute_loss can give no weight by returning Mean(0.0, 0)."
            )
        self._kept = rollout if self.batching.may_shrink else None
        self._cut(rollout)

    def _cut(self, rollout: Any) -> None:
        rollout = copy_of(rollout) if self.batching.may_shrink else rollout
        fields, size = _fields_of(rollout), self.largest_batch({})
        samples = _count(rollout, fields)
        self._passes = math.ceil(samples / size), math.ceil(self._most_samples / size)
        self._waiting = [
            self._batch(rollout, fields, start, min(start + size, samples), samples)
            for start in range(0, samples, size)
        ] or [LoadedBatch(None, 0, True, False, {})]

    def _batch(
        self, rollout: Any, fields: Mapping[Any, Any] | None, start: int, stop: int, samples: int
    ) -> LoadedBatch:
        if fields is not None:
            data = with_children(rollout, {key: rows[start:stop] for key, rows in fields.items()})
        elif is_default(self._collate):
            data = self._collate([rollout[index] for index in range(start, stop)])
        else:
            taken = [rollout[index] for index in range(start, stop)]
            data = collate_and_count(self._collate, count_collated, taken)
        data, size = data if type(data) is Counted else (data, None)
        return LoadedBatch(data, stop - start, stop == samples, False, {}, size=size)

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        if not self._waiting:  # The pass that shapes lazy modules comes before any step.
            self.make_step()
        yield from self._hand_out()

    def _hand_out(self) -> Generator[LoadedBatch, None, None]:
        while self._waiting:
            yield self._waiting.pop(0)

    def largest_batch(self, cursor: Cursor) -> int:
        return min(self._size or self._most_samples, self._most_samples)

    def resize(self, batch_size: int) -> None:
        self._size, self.batching = batch_size, attrs.evolve(self.batching, batch_size=batch_size)

    def again(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        self._waiting = []
        self._cut(self._kept)
        return self._hand_out()

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        return self._passes

    def steps_left(self, cursor: Cursor) -> None:
        return None

    def fixed_facts(self) -> dict[str, Any]:
        return {}

    def carry_over(self, state: Any) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        pass


def _count(rollout: Any, fields: Mapping[Any, Any] | None) -> int:
    return len(rollout) if fields is None else len(next(iter(fields.values()), ()))


def _fields_of(rollout: Any) -> dict[Any, Any] | None:
    """The fields of a rollout that is stacked already. None for a sequence of samples."""
    fields = None if isinstance(rollout, list | Tensor) else children(rollout)
    if fields is None:
        if not (isinstance(rollout, Sized) and hasattr(rollout, "__getitem__")):
            raise TypeError(f"build_rollout returned a {type(rollout).__name__}. {_FORMS}")
        return None
    for key, rows in fields.items():
        if not (isinstance(rows, list) or (isinstance(rows, Tensor | np.ndarray) and rows.ndim)):
            raise TypeError(f"build_rollout returned a field {key!r} that has no rows. {_FORMS}")
    if len({len(rows) for rows in fields.values()}) > 1:
        lengths = ", ".join(f"{key!r} has {len(rows)}" for key, rows in fields.items())
        raise ValueError(f"build_rollout returned fields of unequal length: {lengths}. {_FORMS}")
    return {k: torch.as_tensor(v) if _holds_numbers(v) else v for k, v in fields.items()}


def _holds_numbers(rows: Any) -> bool:
    """Such an array becomes a tensor, as it does when samples are collated."""
    return isinstance(rows, np.ndarray) and rows.dtype.kind in "biufc"
