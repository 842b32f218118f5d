"""Makes a step count as a whole or not at all, so that a failed step is never saved."""

import attrs

from hookloop._data.feed import Feed
from hookloop._loop.footprint import Footprint
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._loop.step_batches import StepBatches
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows
from hookloop._optim.updates import Updates


@attrs.frozen(kw_only=True, eq=False)
class Transaction:
    """Owns the moments at which the other owners begin a step, count it, or undo it.

    It encloses a step. The position and the data's cursor move only if the step succeeds.
    """

    _position: Position
    _requests: Requests
    _metrics: Metrics
    _rows: Rows
    _feed: Feed
    _batches: StepBatches
    _updates: Updates
    _footprint: Footprint

    def __enter__(self) -> None:
        self._metrics.commit()
        self._footprint.mark_step()
        self._updates.begin_step()
        self._requests.begin_step()
        self._position.begin_step()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._batches.release()
            self._feed.finish_step()
            self._position.advance()
            self._rows.next_step()

    def roll_back(self) -> None:
        """Forgets what a step that failed before its update has reported and asked for."""
        self._metrics.roll_back()
        self._updates.roll_back()
        self._requests.roll_back()
