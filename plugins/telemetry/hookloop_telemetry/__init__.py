"""Where a run's time goes: spans, goodput, what plugins cost, and torch.profiler."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hookloop_telemetry._job import Job, Phase
    from hookloop_telemetry._launch import LaunchTracker
    from hookloop_telemetry._plugin import Telemetry
    from hookloop_telemetry._profiler import Profiler
    from hookloop_telemetry._spans import Span
    from hookloop_telemetry._writes import BackgroundWrite

__all__ = ["BackgroundWrite", "Job", "LaunchTracker", "Phase", "Profiler", "Span", "Telemetry"]

# Most need torch, which takes seconds to import. The report and the OTLP sender do without it.
_HOMES = {
    "BackgroundWrite": "_writes",
    "Job": "_job",
    "LaunchTracker": "_launch",
    "Phase": "_job",
    "Profiler": "_profiler",
    "Span": "_spans",
    "Telemetry": "_plugin",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
