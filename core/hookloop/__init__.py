"""A PyTorch training loop whose every event is a pluggy hook.

The public API is what is exported here, in `hookloop.kit`, `hookloop.testing` and
`hookloop.tracking`, with the hooks in `hookloop.hookspecs`.
"""

import importlib
from typing import TYPE_CHECKING

from hookloop._config.problems import ConfigError
from hookloop._plugins.markers import hookimpl, hookspec

if TYPE_CHECKING:
    from hookloop._config.raw import RawValue
    from hookloop._launch.api import evaluate, predict, sandbox, train
    from hookloop._launch.sandbox import Sandbox
    from hookloop._launch.task import Task
    from hookloop._launch.template import ConfigTemplate
    from hookloop._loop.run import Run
    from hookloop._metrics.mean import Mean, add_to_loss
    from hookloop._model.freezing import freeze
    from hookloop._plugins.constructor import Constructor
    from hookloop._plugins.function import Function

__all__ = [
    "ConfigError",
    "ConfigTemplate",
    "Constructor",
    "Function",
    "Mean",
    "RawValue",
    "Run",
    "Sandbox",
    "Task",
    "add_to_loss",
    "evaluate",
    "freeze",
    "hookimpl",
    "hookspec",
    "predict",
    "sandbox",
    "train",
]

__version__ = "0.2.0"

# These need torch, which takes seconds to import, so `hookloop --help` must not load them.
_HOMES = {
    "ConfigTemplate": "_launch.template",
    "RawValue": "_config.raw",
    "Constructor": "_plugins.constructor",
    "Function": "_plugins.function",
    "Mean": "_metrics.mean",
    "add_to_loss": "_metrics.mean",
    "freeze": "_model.freezing",
    "Run": "_loop.run",
    "Sandbox": "_launch.sandbox",
    "Task": "_launch.task",
    "train": "_launch.api",
    "evaluate": "_launch.api",
    "predict": "_launch.api",
    "sandbox": "_launch.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hookloop' has no attribute '{name}'")
        return getattr(importlib.import_module(f"hookloop.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
