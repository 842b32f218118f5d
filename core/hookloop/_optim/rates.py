"""The learning rates of some optimizers: their schedulers, and `run.lr_scale` on top."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from hookloop._metrics.sums import keep
from hookloop._optim.scheduling import Schedule


class Rates:
    """Owns each optimizer's schedule, and the record of the rates that the last update used."""

    def __init__(self, schedules: Sequence[Schedule]) -> None:
        self.schedules = schedules
        self.used: Mapping[str, Tensor | float] = {}
        """By metric name. After a skipped update, they are the rates that it would have used."""
        self._optimizers = [schedule.optimizer for schedule in schedules]

    def use(self, scale: float, step_optimizers: Callable[[], object] | None) -> None:
        """The rates are scaled for the update only, as many schedulers build on the last rate."""
        scheduled = []
        if scale != 1:
            groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
            scheduled = [(group, group["lr"]) for group in groups if "lr" in group]
        for group, rate in scheduled:
            group["lr"] = rate * scale
        try:
            if step_optimizers is not None:
                step_optimizers()
            self.used = self._by_name()
        finally:
            for group, rate in scheduled:
                group["lr"] = rate

    def advance(self, step: int, *, updated: bool) -> None:
        for schedule in self.schedules:
            schedule.advance(step, updated=updated)

    def _by_name(self) -> dict[str, Tensor | float]:
        rates: dict[str, Tensor | float] = {}
        for index, optimizer in enumerate(self._optimizers):
            for group in optimizer.param_groups:
                if (rate := group.get("lr")) is not None:
                    rates.setdefault("train/lr", keep(rate))
                    if name := group.get("name") or index:
                        rates.setdefault(f"train/lr/{name}", keep(rate))
        return rates

    def state_dict(self) -> dict[str, float]:
        return {name: float(rate) for name, rate in self.used.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.used = state
