"""The torchmetrics objects among the entries that `compute_loss` returns.

A task updates one object in training, in every evaluation and for padding batches. So the object
holds a state only during `compute_loss`: core lends it that of the current window before the
call, and takes it back after.
"""

import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hookloop._distributed.topology import Topology
from hookloop._metrics import metric_state
from hookloop._metrics.metric_state import State

logger = logging.getLogger("hookloop")

Exported = dict[str, list[State]]
"""One rank's states under each metric's name, on the CPU. The last is the one that goes on."""


class _Entry(NamedTuple):
    """What a window holds under one name."""

    metric: Any
    """None after a resume that could not find the object, until it is returned again."""
    states: tuple[State, ...]
    """The last is the object's own. Any others are from earlier objects or from other ranks."""


class MetricObjects:
    """Owns the states of those objects in the training window, and in the evaluated split."""

    def __init__(self, topology: Topology, holders: Callable[[], Mapping[str, object]]) -> None:
        """`holders` gives the task, the plugins and the model, in which the objects are sought."""
        self._topology = topology
        self._holders = holders
        self._entries: dict[str, _Entry] = {}
        self._committed = self._entries
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._any_known = False
        self._updated_unseen: set[int] = set()
        """The objects that came into this evaluation with updates of which core has not heard."""
        self._never_updated: list[Any] | None = None
        """The objects that no pass has updated so far. They are sought for the first undo point."""

    def lend(self, prefix: str) -> None:
        if self._any_known:
            lent = {id(entry.metric): entry.states[-1] for entry in self._under(prefix).values()}
            for key, metric in self._known.items():
                metric_state.put_state(metric, lent.get(key))

    def _under(self, prefix: str) -> dict[str, _Entry]:
        return {name: entry for name, entry in self._entries.items() if name.startswith(prefix)}

    def take(self, result: Mapping[str, Any], prefix: str, *, keep: bool) -> Mapping[str, Any]:
        """Takes the states out of the objects in `result`, and returns its other entries."""
        found = {name: each for name, each in result.items() if metric_state.is_metric(each)}
        if not found:
            return result
        distinct = {id(metric): metric for metric in found.values()}
        states = {key: metric_state.take_state(metric) for key, metric in distinct.items()}
        self._known.update(distinct)
        self._any_known = True
        if keep:
            self._entries = self._entries | {
                prefix + name: self._entry(prefix, name, metric, states[id(metric)])
                for name, metric in found.items()
            }
        return {name: value for name, value in result.items() if name not in found}

    def _entry(self, prefix: str, name: str, metric: Any, state: State) -> _Entry:
        earlier = self._entries.get(prefix + name, _Entry(None, ()))
        if earlier.metric is metric:
            return _Entry(metric, (*earlier.states[:-1], state))
        for other, entry in self._under(prefix).items():
            if entry.metric is metric:
                raise ValueError(
                    f"compute_loss has returned one metric object as '{other}' and later as "
                    f"'{prefix}{name}', so their values would mix. Make an object for each name."
                )
        if id(metric) in self._updated_unseen:
            self._updated_unseen.remove(id(metric))
            logger.warning(
                "this first value of '%s' includes updates from before the evaluation. Return the "
                "object from every call of compute_loss that updates it.",
                prefix + name,
            )
        return _Entry(metric, (*earlier.states, state))

    def commit(self) -> None:
        self._committed = self._entries

    def roll_back(self) -> None:
        self._entries = self._committed

    def undo_point(self) -> Callable[[], None]:
        entries = self._entries
        # `lend` puts an object right only once compute_loss has got as far as returning it.
        held = self._search().values() if self._never_updated is None else self._never_updated
        self._never_updated = blank = [each for each in held if not metric_state.has_updates(each)]

        def undo() -> None:
            self._entries = entries
            for metric in blank:
                metric.reset()

        return undo

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        held = self._search().values()
        unseen = (each for each in held if id(each) not in self._known)
        self._updated_unseen = {id(each) for each in unseen if metric_state.has_updates(each)}
        training, self._entries = (self._entries, self._committed), {}
        try:
            yield
        finally:
            self._entries, self._committed = training
            self._updated_unseen = set()

    def _search(self) -> dict[str, Any]:
        return metric_state.metrics_in(self._holders()) if "torchmetrics" in sys.modules else {}

    def export(self) -> Exported:
        return {n: metric_state.moved([*e.states], "cpu") for n, e in self._entries.items()}

    def compute(self, by_rank: Sequence[Exported]) -> dict[str, float]:
        """Ends the window, given every rank's `export`. All ranks call it, and get the same."""
        entries, self._entries, self._committed = self._entries, {}, {}
        if not any(by_rank):
            return {}
        values: dict[str, float] = {}
        for name, (metric, _) in entries.items():
            having = [rank for rank, exported in enumerate(by_rank) if name in exported]
            if metric is not None and having[0] == self._topology.rank:
                parts = [metric_state.beside(metric, s) for r in having for s in by_rank[r][name]]
                values |= metric_state.computed(name, metric, metric_state.merged(metric, parts))
        return {name: x for part in self._topology.gather(values) for name, x in part.items()}

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the training window."""
        if not self._entries:
            return {}
        paths = {id(metric): path for path, metric in self._search().items()}
        return {
            name: {"path": paths.get(id(self._entries[name].metric)), "states": states}
            for name, states in self.export().items()
        }

    def load_state_dict(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """Takes the parts that this rank is to go on with."""
        held, entries = self._search() if any(by_rank) else {}, dict[str, _Entry]()
        for name, saved in (item for part in by_rank for item in part.items()):
            metric, states = held.get(saved["path"]), saved["states"]
            if metric is not None:
                self._known[id(metric)], self._any_known = metric, True
                states = [metric_state.beside(metric, state) for state in states]
            entries[name] = _Entry(metric, (*entries.get(name, _Entry(None, ())).states, *states))
        self._entries = self._committed = entries
