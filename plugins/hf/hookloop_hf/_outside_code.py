"""Finds the code of other plugins, and of subclasses, that a shortcut could mislead."""

import inspect
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from hookloop import Run, hookimpl

_MARKS = f"{hookimpl.project_name}_impl"
"""Where pluggy keeps what `@hookimpl` was given."""
_KNOWN_PACKAGES = {"torch", "transformers", "peft", "accelerate", "hookloop", "hookloop_debug"}
"""Their module hooks work on inputs of any shape. A replay's must not change the pass."""


def outside_implementations(run: Run, hooks: Container[str]) -> list[str]:
    """The implementations of `hooks`, as `Class.method`, apart from ours and the observers'."""
    return [
        f"{type(plugin).__name__}.{name}"
        for plugin in run.plugins.values()
        if not _is_observer(plugin)
        for name, method, hook in _methods_of(plugin)
        if hook in hooks and _package_of(method) != __package__
    ]


class ModuleHooks:
    """Owns a view of a model's forward hooks, which a plugin may add at any time."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        plugins = run.plugins.values()
        observing = {_package_of(each) for each in plugins if _is_observer(each)}
        steering = {_package_of(each) for each in plugins if not _is_observer(each)}
        # To heed an observer's hooks would be to let it change the training.
        self._harmless = _KNOWN_PACKAGES | (observing - steering)
        self._tables = [
            (name or "the model", table)
            for name, module in model.named_modules()
            for table in (module._forward_pre_hooks, module._forward_hooks)
        ]

    def hooked_module(self) -> str | None:
        """The name of a module with a hook that may expect padded rows or whole logits."""
        for name, table in self._tables:
            if table and not self._harmless.issuperset(map(_package_of, table.values())):
                return name
        return None


def _methods_of(plugin: object) -> Iterator[tuple[str, object, str]]:
    """Each marked method's name, the method, and the hook that it implements."""
    for name, member in inspect.getmembers_static(plugin):
        method = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        for each in (member, method):
            if marks := inspect.getattr_static(each, _MARKS, None):
                yield name, method, marks.get("specname") or name
                break


def _is_observer(plugin: object) -> bool:
    return getattr(plugin, "observer", False) is True


def _package_of(code: Any) -> str:
    """Of a function, a partial one, or an object's class."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]
