"""Times every step and its phases.

This is the hot path. A step only reads the clock where a phase begins or ends, which is called an
edge. `aggregate` does the sums for many steps at once.
"""

import bisect
import functools
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch

from hookloop_telemetry._durations import DurationStats
from hookloop_telemetry._files import Record
from hookloop_telemetry._job import Job, Phase
from hookloop_telemetry._spans import Span, SpanRecorder

_PHASES = ("data_wait", "forward", "backward", "optimizer")
DATA_WAIT, FORWARD, BACKWARD, OPTIMIZER, _PAUSED, _OVER = range(6)
_NUMBERS = {name: number for number, name in enumerate((*_PHASES, "paused"))}

_OK = "ok", None

_Updates = list[tuple[str | None, int]]
"""Each update of a step: its name, and the place of its first phase among the step's edges."""
_ONE_UNNAMED: _Updates = [(None, 0)]


class StepTimer:
    """Owns the times at which each phase of a step began, until they join the statistics."""

    def __init__(self, job: Job, spans: SpanRecorder, *, synchronize: bool) -> None:
        self.count = 0
        self.edges: list[int] = []
        """The current step's phases and their start times, alternating. Empty between steps."""
        self._job = job
        self._spans = spans
        self._pending_edges: list[int] = []
        self._now: Callable[[], int] = time.perf_counter_ns
        self._wait = _waiter(job.device) if synchronize else None
        self._sampling = ExitStack()
        self._to_store: list[tuple[Span, list[int], _Updates, tuple[str, str | None]]] = []
        self._updates: _Updates = []
        self._in_batches = False
        """Whether the latest update has yet to reach `on_gradients`."""
        self._gradient_times: list[int] = []
        self._own_backward = DurationStats()

    def begin(self) -> None:
        self.edges, self._updates, self._in_batches = [DATA_WAIT, self._now()], [], False

    def await_batch(self) -> None:
        """Begins the data wait for a later batch of the step.

        The first batch's wait began with the step, because several ranks read ahead of the hook.
        """
        if len(self.edges) > 2:
            self._turn_to_next_batch("data_wait")

    def begin_batch(self, update: str | None) -> None:
        """Only the step's first update fetches, so a later one's forward pass begins here."""
        if not self._in_batches:
            self._begin_update(update, "forward")
        elif len(self._updates) > 1 and self.edges:
            self._turn_to_next_batch("forward")

    def note_loading_ahead(self, seconds: float) -> None:
        """Takes that time from the start of the optimizer's phase, where no hook marks it."""
        if self._in_batches and self.edges and self.edges[-2] == OPTIMIZER:
            start = self.edges[-1]
            end = min(start + round(seconds * 1e9), time.perf_counter_ns())
            self.edges[-2:] = DATA_WAIT, start, OPTIMIZER, end

    def end_batches(self, update: str | None) -> None:
        if not self._in_batches:  # This rank had no batch.
            self._begin_update(update, "optimizer")
        self._in_batches = False

    def _begin_update(self, name: str | None, phase: Phase) -> None:
        if not self.edges:  # A plugin has fired the event outside a step.
            return
        self._in_batches = True
        if self._updates:
            self._updates.append((name, len(self.edges)))
            self.switch_to(phase)
        else:
            self._updates.append((name, 0))

    def _turn_to_next_batch(self, phase: Phase) -> None:
        if self.edges[-2] == OPTIMIZER:  # That was not the last backward pass after all.
            del self.edges[-2:]
        self.switch_to(phase)

    def switch_to(self, phase: Phase) -> None:
        if self.edges:
            self.edges += _NUMBERS[phase], self._now()

    def end(self) -> list[int]:
        """Returns the step's edges, of which the last is its end."""
        edges, self.edges = self.edges, []
        edges += _OVER, self._now()
        self._pending_edges += edges
        self.count += 1
        if self._updates != _ONE_UNNAMED:
            for name, own in _named_updates(edges, self._updates):
                self._spans.durations[name].add(own[-1] - own[1])
        return edges

    def drop(self) -> int:
        """Forgets the step under way, and returns its data wait. A sample passes to the next."""
        intervals, self.edges = _phase_intervals([*self.edges, _OVER, self._now()]), []
        return sum(end - start for phase, start, end in intervals if phase == DATA_WAIT)

    def aggregate(self) -> int:
        """Adds the steps since the last call to the statistics, and returns their data wait."""
        if not self._pending_edges:
            return 0
        phases, times = np.array(self._pending_edges).reshape(-1, 2).T
        self._pending_edges = []
        steps = np.cumsum(phases == _OVER)
        spent = np.zeros((_OVER + 1, steps[-1]), dtype=np.int64)
        np.add.at(spent, (phases[:-1], steps[:-1]), np.diff(times))
        spent[_OVER] = spent[:_PAUSED].sum(axis=0)
        for name, row in (("step", _OVER), *zip(_PHASES, range(_PAUSED), strict=True)):
            self._spans.durations[name].add_all(spent[row])
        return int(spent[DATA_WAIT].sum())

    # Sampled steps

    def begin_sample(self) -> None:
        if self._wait is not None:
            self._now = self._after_device
        for parameter in self._job.replicated_parameters():
            if parameter.requires_grad:
                handle = parameter.register_post_accumulate_grad_hook(self._note_gradient)
                self._sampling.callback(handle.remove)

    def _note_gradient(self, _parameter: torch.Tensor) -> None:
        """Notes when this rank's own part of a backward pass ends.

        After its last gradient a rank waits for the others, so whole passes are equally long.
        """
        self._gradient_times.append(self._now())

    def end_sample(self, edges: list[int], attributes: Record) -> None:
        self.stop_sampling()
        times, self._gradient_times = self._gradient_times, []
        if times and times[-1] > edges[1]:
            updates = [own for _, own in _named_updates(edges, self._updates)] or [edges]
            self._own_backward.add(sum(_own_backward(own, times) for own in updates))
        if self._spans.should_store("step"):
            self._keep(edges, attributes, "ok", None)

    def abandon(self, end: int, attributes: Record, outcome: str, error: str | None) -> None:
        self.stop_sampling()
        edges, self.edges = self.edges, []
        self._keep([*edges, _OVER, end], attributes, outcome, error)

    def stop_sampling(self) -> None:
        self._now = time.perf_counter_ns
        self._sampling.close()

    def _keep(self, edges: list[int], attributes: Record, outcome: str, error: str | None) -> None:
        parent = self._spans.innermost(stored=True)
        step = self._spans.make("step", parent, edges[1], attributes, stored=True)
        self._to_store.append((step, edges, self._updates, (outcome, error)))

    def store(self) -> None:
        """Makes the sampled steps' spans. Inside a step, that would add to this plugin's cost."""
        spans = self._spans
        for step, edges, updates, ending in self._to_store:
            named = _named_updates(edges, updates)
            for number, (name, own) in enumerate(named, 1):
                update = spans.make(name, step, own[1], step.attributes, stored=True)
                outcome = ending if number == len(named) else _OK
                self._store_phases(update, own, outcome)
                spans.store(update, own[-1], *outcome)
            if not named:
                self._store_phases(step, edges, ending)
            spans.store(step, edges[-1], *ending)
        self._to_store = []

    def _store_phases(self, parent: Span, edges: list[int], ending: tuple[str, str | None]) -> None:
        intervals = _phase_intervals(edges)
        for number, (phase, start, end) in enumerate(intervals, 1):
            span = self._spans.make(_PHASES[phase], parent, start, parent.attributes, stored=True)
            self._spans.store(span, end, *(ending if number == len(intervals) else _OK))

    def own_work(self, statistics: dict[str, dict[str, float]]) -> float:
        """The nanoseconds of a mean step before this rank began to wait for any other."""
        own = statistics["data_wait"]["mean_ns"]
        if backward := self._own_backward.statistics():  # if sharded, each layer is a collective
            own += statistics["forward"]["mean_ns"] + backward["p50_ns"]
        return own

    def _after_device(self) -> int:
        assert self._wait is not None
        self._wait()
        return time.perf_counter_ns()


