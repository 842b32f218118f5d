"""A PyTorch training loop whose every event is a pluggy hook.

What is exported here, with the hooks in `hookloop.hookspecs`, is the whole public API.
"""

import importlib
from typing import TYPE_CHECKING

from hookloop._config.problems import ConfigError
from hookloop._plugins.markers import hookimpl, hookspec

if TYPE_CHECKING:
    from hookloop._api import evaluate, train
    from hookloop._metrics.mean import Mean
    from hookloop._run import Run
    from hookloop._task import Task

__all__ = ["ConfigError", "Mean", "Run", "Task", "evaluate", "hookimpl", "hookspec", "train"]

__version__ = "0.2.0"

# These need torch, which takes seconds to import, so `hookloop --help` must not load them.
_HOMES = {
    "Mean": "_metrics.mean",
    "Run": "_run",
    "Task": "_task",
    "train": "_api",
    "evaluate": "_api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hookloop' has no attribute '{name}'")
        return getattr(importlib.import_module(f"hookloop.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
