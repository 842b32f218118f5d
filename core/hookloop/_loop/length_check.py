"""Says so where the epochs turn out longer or shorter than the run's length has assumed."""

import logging

from hookloop._loop.position import Position

logger = logging.getLogger("hookloop")

_TOLERANCE = 0.01
"""Packing and bucketing vary an epoch by a few steps, which does no harm to a schedule."""


class LengthCheck:
    """Owns whether this launch has said that `run.total_steps` is off.

    A later epoch's length cannot be known beforehand: `set_epoch` may be costly, or depend on the
    model. Nor is the total corrected on the way, as the schedule would jump.
    """

    def __init__(self, position: Position, *, shapes_schedule: bool, speaks: bool) -> None:
        self._position = position
        self._shapes_schedule = shapes_schedule
        self._pending = speaks

    def after_epoch(self) -> None:
        position = self._position
        planned = position.planned_end_of_epoch()
        if not self._pending or planned is None:
            return
        if abs(position.step - planned) > _TOLERANCE * planned:
            self._pending = False
            follows = ", and the schedule that is laid out over it," * self._shapes_schedule
            logger.log(
                logging.WARNING if self._shapes_schedule else logging.INFO,
                "epoch %d ended at step %d, not %d: the training data's length has changed. So "
                "run.total_steps (%d)%s will not match the run. Give the run's length as "
                "train.steps instead of train.epochs.",
                *(position.epoch, position.step, planned, position.total_steps, follows),
            )
