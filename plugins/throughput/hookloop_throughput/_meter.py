"""Works out one launch's `perf/` metrics, each time that metrics are logged."""

import logging
import resource
import sys
from collections.abc import Mapping
from typing import Literal

import torch
from torch.nn.parameter import is_lazy

from hookloop import Run
from hookloop_throughput._peaks import device_name, listed_peak, matmul_dtype, measured_peak
from hookloop_throughput._stopwatch import Stopwatch

logger = logging.getLogger("hookloop.throughput")


class ThroughputMeter:
    """Owns the step, counters and data wait of the last log line, and works out rates since."""

    def __init__(self, run: Run, peak_flops: float | Literal["measure"] | None) -> None:
        self._run = run
        self._logged: set[str] = set()
        self._warned_of_mfu = False
        self._peak, self._peak_source = self._find_peak(peak_flops)
        self._start_step = self._step = run.step
        self._counts = {f"count/{name}": total for name, total in run.counters.items()}
        self._first_step_ended = self._last_step_ended = 0.0
        self._waited = run.data_wait
        self._last_updated = -1
        self._can_estimate = True
        """Whether each token goes through the whole model once, as the estimate of FLOPs takes."""
        self.stopwatch = Stopwatch(run.device)

    def note_update(self, name: str | None) -> None:
        step = self._run.step
        if name is not None or step == self._last_updated:
            self._can_estimate = False
        self._last_updated = step

    def end_step(self) -> None:
        self._last_step_ended = self.stopwatch.mark()
        if self._run.step == self._start_step + 1:
            self._first_step_ended = self._last_step_ended

    def metrics(self, row: Mapping[str, float]) -> dict[str, float]:
        seconds = self.stopwatch.lap()
        waited, self._waited = self._run.data_wait - self._waited, self._run.data_wait
        steps = self._run.step - self._step
        counts = {name: total for name, total in row.items() if name.startswith("count/")}
        work = {name: total - self._counts.get(name, 0) for name, total in counts.items()}
        self._step, self._counts = self._run.step, counts
        metrics = {}
        # No step has passed if a launch begins by logging the last step of the launch before it.
        if steps and seconds > 0:
            metrics = {"steps_per_sec": steps / seconds, **self._rates(work, seconds)}
            metrics["data_wait"] = waited / seconds
        if (eta := self._eta()) is not None:
            metrics["eta_seconds"] = eta
        if (memory := _peak_memory(self._run.device)) is not None:
            metrics["peak_memory_gib"] = memory / 2**30
        return {f"perf/{name}": value for name, value in metrics.items()}

    def _rates(self, work: Mapping[str, float], seconds: float) -> dict[str, float]:
        ranks, flops = self._run.world_size, self._flops(work)
        amounts = {
            "samples": work.get("count/samples"),
            "tokens": work.get("count/tokens"),
            "tflops": flops and flops / 1e12,
        }
        rates = {f"{name}_per_sec": n / seconds for name, n in amounts.items() if n is not None}
        if ranks > 1:
            rates |= {f"{name}_per_device": rate / ranks for name, rate in rates.items()}
        if flops is not None and self._peak is not None:
            rates["mfu"] = flops / seconds / (self._peak * ranks)
            if rates["mfu"] > 1:
                self._warn_of_mfu(rates["mfu"], counted="count/flops" in work)
        return rates

    def _warn_of_mfu(self, mfu: float, *, counted: bool) -> None:
        if self._run.rank > 0 or self._warned_of_mfu:
            return
        self._warned_of_mfu = True
        if counted:
            flops = "the task counts too many: run.count('flops', n) takes this rank's batch only"
        else:
            flops = (
                "the estimate is too high, as it is with large embedding tables or experts: "
                "have the task call run.count('flops', n)"
            )
        logger.warning(
            "perf/mfu is %.3g, but no device can exceed 1. Either the peak (%s) is too low: set "
            "plugins.throughput.peak_flops to one device's FLOP/s in the precision that it "
            "computes in. Or the FLOPs are wrong because %s.",
            mfu,
            self._peak_source,
            flops,
        )

    def _flops(self, work: Mapping[str, float]) -> float | None:
        if "count/flops" in work:
            self._log_once("FLOPs come from the task's 'flops' counter")
            return work["count/flops"]
        if "count/tokens" not in work:
            self._log_once(
                "no TFLOP/s or MFU: have the task call run.count with 'flops' or 'tokens'"
            )
            return None
        if not self._can_estimate:
            self._log_once(
                "no TFLOP/s or MFU: tokens do not tell the work of named or repeated updates. "
                "Have the task call run.count('flops', n)"
            )
            return None
        # A weight costs a token one multiply and one add in each of three products: the forward
        # pass, the gradient of the input, and its own gradient, which a frozen weight goes without.
        parameters = [p for p in self._run.model.parameters() if not is_lazy(p)]
        per_token = sum(p.numel() * (6 if p.requires_grad else 4) for p in parameters)
        self._log_once(
            f"FLOPs are estimated at {per_token:.3g} a token: 6 for each trained parameter and 4 "
            "for each frozen one. For an exact count, have the task call run.count('flops', n)"
        )
        return per_token * work["count/tokens"] - work.get("count/skipped_flops", 0)

    def _eta(self) -> float | None:
        """The seconds left. Unlike the rates, this includes validation and saves."""
        run = self._run
        if run.stop_reason is not None or run.step == run.total_steps:
            return 0.0
        later_steps = run.step - self._start_step - 1  # the first one compiles and starts workers
        if run.total_steps is None or later_steps < 1:
            return None
        seconds = self._last_step_ended - self._first_step_ended
        return max(0, run.total_steps - run.step) * seconds / later_steps

    def _find_peak(self, option: float | Literal["measure"] | None) -> tuple[float | None, str]:
        """One device's FLOP/s, and a description of that number and its source."""
        run = self._run
        name = device_name(run.device)
        kind = matmul_dtype(run.model, run.config.train.precision, run.device)
        if option is None:
            peak, source = listed_peak(name, kind), f"listed for {name} in {kind}"
        elif option == "measure":
            peak, source = measured_peak(run.device, kind), f"measured on {name} in {kind}"
        else:
            peak, source = option, "from peak_flops"
        if peak is None:
            self._log_once(
                f"no MFU: the peak of {name} in {kind} is unknown. Set "
                "plugins.throughput.peak_flops to one device's FLOP/s, or to 'measure'"
            )
        else:
            source = f"{peak / 1e12:.4g} TFLOP/s a device, {source}"
            self._log_once(f"MFU is against a peak of {source}")
        return peak, source

    def _log_once(self, notice: str) -> None:
        if self._run.rank == 0 and notice not in self._logged:
            self._logged.add(notice)
            logger.info("%s", notice)


def _peak_memory(device: torch.device) -> int | None:
    """In bytes. MPS keeps no peak."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return None
