"""One declared plugin, and the methods that it offers as hooks."""

import functools
import inspect
from collections.abc import Callable
from importlib.metadata import EntryPoint
from typing import Any

import attrs

from hookloop._config.problems import ConfigError
from hookloop._config.tree import Node
from hookloop._plugins.markers import PROJECT


@attrs.frozen
class Method:
    """One method of a plugin, with its hook marks."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any] | None
    """What `@hookimpl` was given, or None for a method that is not marked."""

    @property
    def hook(self) -> str:
        return self.option("specname") or self.name

    def option(self, name: str) -> Any:
        return (self.options or {}).get(name)


@attrs.define(eq=False)
class Plugin:
    """Owns one plugin's instance, with its name and how it was declared."""

    name: str
    instance: Any
    declared: Node | None = None
    """Its section of the config, unless it was passed from Python."""
    optional: bool = False
    entry_point: EntryPoint | None = None
    failed: bool = False
    """Whether it is optional and has been switched off after an exception."""

    @property
    def observes(self) -> bool:
        """Whether it has promised not to change the training."""
        return self.optional or getattr(self.instance, "observer", False) is True

    @property
    def has_state(self) -> bool:
        return hasattr(self.instance, "state_dict") and not self.failed

    @functools.cached_property
    def methods(self) -> list[Method]:
        found = []
        marker = f"{PROJECT}_impl"
        # Not dir() or getattr() on the instance: they run its code, and its __init__ may not have.
        for name in sorted({*dir(type(self.instance)), *getattr(self.instance, "__dict__", ())}):
            raw = inspect.getattr_static(self.instance, name, None)
            options = inspect.getattr_static(raw, marker, None)  # on functools.cache's object, say
            if options or inspect.isfunction(raw) or isinstance(raw, staticmethod | classmethod):
                function = getattr(self.instance, name)
                found.append(Method(name, function, options or getattr(function, marker, None)))
        return found

    def error(self, message: str, method: Method | None = None) -> ConfigError:
        if method is not None:
            code = getattr(inspect.unwrap(method.function), "__code__", None)
            where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
            message = f"{type(self.instance).__name__}.{method.name}{where} {message}"
        if self.declared is None:
            return ConfigError(f"plugin '{self.name}': {message}")
        return self.declared.error(message)
