"""Runs a LightningModule under hookloop, and hookloop's telemetry under Lightning's Trainer."""

import importlib

# Every Trainer imports this package, for its entry point, so the names load only when asked for.
_MODULES: dict[str, str] = {"TelemetryCallback": "_telemetry.callback"}

__all__: list[str] = ["TelemetryCallback"]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
