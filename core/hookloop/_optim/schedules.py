"""The `schedule` section: the share of its base rate that each update uses."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import attrs
from attrs.validators import ge, le, lt, optional
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hookloop._config import options
from hookloop._config.problems import ConfigError
from hookloop._config.schema import DEFAULT_USE
from hookloop._config.tree import Node, Text
from hookloop._config.writer import plain_options
from hookloop._optim.clock import Clock, Interval, Progress
from hookloop._plugins.locate import locate

Factor = Callable[[int, Any], float]
"""From the steps done and the total, which may be None, to a multiplier on the base rate."""


NO_PLATEAU = "a schedule sees no metric. Use the plateau plugin, or set run.lr_scale in your own."


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@attrs.frozen(kw_only=True)
class Constant:
    """The base rate throughout."""

    needs_total: ClassVar[bool] = False

    warmup_steps: int = attrs.field(default=0, validator=ge(0))
    """The rate rises linearly over these first steps; the last of them has the base rate."""
    warmup_ratio: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The warm-up as a share of the run, rounded up, in place of `warmup_steps`."""

    def __attrs_post_init__(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set. Leave one out.")

    def __call__(self, step: int, total_steps: int) -> float:
        warmup = self._warmup(total_steps)
        if step < warmup:
            return (step + 1) / warmup
        return self._after_warmup(step - warmup, total_steps)

    def _warmup(self, total_steps: int) -> int:
        if not self.warmup_ratio:
            return self.warmup_steps
        return math.ceil(round(self.warmup_ratio * total_steps, 6))  # 0.07 * 100 is just over 7.

    def _after_warmup(self, step: int, total_steps: int) -> float:
        return 1.0


@attrs.frozen(kw_only=True)
class Linear(Constant):
    """Falls in a straight line from the warm-up's end to the run's."""

    needs_total: ClassVar[bool] = True

    min_ratio: float = attrs.field(default=0.0, validator=[ge(0), le(1)])
    """The share of the base rate at which the decay ends."""

    def _after_warmup(self, step: int, total_steps: int) -> float:
        return self.min_ratio + (1 - self.min_ratio) * self._height(step, total_steps)

    def _progress(self, step: int, total_steps: int) -> float:
        return min(1.0, step / max(1, total_steps - self._warmup(total_steps)))

    def _height(self, step: int, total_steps: int) -> float:
        return 1 - self._progress(step, total_steps)


@attrs.frozen(kw_only=True)
class Cosine(Linear):
    """Falls along half a cosine from the warm-up's end to the run's."""

    def _height(self, step: int, total_steps: int) -> float:
        return _half_cosine(self._progress(step, total_steps))


@attrs.frozen(kw_only=True)
class CosineRestarts(Linear):
    """Falls along half a cosine in each period, then jumps back to the base rate."""

    needs_total: ClassVar[bool] = False

    period: int = attrs.field(validator=ge(1))
    """The steps of the first period, which starts after the warm-up."""
    growth: int = attrs.field(default=1, validator=ge(1))
    """Each period is this many times as long as the one before."""

    def _height(self, step: int, total_steps: int) -> float:
        period = self.period
        while self.growth > 1 and step >= period:
            step, period = step - period, period * self.growth
        return _half_cosine(step % period / period)


@attrs.frozen(kw_only=True)
class WarmupStableDecay(Linear):
    """Holds the base rate, and decays only over the run's last steps."""

    decay_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The length of the decay. Default: a tenth of the run."""
    decay: Literal["linear", "cosine", "sqrt"] = "linear"
    """Its shape. `sqrt` is one minus the square root of the progress."""

    def _height(self, step: int, total_steps: int) -> float:
        length = self.decay_steps or max(1, total_steps // 10)
        steps_left = total_steps - self._warmup(total_steps) - step
        progress = min(1.0, max(0.0, 1 - steps_left / length))
        if self.decay == "cosine":
            return _half_cosine(progress)
        return 1 - (math.sqrt(progress) if self.decay == "sqrt" else progress)


BUILT_IN = {
    "constant": Constant,
    "linear": Linear,
    "cosine": Cosine,
    "cosine_restarts": CosineRestarts,
    "wsd": WarmupStableDecay,
}


class FactorScheduler(LRScheduler):
    """Its rates follow from the step alone, so a resumed run can take on a new schedule."""

    def __init__(
        self, optimizer: Optimizer, factor: Factor, total_steps: Callable[[], int | None]
    ) -> None:
        self.is_flat = factor == Constant()
        """Whether it is the default, which is no schedule at all."""
        self._factor = factor
        self._total_steps = total_steps
        if not self.is_flat and any(group["lr"] is None for group in optimizer.param_groups):
            raise ConfigError(
                f"{type(optimizer).__name__} chooses its own rate, so there is none to schedule. "
                "Give it an 'lr', or leave out the schedule."
            )
        if isinstance(optimizer, Optimizer):
            super().__init__(optimizer)
        else:
            self._attach_to_wrapper(optimizer)

    def _attach_to_wrapper(self, wrapper: Any) -> None:
        """torch's constructor refuses a wrapper that is no Optimizer, as ScheduleFreeWrapper is."""
        self.optimizer = wrapper
        for group in wrapper.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.seek(0)

    def may_rise(self) -> bool:
        ahead = self._factor(self.last_epoch + 1, self._total_steps())
        return ahead > self.factor() or isinstance(self._factor, CosineRestarts)

    def factor(self) -> float:
        factor = self._factor(self.last_epoch, self._total_steps())
        if not 0 <= factor < math.inf:
            raise ValueError(
                f"the schedule gave the factor {factor} for step {self.last_epoch + 1}."
            )
        return factor

    def get_lr(self) -> list[Any]:
        """A group that has only just been added has no base rate yet, and keeps its rate."""
        factor, groups = self.factor(), self.optimizer.param_groups
        return [g["initial_lr"] * factor if _has_base(g) else g["lr"] for g in groups]

    def seek(self, step: int) -> None:
        self.last_epoch = step
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1)

    def get_last_lr(self) -> list[Any]:
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}


