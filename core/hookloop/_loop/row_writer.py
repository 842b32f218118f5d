"""Puts a step's row together, writes it and announces it."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import attrs

from hookloop._loop.activity import Activity
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.events import Events
from hookloop._loop.position import Position
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows, join
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.rates import Rates


@attrs.frozen(kw_only=True, eq=False)
class RowWriter:
    """Owns the way from what was reported to metrics.jsonl and `on_metrics`."""

    _append: Callable[[int, Mapping[str, float]], None]
    _metrics: Metrics
    _rows: Rows
    _rates: Rates
    _mistakes: Mistakes
    _events: Events
    _position: Position
    _activity: Activity
    _auto_size: AutoSize | None

    @property
    def has_written(self) -> bool:
        """Whether the current step has a row."""
        return bool(self._rows.written)

    def write(self) -> None:
        """Called again for one step, it adds only the metrics that are new."""
        position, hooks = self._position, self._events.hooks
        self._activity.enter("events")
        self._events.seed("on_metrics")
        row = self._metrics.take_row(ends_epoch=position.epoch_over, written=self._rows.taken)
        if not self.has_written:
            self._mistakes.check_between_steps()
            row = join(self._core_metrics(), row, "the loop", "the task or a plugin")
            hooks.derive_metrics(metrics=row)
        self._announce(row)

    def write_scores(self) -> None:
        """Writes the evaluations' metrics alone, before there is a step to report on."""
        self._activity.enter("events")
        self._events.seed("on_metrics")
        self._announce({})

    def _announce(self, training: Mapping[str, float]) -> None:
        if row := self._rows.extend(self._position.step, training):
            self._append(self._position.step, row)
            self._events.hooks.on_metrics(metrics=MappingProxyType(row))

    def _core_metrics(self) -> dict[str, float]:
        found = {"epoch": self._position.epoch, **self._rates.used}
        found |= {f"count/{name}": total for name, total in self._metrics.counted().items()}
        if self._auto_size is not None:
            found["train/micro_batch_size"] = self._auto_size.smallest_in_training()
        return {name: float(value) for name, value in found.items()}
