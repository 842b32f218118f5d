"""What every experiment tracker's plugin has in common. docs/trackers.md is the manual.

The training loop only writes in the run folder (`_journal`). A process of its own (`_sender`), or a
command (`_command`), reads that folder (`_steps`) and sends it (`_transfer`) through the tracker's
`Connection`. Nothing here imports torch before the loop has.
"""

from hookloop.tracking._connection import Connection, Step, TrackedRun
from hookloop.tracking._plugin import Tracker

__all__ = ["Connection", "Step", "TrackedRun", "Tracker"]
