"""Times every step and its phases.

This is the hot path. A step only reads the clock where a phase begins or ends, which is called an
edge. `aggregate` does the sums for many steps at once.
"""

import functools
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch

from hookloop import Run
from hookloop_telemetry._durations import DurationStats
from hookloop_telemetry._files import Record
from hookloop_telemetry._spans import Span, SpanRecorder

_PHASES = ("data_wait", "forward", "backward", "optimizer")
DATA_WAIT, FORWARD, BACKWARD, OPTIMIZER, _OVER = range(5)


class StepTimer:
    """Owns the times at which each phase of a step began, until they join the statistics."""

    def __init__(self, run: Run, spans: SpanRecorder, *, synchronize: bool) -> None:
        self.count = 0
        self.edges: list[int] = []
        """The current step's phases and their start times, alternating. Empty between steps."""
        self._run = run
        self._spans = spans
        self._pending_edges: list[int] = []
        self._now: Callable[[], int] = time.perf_counter_ns
        self._wait = _waiter(run.device) if synchronize else None
        self._sampling = ExitStack()
        self._to_store: list[tuple[Span, list[int], tuple[str, str | None]]] = []
        self._last_gradient = 0
        self._own_backward = DurationStats()

    def begin(self) -> None:
        self.edges = [DATA_WAIT, self._now()]

    def await_batch(self) -> None:
        """Begins the data wait for a later batch of the step.

        The first batch's wait began with the step, because several ranks read ahead of the hook.
        """
        edges = self.edges
        if len(edges) > 2:
            if edges[-2] == OPTIMIZER:  # that was not the last backward pass after all
                del edges[-2:]
            edges += DATA_WAIT, self._now()

    def switch_to(self, phase: int) -> None:
        if self.edges:
            self.edges += phase, self._now()

    def end(self) -> list[int]:
        """Returns the step's edges, of which the last is its end."""
        edges, self.edges = self.edges, []
        edges += _OVER, self._now()
        self._pending_edges += edges
        self.count += 1
        return edges

    def aggregate(self) -> int:
        """Adds the steps since the last call to the statistics, and returns their data wait."""
        if not self._pending_edges:
            return 0
        phases, times = np.array(self._pending_edges).reshape(-1, 2).T
        self._pending_edges = []
        steps = np.cumsum(phases == _OVER)
        spent = np.zeros((_OVER + 1, steps[-1]), dtype=np.int64)
        np.add.at(spent, (phases[:-1], steps[:-1]), np.diff(times))
        spent[_OVER] = spent[:_OVER].sum(axis=0)
        for name, row in (("step", _OVER), *zip(_PHASES, range(_OVER), strict=True)):
            self._spans.durations[name].add_all(spent[row])
        return int(spent[DATA_WAIT].sum())

    # Sampled steps

    def begin_sample(self) -> None:
        run = self._run
        if self._wait is not None:
            self._now = self._after_device
        if run.world_size > 1 and run.config.train.strategy == "ddp":
            for parameter in run.model.parameters():
                if parameter.requires_grad:
                    handle = parameter.register_post_accumulate_grad_hook(self._note_gradient)
                    self._sampling.callback(handle.remove)

    def _note_gradient(self, _parameter: torch.Tensor) -> None:
        """Notes when this rank's own part of the backward pass ends.

        After its last gradient a rank waits for the others, so whole passes are equally long.
        """
        self._last_gradient = self._now()

    def end_sample(self, edges: list[int], attributes: Record) -> None:
        self._stop_sampling()
        if self._last_gradient > edges[1]:
            passes = (
                (start, end) for phase, start, end in _phase_intervals(edges) if phase == BACKWARD
            )
            own = sum(max(0, min(end, self._last_gradient) - start) for start, end in passes)
            self._own_backward.add(own)
        if self._spans.should_store("step"):
            self._keep(edges, attributes, "ok", None)

    def abandon(self, end: int, attributes: Record, outcome: str, error: str | None) -> None:
        self._stop_sampling()
        edges, self.edges = self.edges, []
        self._keep([*edges, _OVER, end], attributes, outcome, error)

    def _stop_sampling(self) -> None:
        self._now = time.perf_counter_ns
        self._sampling.close()

    def _keep(self, edges: list[int], attributes: Record, outcome: str, error: str | None) -> None:
        step = self._spans.make("step", self._spans.stack[-1], edges[1], attributes, stored=True)
        self._to_store.append((step, edges, (outcome, error)))

    def store(self) -> None:
        """Makes the sampled steps' spans. Inside a step, that would add to this plugin's cost."""
        spans = self._spans
        for step, edges, ending in self._to_store:
            intervals = _phase_intervals(edges)
            for number, (phase, start, end) in enumerate(intervals, 1):
                span = spans.make(_PHASES[phase], step, start, step.attributes, stored=True)
                spans.store(span, end, *(ending if number == len(intervals) else ("ok", None)))
            spans.store(step, edges[-1], *ending)
        self._to_store = []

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
    """Each phase with its start and end."""
    pairs = itertools.pairwise(zip(edges[::2], edges[1::2], strict=True))
    return [(phase, start, end) for (phase, start), (_, end) in pairs]


def _waiter(device: torch.device) -> Callable[[], None] | None:
    if device.type == "cpu":
        return None
    if device.type == "cuda":  # not the whole device, which would wait for NCCL and so for others
        return lambda: torch.cuda.current_stream(device).synchronize()
    return functools.partial(torch.accelerator.synchronize, device)
