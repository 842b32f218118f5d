"""What each plugin costs, hook by hook: from sampled steps, and from all that is outside steps."""

from collections import defaultdict
from contextlib import ExitStack

from hookloop_telemetry._files import Record
from hookloop_telemetry._job import Job

_SLOW_STEP_NS = 10_000_000
"""Timing every hook of a step takes some 0.1 ms, so steps as long as this are all timed."""


class HookCosts:
    """Owns each plugin's time in each hook, and switches the timing of hooks on and off."""

    def __init__(self, job: Job) -> None:
        self.timing: ExitStack | None = None
        self._job = job
        self._weight = self._weights = 0
        self._times_all = False
        self._in_steps: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._outside: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.leave_steps()

    def begin_sample(self, weight: int, pace: float) -> None:
        """This step stands for `weight` steps, which have lately taken `pace` ns each."""
        self._times_all = pace >= _SLOW_STEP_NS
        self._time(1 if self._times_all else weight)

    def begin_other_step(self) -> None:
        if self._times_all:
            self._time(1)
        else:
            self.stop()

    def leave_steps(self) -> None:
        """Validations, saves and epochs' ends are too rare to sample, and cheap to time in full."""
        self._time(0)

    def _time(self, weight: int) -> None:
        self._weight = weight
        self._weights += weight
        if self.timing is None:
            self.timing = ExitStack()
            self.timing.enter_context(self._job.timed(self._add))

    def stop(self) -> None:
        if self.timing is not None:
            self.timing.close()
            self.timing = None

    def _add(self, plugin: str, hook: str, seconds: float) -> None:
        if self._weight:
            self._in_steps[plugin, hook] += seconds * self._weight
        else:
            self._outside[plugin, hook] += seconds

    def totals(self, steps: int) -> list[Record]:
        """Each plugin's nanoseconds in each hook, over a launch of `steps` steps."""
        seconds = self._outside.copy()
        for key, weighted in self._in_steps.items():
            seconds[key] += weighted * steps / self._weights
        return [
            {"plugin": plugin, "hook": hook, "ns": round(total * 1e9)}
            for (plugin, hook), total in seconds.items()
        ]
