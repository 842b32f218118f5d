"""Runs a LightningModule under hookloop, and hookloop's telemetry under Lightning's Trainer."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hookloop_lightning._task import LightningTask
    from hookloop_lightning._telemetry.callback import TelemetryCallback

# Every Trainer imports this package, for its entry point, so the names load only when asked for.
_MODULES = {"LightningTask": "_task", "TelemetryCallback": "_telemetry.callback"}

__all__ = ["LightningTask", "TelemetryCallback"]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
