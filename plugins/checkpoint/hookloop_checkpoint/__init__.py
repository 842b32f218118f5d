"""Saves a hookloop run in the background, with checksums, and resumes it exactly."""

import importlib
from typing import TYPE_CHECKING

from hookloop_checkpoint._format import CheckpointError

if TYPE_CHECKING:
    from hookloop_checkpoint._options import Best
    from hookloop_checkpoint._plugin import Checkpoint
    from hookloop_checkpoint._reader import load
    from hookloop_checkpoint._remote.reading import logs_of
    from hookloop_checkpoint._remote.storage import Storage

__all__ = ["Best", "Checkpoint", "CheckpointError", "Storage", "load", "logs_of"]

# Some of these need torch, which takes seconds to import. Listing and rolling back do without it.
_HOMES = {
    "Best": "_options",
    "Checkpoint": "_plugin",
    "Storage": "_remote.storage",
    "load": "_reader",
    "logs_of": "_remote.reading",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
