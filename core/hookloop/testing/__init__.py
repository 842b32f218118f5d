"""For the tests of a plugin or a task. It needs no test runner. docs/plugins.md shows it in use."""

from hookloop.testing._comparison import differences, snapshot
from hookloop.testing._conformance import check_plugin
from hookloop.testing._processes import on_ranks
from hookloop.testing._recorder import EventRecorder
from hookloop.testing._stand_in.device import stand_in_device
from hookloop.testing._task import TinyTask

__all__ = [
    "EventRecorder",
    "TinyTask",
    "check_plugin",
    "differences",
    "on_ranks",
    "snapshot",
    "stand_in_device",
]
