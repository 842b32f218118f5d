"""The learning rates of the optimizers: their schedules, and `run.lr_scale` on top."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hookloop._metrics.sums import keep
from hookloop._optim.scheduling import Schedule


class Rates:
    """Owns each optimizer's schedule, and the record of the rates that its last update used."""

    def __init__(self, schedules: Sequence[Schedule], named: Mapping[str, Sequence[Optimizer]]):
        self.schedules = schedules
        self.used: dict[str, Tensor | float] = {}
        """By metric name. After a skipped update, they are the rates that it would have used."""
        families = {f"train/{name}/lr": optimizers for name, optimizers in named.items()}
        self._families = families or {"train/lr": [each.optimizer for each in schedules]}
        """The optimizers whose rates are logged under each name."""
        self._stepped: set[Optimizer] = set()

    def use(
        self, optimizers: Sequence[Optimizer], scale: float, step: Callable[[], object] | None
    ) -> None:
        """The rates are scaled for the update only, as many schedulers build on the last rate."""
        scheduled = []
        if scale != 1:
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            scheduled = [(group, group["lr"]) for group in groups if "lr" in group]
        for group, rate in scheduled:
            group["lr"] = rate * scale
        try:
            if step is not None:
                step()
                self._stepped.update(optimizers)
            self._record(optimizers)
        finally:
            for group, rate in scheduled:
                group["lr"] = rate

    def _record(self, optimizers: Sequence[Optimizer]) -> None:
        rates: dict[str, Tensor | float] = {}
        for metric, family in self._families.items():
            for index, optimizer in enumerate(family if family[0] in optimizers else ()):
                for group in optimizer.param_groups:
                    if (rate := group.get("lr")) is not None:
                        rate = rate if type(rate) is float else keep(rate)
                        rates.setdefault(metric, rate)
                        if name := group.get("name") or index:
                            rates.setdefault(f"{metric}/{name}", rate)
        self.used = rates if len(self._families) == 1 else self.used | rates

    def follow_total(self) -> None:
        """Sets the first step's rates anew, for a run whose length has only now become known."""
        for schedule in self.schedules:
            if not schedule.written():
                schedule.lay_out()
                schedule.note_rates()

    def end_step(self) -> bool:
        """Moves every schedule on by a step. Returns whether any optimizer was stepped in it."""
        stepped, self._stepped = self._stepped, set()
        for schedule in self.schedules:
            schedule.end_step(updated=schedule.optimizer in stepped)
        return bool(stepped)

    def end_epoch(self) -> None:
        for schedule in self.schedules:
            schedule.end_epoch()

    def state_dict(self) -> dict[str, float]:
        return {name: float(rate) for name, rate in self.used.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.used = dict(state)
