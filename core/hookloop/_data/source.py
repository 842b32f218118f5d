"""What the three kinds of data have in common."""

import copy
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import attrs

from hookloop._data.contents import Contents
from hookloop._data.counting import Count
from hookloop._data.generators import Generators
from hookloop._data.ramp import Ramp
from hookloop._data.randomness import derive_seed

Cursor = dict[str, Any]
"""A place in an epoch's data, as plain values. It is empty at the start of a run."""


class LoadedBatch(NamedTuple):
    """A batch as its source made it, with its place in the step and the epoch."""

    data: Any
    samples: int | None
    ends_step: bool
    ends_epoch: bool
    cursor: Cursor
    """Where to carry on after this batch's step: in the next epoch, if this one ends."""
    following: Any = None
    """The next batch, where it has been read already."""
    indices: list[int] | None = None
    size: Count | None = None
    """What overrides `samples`, which is only the number that was asked for or the batch's rows."""


@attrs.frozen(kw_only=True)
class Batching:
    """How one split is cut into steps and batches."""

    split: str
    seed: int
    step_size: int
    """Over all ranks."""
    batch_size: int
    batch_tokens: int | None = None
    """What a batch's samples times its longest one's length may come to."""
    may_shrink: bool = False
    """Whether `batch_size` is only where the search for a size that fits begins."""
    ramp: Ramp | None = None
    """What makes the first steps smaller than `step_size`."""
    accumulate: int = 1
    shuffle: bool = False
    drop_last: bool = False
    max_samples: int | None = None
    workers: int = 0
    pin_memory: bool = False
    resumable: bool = False
    rank: int = 0
    world_size: int = 1

    def steps_done(self) -> int:
        """The run's steps so far, where a step's size depends on that. Otherwise it is 0."""
        return 0 if self.ramp is None else self.ramp.steps_done()

    def size_at(self, step: int) -> int:
        return self.step_size if self.ramp is None else self.ramp.size_at(step)

    def steps_for(self, samples: int, first_step: int | None = None) -> int:
        """The steps that `samples` make from `first_step` on, or by default after any ramp."""
        steps = 0
        if self.ramp is not None and first_step is not None:
            for size in map(self.ramp.size_at, range(first_step, self.ramp.steps)):
                if samples < size:
                    break
                samples, steps = samples - size, steps + 1
        whole, rest = divmod(samples, self.step_size)
        return max(0, steps + whole + (rest > 0 and not self.drop_last))

    def surplus_steps(self, samples: int) -> list[int]:
        """The steps that a ramp adds to each of the first epochs, if each has `samples`."""
        surplus: list[int] = []
        step, usual = 0, self.steps_for(samples)
        while self.ramp is not None and step < self.ramp.steps and usual:
            surplus.append(self.steps_for(samples, step) - usual)
            step += usual + surplus[-1]
        return surplus

    def share(self, samples: int, rank: int | None = None) -> range:
        """A rank's stretch of a step of `samples`. No rank's is longer than rank 0's."""
        rank = self.rank if rank is None else rank
        return range(*(-(-samples * edge // self.world_size) for edge in (rank, rank + 1)))

    def shrunk_to(self, batch_size: int) -> "Batching":
        return attrs.evolve(self, batch_size=min(batch_size, self.batch_size))

    def seed_at(self, *position: int) -> int:
        return derive_seed(self.seed, f"data {self.split}", *position)


class Source(Protocol):
    """Owns one split's data, and makes this rank's batches from any cursor on."""

    contents: Contents
    shards_itself: bool
    readers: int
    """The workers that each run through a stream of their own, and take turns."""

    @property
    def data(self) -> Any:
        """The user's dataset, stream or loader."""

    def passes(self, cursor: Cursor) -> tuple[int, int]:
        """The most batches that the step at `cursor` can have: on this rank, and on any."""

    def steps_left(self, cursor: Cursor) -> int | None:
        """The steps from `cursor` to the epoch's end, if that can be known."""

    def fixed_facts(self) -> dict[str, Any]:
        """What must stay as it is for a cursor to mean the same in another launch."""

    def carry_over(self, state: Any) -> None:
        """On a resume between epochs: takes the `carried` entry of the last one's cursor."""

    def set_epoch(self, epoch: int) -> None:
        """Tells the data its epoch, under that epoch's seed. Its length may follow from that."""

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        """Sets the epoch, and gives its batches from `cursor` on."""


@runtime_checkable
class Resizable(Protocol):
    """A source that can give a step's samples again, in smaller batches."""

    batching: Batching
    can_repeat: bool

    def largest_batch(self, cursor: Cursor) -> int:
        """The most samples that a batch of the step at `cursor` has, on any rank."""

    def resize(self, batch_size: int) -> None:
        """The size holds from the next call of `batches` or `again`."""

    def again(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        """Gives the batches from `cursor` on, where the epoch is under way."""


def snapshot_of(data: Any, generators: Generators) -> Cursor:
    """The place of a stream or a loader that has a `state_dict`. Any other is replayed."""
    if not hasattr(data, "state_dict"):
        return {}
    return {"state": copy.deepcopy(data.state_dict()), "generators": generators.states()}


def announce_epoch(epoch: int, *listeners: object) -> None:
    """Calls `set_epoch`, which is how samplers and streams learn to shuffle anew."""
    for listener in {id(listener): listener for listener in listeners}.values():
        if callable(set_epoch := getattr(listener, "set_epoch", None)):
            set_epoch(epoch)
