"""One optimizer's scheduler, and what plugins do to the rates beside it."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hookloop._optim.clock import Clock
from hookloop._optim.schedules import FactorScheduler

logger = logging.getLogger("hookloop")


class Joining(NamedTuple):
    """When a group was added in mid-run, and the base rate that its rate then amounted to."""

    step: int
    """The schedule's own count, which is the epoch with `interval: epoch`."""
    base: float


class Schedule:
    """Owns one optimizer's scheduler, the rates as it left them, and when groups were added."""

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler | None, clock: Clock, *, speaks: bool
    ):
        self.clock = clock
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.joinings: list[Joining] = []
        """One for each group that was added in mid-run and has been through a step."""
        self._built_groups = len(optimizer.param_groups)
        self._is_flat = isinstance(scheduler, FactorScheduler) and scheduler.is_flat
        self._speaks = speaks
        self._warned: set[str] = set()
        self._left = self._marks()

    def _marks(self) -> list[tuple[object, object]]:
        marks = []
        for group in self.optimizer.param_groups:
            rate, base = group.get("lr"), group.get("initial_lr")
            is_plain = type(rate) is type(base) is float
            marks.append((rate, base) if is_plain else (_mark(rate), _mark(base)))
        return marks

    def note_rates(self) -> None:
        """Takes the rates, as they are now, to be the scheduler's own."""
        self._left = self._marks()

    def written(self) -> list[int]:
        """The groups whose rate has been set by hand since the last step.

        A new base rate, which is set through `initial_lr`, is no conflict with the schedule.
        """
        pairs = enumerate(zip(self._marks(), self._left, strict=False))
        return [index for index, (now, then) in pairs if now[0] != then[0] and now[1] == then[1]]

    def end_step(self, *, updated: bool) -> None:
        """Moves on from the rates that this step's update has used."""
        if self.scheduler is None:
            return
        self._take_changes()
        if self.clock.interval == "epoch":
            if isinstance(self.scheduler, FactorScheduler):  # A base rate may have changed.
                self.scheduler.seek(self.clock.now())
        elif updated:
            self.scheduler.step()
        else:
            _step_quietly(self.scheduler)
        self._left = self._marks()

    def end_epoch(self) -> None:
        if self.scheduler is not None and self.clock.interval == "epoch":
            self._take_changes()
            _step_quietly(self.scheduler)
            self._left = self._marks()

    def _take_changes(self) -> None:
        if self._marks() != self._left:
            self._take_written_rates()
        for group in self.optimizer.param_groups[self._built_groups + len(self.joinings) :]:
            self._take_new_group(group)

    def _take_written_rates(self) -> None:
        for index in self.written():
            if self._is_flat:  # There is no schedule to speak of, so the rate holds.
                group = self.optimizer.param_groups[index]
                group["initial_lr"] = group["lr"]
            else:
                self._warn_once(
                    "a rate was written into param_groups, where the schedule may replace it at "
                    "the next step. To scale the schedule, set run.lr_scale. To set the rates by "
                    "hand, declare no schedule."
                )

    def _take_new_group(self, group: dict[str, Any]) -> None:
        """A rate given in mid-run is the group's rate now, as it is under torch's schedulers."""
        scheduler, rate, step = self.scheduler, group["lr"], self.clock.now()
        if not isinstance(scheduler, FactorScheduler):
            self.joinings.append(Joining(step, float(rate) / (self._share_of_base() or 1.0)))
            return
        is_given = float(rate) != float(self.optimizer.defaults["lr"]) and "initial_lr" not in group
        if is_given and (factor := scheduler.factor()) != 1:
            if factor > 0 and not scheduler.may_rise():
                rate = rate / factor
            else:  # Scaling the rate up could carry it far beyond what was meant.
                self._warn_once(
                    "a group was added to the optimizer while the schedule can still rise, so its "
                    "'lr' is taken as its base rate, which the schedule multiplies. To say which "
                    "base rate you mean, give the group an 'initial_lr' too."
                )
        self.joinings.append(Joining(step, float(group.setdefault("initial_lr", rate))))

    def _share_of_base(self) -> float:
        """How far the schedule has taken the first group's rate from its base rate."""
        first = self.optimizer.param_groups[0]
        base = float(first.get("initial_lr", 0.0))
        return float(first["lr"]) / base if base else 1.0

    def _warn_once(self, message: str) -> None:
        if self._speaks and message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def lay_out(self) -> None:
        """Takes a scheduler that is as it was built to where the run stands."""
        steps = self.clock.now()
        if isinstance(self.scheduler, FactorScheduler):
            self.scheduler.seek(steps)
        elif self.scheduler is not None:
            groups = self.optimizer.param_groups
            waiting, groups[self._built_groups :] = groups[self._built_groups :], []
            joinings = list(self.joinings)
            for step in range(steps):
                while joinings and joinings[0].step == step:
                    waiting[0]["lr"] = joinings.pop(0).base * (self._share_of_base() or 1.0)
                    groups.append(waiting.pop(0))
                _step_quietly(self.scheduler)
            groups += waiting

    def is_all_in_state(self) -> bool:
        """Whether the scheduler's `state_dict` fixes its rates, with no code of the user's."""
        return _is_all_in_state(self.scheduler)


def _is_all_in_state(scheduler: object) -> bool:
    inner: Sequence[object] = getattr(scheduler, "_schedulers", ())
    has_function = hasattr(scheduler, "lr_lambdas") or getattr(scheduler, "_scale_fn_custom", None)
    is_torchs = type(scheduler).__module__.startswith("torch.")
    return is_torchs and not has_function and all(map(_is_all_in_state, inner))


def _mark(rate: object) -> object:
    """Changes when the rate does, without a read from the device."""
    return (id(rate), rate._version) if isinstance(rate, Tensor) else rate


def _step_quietly(scheduler: LRScheduler) -> None:
    with warnings.catch_warnings():  # torch takes a step with no update before it for a mistake.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        scheduler.step()
