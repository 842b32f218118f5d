"""hookloop's telemetry under Lightning's own Trainer.

Every Trainer imports this module, for the entry point, so it imports next to nothing.
"""

import os

VARIABLE = "HOOKLOOP_TELEMETRY_DIR"


def from_environment() -> list[object]:
    """The callbacks that Lightning adds to each Trainer: none, unless the variable is set."""
    if not (folder := os.environ.get(VARIABLE)):
        return []
    from hookloop_lightning._telemetry.callback import EnvironmentCallback

    return [EnvironmentCallback(folder)]
