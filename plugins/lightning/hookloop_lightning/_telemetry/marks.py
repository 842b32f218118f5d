"""The spans that the application marks."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from hookloop_lightning._telemetry.imports import LaunchTracker

if TYPE_CHECKING:
    from hookloop_telemetry import Span

_OF_A_STEP = ("step", "data_wait", "forward", "backward", "optimizer")
_RESERVED = ("application", "training", *_OF_A_STEP, "checkpoint_write")


@attrs.define(eq=False)
class Mark:
    """One marked span, and the span that records it in the launch under way."""

    name: str
    attributes: dict[str, object]
    start: int
    end: int | None = None
    error: BaseException | None = None
    span: "Span | None" = None


class Marks:
    """Owns the marks that are open, and those that wait because no launch is under way."""

    def __init__(self) -> None:
        self.open: list[Mark] = []
        self._waiting: list[Mark] = []
        """Each mark once for its start and once for its end, in the order in which they came."""
        self._tracker: LaunchTracker | None = None

    def begin(self, name: str, attributes: Mapping[str, object]) -> Mark:
        if not isinstance(name, str) or not name or name in _RESERVED:
            raise ValueError(
                f"a span cannot be named {name!r}. Choose a text other than "
                f"{', '.join(_RESERVED)}, which the report relies on."
            )
        plain = {key: _scalar(value) for key, value in attributes.items()}
        self.open.append(mark := Mark(name, plain, time.perf_counter_ns()))
        self._note(mark)
        return mark

    def end(self, mark: Mark, error: BaseException | None) -> None:
        mark.end, mark.error = time.perf_counter_ns(), error
        self.open.remove(mark)
        self._note(mark)

    def _note(self, mark: Mark) -> None:
        if self._tracker is None:
            self._waiting.append(mark)
        elif mark.span is None:
            mark.span = self._tracker.open(mark.name, mark.attributes, start=mark.start)
        else:
            self._tracker.close(mark.span, mark.error, end=mark.end)

    def record_in(self, tracker: LaunchTracker, start: int) -> None:
        """Gives the waiting marks, and then each new one, to a launch that began at `start`."""
        self._tracker, waiting, self._waiting = tracker, self._waiting, []
        for mark in waiting:
            mark.start = max(mark.start, start)
            self._note(mark)

    def start_over(self) -> None:
        """The launch has ended. A mark that is still open gets another span in the next one."""
        self._tracker, self._waiting = None, list(self.open)
        for mark in self.open:
            mark.span = None

    def for_a_copy(self) -> "Marks":
        """The finished marks that wait. A copy would never see the end of an open one."""
        marks = Marks()
        done = [mark for mark in self._waiting if mark.end is not None and mark.error is None]
        copies = {mark: attrs.evolve(mark) for mark in done}
        marks._waiting = [copies[mark] for mark in done]
        return marks


def _scalar(value: object) -> object:
    """`value` as both JSON and OpenTelemetry can hold it."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else str(value)
