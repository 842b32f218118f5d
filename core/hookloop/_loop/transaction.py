"""Makes a step count as a whole or not at all, so that a failed step is never saved."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hookloop._data.feed import Feed
from hookloop._loop.batches import Batches
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows


class WeightWatch:
    """Owns a mark from which to tell whether anything has written to a trained parameter."""

    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self._parameters = parameters
        self._mark = 0

    def mark(self) -> None:
        self._mark = self._sum_of_versions()

    def untouched(self) -> bool:
        return self._mark == self._sum_of_versions()

    def _sum_of_versions(self) -> int:
        return sum([parameter._version for parameter in self._parameters()])


class Transaction:
    """Owns what it takes to undo the step under way.

    It encloses a step. The position and the data's cursor move only if the step succeeds.
    """

    def __init__(
        self,
        position: Position,
        requests: Requests,
        metrics: Metrics,
        rows: Rows,
        feed: Feed,
        batches: Batches,
        weights: WeightWatch,
    ) -> None:
        self._position = position
        self._requests = requests
        self._metrics = metrics
        self._rows = rows
        self._feed = feed
        self._batches = batches
        self._weights = weights
        self._lr_scale = 1.0

    def __enter__(self) -> None:
        self._metrics.commit()
        self._weights.mark()
        self._lr_scale = self._requests.lr_scale
        self._requests.allow_skip()
        self._position.begin_step()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._batches.release()
            self._feed.finish_step()
            self._position.advance()
            self._rows.next_step()

    def roll_back(self) -> None:
        """Forgets what a failed step has reported and asked for."""
        self._metrics.roll_back()
        self._requests.scale_rates(self._lr_scale)
