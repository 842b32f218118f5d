"""What may or may not be installed: hookloop-telemetry, and each of Lightning's two namespaces."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

try:
    from hookloop_telemetry import LaunchTracker, Telemetry
except ModuleNotFoundError as error:
    if error.name != "hookloop_telemetry":
        raise
    raise ModuleNotFoundError(
        "TelemetryCallback and HOOKLOOP_TELEMETRY_DIR need the package hookloop-telemetry. "
        "In hookloop's checkout, run: pip install . ./plugins/telemetry ./plugins/lightning",
        name=error.name,
    ) from None

__all__ = ["ASYNC_IO", "Callback", "LaunchTracker", "Telemetry", "process_rank"]


def _installed_namespaces() -> list[ModuleType]:
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(importlib.import_module(name))
        except ModuleNotFoundError as error:
            if error.name not in (name, name.partition(".")[0]):
                raise
    if not found:
        raise ModuleNotFoundError("TelemetryCallback needs Lightning. Run: pip install lightning")
    return found


_NAMESPACES = _installed_namespaces()

ASYNC_IO = tuple(each.plugins.io.AsyncCheckpointIO for each in _NAMESPACES)

if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:

    class Callback(*(each.Callback for each in _NAMESPACES)):
        """A callback of each namespace, because their classes are unrelated."""


def process_rank() -> int:
    """This process's rank by Lightning's reckoning, which needs no Trainer."""
    return int(_NAMESPACES[0].utilities.rank_zero_only.rank)
