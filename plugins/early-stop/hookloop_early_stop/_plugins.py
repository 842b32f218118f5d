"""Two responses to a metric that no longer improves: stopping, and lowering the rate."""

import logging

import attrs
from attrs.validators import ge, gt, lt

from hookloop import Run
from hookloop_early_stop._monitor import MetricMonitor, MonitorState

logger = logging.getLogger("hookloop.plateau")


@attrs.define(kw_only=True, eq=False)
class EarlyStop(MetricMonitor):
    """Ends the training when a validation metric no longer improves."""

    patience: int = attrs.field(default=5, validator=ge(1))
    """Stop after this many validations in a row without improvement."""

    def _respond(self, run: Run, record: MonitorState) -> None:
        if record.waited >= self.patience:
            run.stop(self._describe_plateau())


@attrs.define(kw_only=True, eq=False)
class Plateau(MetricMonitor):
    """Lowers the learning rate when a validation metric no longer improves."""

    patience: int = attrs.field(default=2, validator=ge(1))
    """Lower the rate after this many validations in a row without improvement."""
    factor: float = attrs.field(default=0.5, validator=[gt(0), lt(1)])
    """What the rate is multiplied by each time."""
    cooldown: int = attrs.field(default=0, validator=ge(0))
    """How many validations after a cut are not counted."""
    min_scale: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """Go no lower than this share of the schedule's rate."""

    def _respond(self, run: Run, record: MonitorState) -> None:
        if record.waited < self.patience:
            return
        record.waited, record.resting = 0, self.cooldown
        if run.lr_scale > self.min_scale:
            run.lr_scale = max(run.lr_scale * self.factor, self.min_scale)
            if run.rank == 0:
                reason, scale = self._describe_plateau(), run.lr_scale
                logger.info("%s, so the rate is now %.3g of the schedule's", reason, scale)
