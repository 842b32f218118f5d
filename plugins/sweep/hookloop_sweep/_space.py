"""The values that a sweep may give its options."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import attrs

from hookloop import ConfigError, RawValue
from hookloop_sweep._options import Range
from hookloop_sweep._record import SEED, Point

MOST_TRIALS = 10_000

Override = str | tuple[str, RawValue]


@attrs.frozen
class Choices:
    """Owns the listed values of one option."""

    texts: Sequence[str]

    @property
    def size(self) -> int:
        return len(self.texts)

    def values(self) -> Sequence[str]:
        return self.texts

    def extremes(self) -> Sequence[str]:
        return self.texts

    def holds(self, text: str) -> bool:
        return text in self.texts


@attrs.frozen
class Interval:
    """Owns the range of one option, and how a number from it is rounded and spelt."""

    low: float
    high: float
    log: bool
    step: float | None
    is_whole: bool

    @property
    def size(self) -> int:
        """How many values it has. With no step it has more, but rounding leaves at least these."""
        if self.step is None:
            return 500
        return int((_decimal(self.high) - _decimal(self.low)) / _decimal(self.step)) + 1

    def values(self) -> Sequence[str]:
        return [self.spell(self.nth(index)) for index in range(self.size)]

    def nth(self, index: int) -> float:
        return float(_decimal(self.low) + index * _decimal(self.step or 0))

    @property
    def top(self) -> float:
        """The highest value, which is below `high` if the steps do not land on that."""
        return self.high if self.step is None else self.nth(self.size - 1)

    def extremes(self) -> Sequence[str]:
        return [self.spell(self.low), self.spell(self.top)]

    def holds(self, text: str) -> bool:
        with suppress(ValueError, OverflowError):
            return self.low <= float(text) <= self.top and self.spell(float(text)) == text
        return False

    def spaced(self, count: int) -> list[str]:
        """`count` evenly spaced values, or fewer if some round to the same."""
        shares = [index / (count - 1) for index in range(count)]
        low, high = self.low, self.high
        numbers = [low * (high / low) ** s if self.log else low + (high - low) * s for s in shares]
        return list(dict.fromkeys(map(self.spell, numbers)))

    def spell(self, number: float) -> str:
        """Rounds to about a thousandth of the range, so that a person can read and type it."""
        if self.step is not None:
            number = self.nth(round((number - self.low) / self.step))
        elif not any(math.isclose(number, end) for end in (self.low, self.high)):
            width = number * math.log(self.high / self.low) if self.log else self.high - self.low
            number = round(number, 3 - math.floor(math.log10(width)))
        number = min(max(number, self.low), self.top) + 0.0  # The sum makes 0 of -0.
        return str(round(number)) if self.is_whole else repr(float(f"{number:.12g}"))


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))


class Space:
    """Owns the varied options. A *setting* is a value for each of them but the seed."""

    def __init__(
        self,
        given: Mapping[str, Range | Sequence[RawValue] | Sequence[str]],
        resolve: Callable[[Sequence[Override]], Mapping[str, Any]],
    ) -> None:
        """`resolve` gives the config for some overrides. It shows which options are integers."""
        self._written: dict[tuple[str, str], RawValue] = {}
        for key, values in given.items():
            listed = [values.low, values.high] if isinstance(values, Range) else values
            _check_list(key, [str(value) for value in listed])
            self._written |= {(key, str(v)): v for v in listed if isinstance(v, RawValue)}
        firsts = {k: str(v.low if isinstance(v, Range) else v[0]) for k, v in given.items()}
        lasts = firsts | {k: str(v.high) for k, v in given.items() if isinstance(v, Range)}
        ends = [resolve(self.overrides(point)) for point in (firsts, lasts)]

        self.dimensions: dict[str, Choices | Interval] = {}
        for key, values in given.items():
            if isinstance(values, Range):
                is_whole = all(isinstance(value_at(config, key), int) for config in ends)
                self.dimensions[key] = _from_range(key, values, is_whole=is_whole)
            else:
                self.dimensions[key] = Choices([str(value) for value in values])
        seeds = self.dimensions.pop(SEED, None)
        require_few(seeds.size if seeds else 1)
        self.seeds: list[Point] = [{SEED: text} for text in seeds.values()] if seeds else [{}]
        """What each setting is repeated with."""

    @property
    def size(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions.values())

    def grid(self) -> list[Point]:
        for key, dimension in self.dimensions.items():
            if isinstance(dimension, Interval) and dimension.step is None:
                raise ConfigError(
                    f"sweep.options: a grid cannot cover the whole range of {key}. Give the range "
                    "'points' or a 'step', or set 'trials' to search it."
                )
        require_few(self.size * len(self.seeds))
        rows = itertools.product(*(dimension.values() for dimension in self.dimensions.values()))
        return [dict(zip(self.dimensions, row, strict=True)) for row in rows]

    def extremes(self) -> Iterator[Point]:
        """Settings among which is every listed value, and each end of every range."""
        first = {key: dimension.extremes()[0] for key, dimension in self.dimensions.items()}
        yield first
        for key, dimension in self.dimensions.items():
            yield from (first | {key: text} for text in dimension.extremes()[1:])

    def holds(self, setting: Point) -> bool:
        return setting.keys() == self.dimensions.keys() and all(
            self.dimensions[key].holds(text) for key, text in setting.items()
        )

    def overrides(self, point: Point) -> list[Override]:
        """A value from a file is passed on as it was read, with its line and its folder.

        A section comes before its options, which then win over it. A plugin's switch comes after
        them, since setting one of its options would switch it on again.
        """

        def order(item: tuple[str, str]) -> tuple[bool, int]:
            key, text = item
            is_plugin = key.startswith("plugins.") and key.count(".") == 1
            return is_plugin and not text.startswith("{"), key.count(".")

        return [
            (key, self._written[key, text]) if (key, text) in self._written else f"{key}={text}"
            for key, text in sorted(point.items(), key=order)
        ]


def require_few(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise ConfigError(
            f"the sweep has {trials:,} trials, and the most is {MOST_TRIALS:,}. List fewer "
            "values, or set sweep.trials to search among them."
        )


def value_at(config: Mapping[str, Any], key: str) -> Any:
    """The value of a dotted key, or `...` if the config has none, as for a plugin that is off."""
    value: Any = config
    for name in key.split("."):
        value = value.get(name, ...) if isinstance(value, Mapping) else ...
    return value


def _check_list(key: str, texts: Sequence[str]) -> None:
    if key in ("run", "run.dir"):
        raise ConfigError(f"{key} cannot be varied: each trial gets a subfolder of one run.dir.")
    if not texts:
        raise ConfigError(f"sweep.options: {key} has no values. List some, or leave it out.")
    if repeated := [text for text in texts if texts.count(text) > 1]:
        raise ConfigError(f"{key} has the value {repeated[0]} twice. To repeat, vary run.seed.")


def _from_range(key: str, given: Range, *, is_whole: bool) -> Choices | Interval:
    if is_whole and given.step is not None and not given.step.is_integer():
        raise ConfigError(f"sweep.options: {key} is a whole number, so its step must be one too.")
    step = given.step or (1 if is_whole else None)
    interval = Interval(*given.ends(), given.log, step, is_whole)
    require_few(given.points or 1)
    return Choices(interval.spaced(given.points)) if given.points else interval
