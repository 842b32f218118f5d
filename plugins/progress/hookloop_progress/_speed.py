"""How fast a launch goes by the clock on the wall, validation and saves included."""

from collections.abc import Mapping
from time import monotonic


class SpeedEstimator:
    """Owns the launch's start time and its mean time per step."""

    def __init__(self, step: int, tokens: float) -> None:
        self._started = monotonic()
        self._start_step, self._start_tokens = step, tokens
        self._first_step_ended = 0.0
        self.seconds_per_step = 0.0
        """Zero until known. The first step, which compiles and starts workers, is left out."""

    def end_step(self, step: int) -> None:
        if later_steps := step - self._start_step - 1:
            self.seconds_per_step = (monotonic() - self._first_step_ended) / later_steps
        else:
            self._first_step_ended = monotonic()

    def elapsed(self) -> float:
        return monotonic() - self._started

    def rates(self, step: int, row: Mapping[str, float]) -> dict[str, float]:
        """Rates to show for `step` where the throughput plugin does not supply them."""
        if not self.seconds_per_step:
            return {}
        rates = {"perf/steps_per_sec": 1 / self.seconds_per_step}
        if "count/tokens" in row:
            tokens_per_step = (row["count/tokens"] - self._start_tokens) / (step - self._start_step)
            rates["perf/tokens_per_sec"] = tokens_per_step / self.seconds_per_step
        return rates