def _phase_intervals(edges: list[int]) -> list[tuple[int, int, int]]:
    """Each phase with its start and end, pauses aside."""
    pairs = itertools.pairwise(zip(edges[::2], edges[1::2], strict=True))
    return [(phase, start, end) for (phase, start), (_, end) in pairs if phase != _PAUSED]


def _named_updates(edges: list[int], updates: _Updates) -> list[tuple[str, list[int]]]:
    """The span name and the edges of each update. A step's one unnamed update needs no span."""
    if not updates or updates == _ONE_UNNAMED:
        return []
    ends = [*(first + 2 for _, first in updates[1:]), len(edges)]
    return [
        ("update" if name is None else f"update/{name}", edges[first:end])
        for (name, first), end in zip(updates, ends, strict=True)
    ]


def _own_backward(edges: list[int], gradient_times: list[int]) -> int:
    """The time of one update's backward passes, up to its last gradient."""
    so_far = bisect.bisect_right(gradient_times, edges[-1])
    last = gradient_times[so_far - 1] if so_far else 0
    passes = ((start, end) for phase, start, end in _phase_intervals(edges) if phase == BACKWARD)
    return sum(max(0, min(end, last) - start) for start, end in passes)


def _waiter(device: torch.device) -> Callable[[], None] | None:
    if device.type == "cpu":
        return None
    if device.type == "cuda":  # not the whole device, which would wait for NCCL and so for others
        return lambda: torch.cuda.current_stream(device).synchronize()
    return functools.partial(torch.accelerator.synchronize, device)
