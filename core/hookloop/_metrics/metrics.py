"""Takes in what tasks and plugins report on one rank, and adds it up over all."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hookloop._distributed.topology import Topology
from hookloop._metrics.collected import Piece, join_pieces, piece_of
from hookloop._metrics.mean import Mean
from hookloop._metrics.objects import Exported, MetricObjects
from hookloop._metrics.sums import Sums, Totals, combine, means


class _Window:
    """Owns the means that wait for a row: training's since the last row, or one split's."""

    def __init__(self) -> None:
        self.sums = Sums()
        self._sources: dict[str, str] = {}

    def add(self, name: str, value: Tensor | float, weight: Tensor | float, source: str) -> None:
        if self._sources.setdefault(name, source) != source:
            raise two_sources(name, self._sources[name], source)
        self.sums.add(name, value, weight)


def two_sources(name: str, first: str, second: str) -> ValueError:
    return ValueError(f"the metric '{name}' comes from both {first} and {second}. Rename one.")


class Metrics:
    """Owns the means, the counters and the collected values that have been reported."""

    def __init__(self, topology: Topology, holders: Callable[[], Mapping[str, object]]) -> None:
        """`holders` gives the task, the plugins and the model, which may hold metric objects."""
        self.collected: Mapping[str, Piece] = {}
        self._objects = MetricObjects(topology, holders)
        self._topology = topology
        self._window = _Window()
        self._epoch = Sums()
        self._counters = Sums()
        self._counted_by_all: Totals = {}
        self._collecting: list[tuple[int, str, Piece]] = []
        self._commits = 0
        self._split: str | None = None
        self._muted = False
        self._prefix = "train"
        self._update: object = None
        """A token of the update that a plugin has asked for, while it is under way."""
        self._counted_in: dict[str, object] = {}
        """The first of the step's updates that has added to each counter."""

    @property
    def is_evaluating(self) -> bool:
        return self._split is not None

    def lend_states(self) -> None:
        """Readies the metric objects for a call of `compute_loss`."""
        self._objects.lend(f"{self._split or self._prefix}/")

    def take_states(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """Records the metric objects that `compute_loss` has returned, and returns the rest."""
        return self._objects.take(result, f"{self._split or self._prefix}/", keep=not self._muted)

    def add_batch(self, result: Mapping[str, Mean], samples: int | None) -> None:
        if self._muted:
            return
        self.count("samples", math.nan if samples is None else samples)
        for name, mean in result.items():
            # A training step's loss is read with its gradient norm, and comes through add_update.
            if name != "loss" or self._split is not None:
                name = f"{self._split or self._prefix}/{name}"
                self._window.add(name, mean.value, mean.weight, "compute_loss")

    def add_update(self, loss: float, weight: float, norm: float | None) -> None:
        """These numbers are already those of the whole job, so only rank 0 adds them."""
        if self._topology.rank == 0:
            self._window.add(f"{self._prefix}/loss", loss, weight, "the loop")
            self._epoch.add(f"{self._prefix}/epoch_loss", loss, weight)
            if norm is not None:
                self._window.add(f"{self._prefix}/grad_norm", norm, 1.0, "the loop")

    def add_skipped_step(self) -> None:
        if self._topology.rank == 0:
            self.count("skipped_steps", 1)

    def log(self, name: str, mean: Mean, source: str) -> None:
        if self._split is not None and not name.startswith(f"{self._split}/"):
            name = f"{self._split}/{name}"
        if not self._muted:
            self._window.add(name, mean.value, mean.weight, source)

    def count(self, name: str, amount: Tensor | float) -> None:
        update = None if name == "flops" else self._update  # Each update does its own arithmetic.
        is_repeat = update is not None and self._counted_in.setdefault(name, update) is not update
        if self._split is None and not self._muted and not is_repeat:
            self._counters.add(name, amount)

    def collect(self, name: str, values: object) -> None:
        if self._split is not None and not self._muted:
            self._collecting.append((self._commits, name, piece_of(name, values)))

    def counted(self) -> dict[str, float]:
        found = self._counters.totals() if self._topology.size == 1 else self._counted_by_all
        totals = {name: total for name, (total, _) in found.items()}
        if math.isnan(totals.get("samples", 0)):  # some batch did not show its size
            del totals["samples"]
        return {name: int(n) if n.is_integer() and n < 2**53 else n for name, n in totals.items()}

    def counted_on_this_rank(self, name: str) -> float | None:
        found = self._counters.totals().get(name)
        return None if found is None else found[0]

    def read_with_counters(
        self, kept: Sequence[Tensor | float], vector: Tensor | None = None
    ) -> list[float]:
        """Like `read_all`. What has been counted on the device comes along in the same transfer."""
        return self._counters.read_with(kept, vector)

    def commit(self) -> None:
        """Makes the reported values final. It is called after each step and evaluation batch."""
        self._commits += 1
        self._counted_in.clear()
        self._objects.commit()
        for sums in self._all_sums():
            sums.commit()

    def roll_back(self) -> None:
        """Forgets what a step that failed has reported."""
        self._objects.roll_back()
        for sums in self._all_sums():
            sums.roll_back()

    def undo_point(self) -> Callable[[], None]:
        """Returns what forgets all that is reported from now on, until the next commit."""
        parts = [self._objects.undo_point(), *(sums.undo_point() for sums in self._all_sums())]
        collected = len(self._collecting)

        def undo() -> None:
            del self._collecting[collected:]
            for part in parts:
                part()

        return undo

    def take_row(self, *, ends_epoch: bool, written: Container[str]) -> dict[str, float]:
        """Returns the means since the last row, over all ranks.

        A name that has been `written` for this step already keeps its terms for the next row.
        """
        self.commit()
        own = [sums.totals() for sums in self._all_sums()], self._objects.export()
        (window, epoch, counters), objects = self._topology.combine(own, _joined_for_row)
        window = self._with_objects(window, objects)
        self._counted_by_all = counters
        kept = self._window.sums
        kept.reset({name: sums for name, sums in kept.totals().items() if name in written})
        window = {name: sums for name, sums in window.items() if name not in written}
        if ends_epoch:
            self._epoch.reset()
        return means(window | epoch if ends_epoch else window)

    def take_split(self) -> Totals:
        """The sums of the split being evaluated, over all ranks. It also fills `collected`."""
        mine = self._window.sums.totals(), self._collecting, self._objects.export()
        totals, collected, objects = zip(*self._topology.gather(mine), strict=True)
        pieces: dict[str, list[Piece]] = {}
        # By batch and then by rank, which is the dataset's own order.
        for _, name, piece in sorted((e for part in collected for e in part), key=lambda e: e[0]):
            pieces.setdefault(name, []).append(piece)
        self.collected = {name: join_pieces(kept) for name, kept in pieces.items()}
        return self._with_objects(combine(totals), objects)

    def _with_objects(self, totals: Totals, by_rank: Sequence[Exported]) -> Totals:
        values = self._objects.compute(by_rank)
        if shared := values.keys() & totals.keys():
            raise two_sources(min(shared), "a metric object", "a mean")
        return totals | {name: (value, 1.0) for name, value in values.items()}

    def drop_collected(self) -> None:
        self.collected = {}

    @contextmanager
    def updating(self, name: str | None) -> Iterator[None]:
        """A step's updates go over the same samples, so a counter counts in only one of them."""
        self._prefix, self._update = "train" if name is None else f"train/{name}", object()
        try:
            yield
        finally:
            self._prefix, self._update = "train", None

    @contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        training, self._window, self._split = self._window, _Window(), split
        try:
            with self._objects.evaluating():
                yield
        finally:
            self._window, self._split, self._collecting = training, None, []

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drops what is reported, for a forward pass over samples that are counted elsewhere."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def state_dict(self) -> dict[str, Any]:
        own = [sums.totals() for sums in self._all_sums()], self._objects.state_dict()
        sums, objects = map(list, zip(*self._topology.gather(own), strict=True))
        return {"ranks": sums, "objects": objects} if any(objects) else {"ranks": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        by_rank, rank = state["ranks"], self._topology.rank
        objects = state.get("objects", [])
        if len(by_rank) == self._topology.size:
            mine = by_rank[rank]
            self._objects.load_state_dict(objects[rank : rank + 1])
        else:
            self._objects.load_state_dict(objects if rank == 0 else [])
            mine = _over_ranks(by_rank) if rank == 0 else [{}, {}, {}]
        for sums, totals in zip(self._all_sums(), mine, strict=True):
            sums.reset(totals)
        self._counted_by_all = _over_ranks(by_rank)[2]

    def _all_sums(self) -> tuple[Sums, Sums, Sums]:
        return self._window.sums, self._epoch, self._counters


def _joined_for_row(parts: list[tuple[list[Totals], Exported]]) -> tuple[list[Totals], list[Any]]:
    """Metric objects stay apart by rank, since only the object knows how its states merge."""
    objects = [exported for _, exported in parts]
    return _over_ranks([sums for sums, _ in parts]), objects if any(objects) else []


def _over_ranks(by_rank: list[list[Totals]]) -> list[Totals]:
    return [combine(parts) for parts in zip(*by_rank, strict=True)]