def _has_base(group: dict[str, Any]) -> bool:
    """An optimizer that chooses its own rate, as transformers' Adafactor does, has None."""
    return group.get("initial_lr") is not None


@attrs.frozen
class ScheduleRecipe:
    """Owns the validated `schedule` section, from which it builds an optimizer's scheduler."""

    use: str
    _target: Any
    _options: dict[str, Any]
    _factor: Factor | None
    """None for a subclass of LRScheduler."""
    interval: Interval | None
    """None if the config does not say."""
    _node: Node

    @classmethod
    def read(cls, node: Node) -> "ScheduleRecipe":
        use = node.child("use")
        use = use.holding(Text(DEFAULT_USE["schedule"])) if use.is_null else use
        if isinstance(use.value, Text) and use.value.text in lr_scheduler.__all__:
            raise use.error(f"write torch.optim.lr_scheduler:{use.value.text}.")
        found, rest = locate(use, BUILT_IN), node.without("use")
        interval: Interval | None = None
        target = found.target
        if not _takes(target, "interval"):  # Otherwise the option is the schedule's own.
            rest = rest.without("interval")
            if not node.child("interval").is_null:
                interval = options.read(node.child("interval"), Interval)  # type: ignore[arg-type]
        if isinstance(target, type) and issubclass(target, ReduceLROnPlateau):
            raise use.error(NO_PLATEAU)
        if isinstance(target, type) and issubclass(target, LRScheduler):
            given = options.read_arguments(rest, target, skip=1)
            return cls(found.use, target, given, None, interval, node)
        if attrs.has(target) and callable(factor := options.read(rest, target)):
            return cls(found.use, target, plain_options(factor, rest), factor, interval, node)
        if inspect.isfunction(target) and len(inspect.signature(target).parameters) >= 2:
            given = options.read_arguments(rest, target, skip=2)
            return cls(found.use, target, given, functools.partial(target, **given), interval, node)
        raise use.error(
            f"{found.use} is no schedule. Name an LRScheduler, or a function or callable attrs "
            "class that takes (step, total_steps) and returns a multiplier on the rate."
        )

    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self._target).parameters.values()
        return {"interval": "step"} | plain_options({p.name: p.default for p in parameters})

    def resolved(self) -> dict[str, Any]:
        interval = {} if self.interval is None else {"interval": self.interval}
        return {"use": self.use, **plain_options(self._options), **interval}

    @property
    def has_only_interval(self) -> bool:
        return self.interval is not None and len(self._node.entries()) == 1

    @property
    def follows_total(self) -> bool:
        """Whether the rates can depend on the run's length. A function is always handed it."""
        if self._factor is None:
            return _takes(self._target, "total_steps")
        return self._needs_total or not hasattr(self._target, "needs_total")

    @property
    def fixes_total(self) -> bool:
        """Whether the scheduler takes the run's length once and for all, when it is built."""
        return self._factor is None and self.follows_total

    @property
    def _needs_total(self) -> bool:
        has_ratio = isinstance(self._factor, Constant) and self._factor.warmup_ratio > 0
        return has_ratio or bool(getattr(self._target, "needs_total", False))

    def clock(self, progress: Progress) -> Clock:
        return Clock(progress, self.interval or "step")

    def check_total(self, clock: Clock) -> None:
        total, unit = clock.total(), clock.interval
        if total is None and self._needs_total:
            raise self._node.error(
                f"'{self.use}' must know the run's length, and the data has none. "
                f"Set train.{unit}s."
            )
        warmup = self._factor.warmup_steps if isinstance(self._factor, Constant) else 0
        if unit == "epoch" and total is not None and warmup > total:
            raise self._node.child("warmup_steps").error(
                f"with `interval: epoch` this counts epochs, and the run has only {total}. "
                "Give the warm-up in epochs, or as warmup_ratio."
            )

    def build(self, optimizer: Optimizer, clock: Clock) -> LRScheduler:
        if (factor := self._factor) is None:
            return self._build_class(optimizer, clock)
        return FactorScheduler(optimizer, factor, clock.total)

    def _build_class(self, optimizer: Optimizer, clock: Clock) -> LRScheduler:
        given = self._options
        if self.follows_total and given.get("total_steps") is None and given.get("epochs") is None:
            if clock.progress.token_budget is not None:
                raise self._node.error(
                    f"{self.use} fixes its steps at the start, and train.tokens leaves them open. "
                    "Use a built-in schedule, such as cosine, or give the length as train.steps."
                )
            given = given | {"total_steps": clock.total()}
        try:
            scheduler: LRScheduler = self._target(optimizer, **given)
        except ValueError as error:
            raise self._node.error(f"{self.use} refuses these options: {error}") from error
        return scheduler


def _takes(target: Any, name: str) -> bool:
    try:
        return name in inspect.signature(target).parameters
    except (TypeError, ValueError):  # It has no signature, and will be refused as no schedule.
        return False
