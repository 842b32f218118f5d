"""Makes the task and the plugins that a config declares, or that Python passes in."""

import functools
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from hookloop._config import options
from hookloop._config.problems import ConfigError, Problems
from hookloop._config.tree import Node, Text
from hookloop._config.writer import plain_options
from hookloop._plugins.locate import Located, installed, locate
from hookloop._plugins.plugin import Plugin

logger = logging.getLogger("hookloop")

_RESERVED_OPTIONS = ("use", "optional")
_RESERVED_NAMES = ("task", "core")


class Declarations:
    """Owns the task and the plugins, in their order, with the options that each resolved to."""

    def __init__(
        self,
        tree: Node,
        task: object | None,
        instances: Iterable[object] | Mapping[str, object],
        problems: Problems,
    ) -> None:
        self.plugins: list[Plugin] = []
        self.resolved_task: dict[str, Any] = {}
        self.resolved_plugins: dict[str, Any] = {}
        self._problems = problems
        # The cache lasts for one config, so that a notebook sees a plugin that is installed later.
        self._locate = functools.partial(locate, scan=functools.cache(installed))
        with problems.gather():
            if task is None:
                self._declare_task(tree.child("task"))
            else:
                self._add_instance("task", task)
        with problems.gather():
            for name, node in tree.child("plugins").entries().items():
                with problems.gather():
                    self._declare_plugin(name, node)
        if isinstance(instances, Mapping):
            named = [(str(name), instance) for name, instance in instances.items()]
        else:
            named = [(_snake_case(type(instance).__name__), instance) for instance in instances]
        for name, instance in named:
            with problems.gather():
                self._add_instance(self._free_name(name), instance)

    def _declare_task(self, node: Node) -> None:
        node.entries()
        if node.child("use").is_null:
            raise node.error(
                "no task is named. Add one, as in `task: {use: my_task.py:MyTask}`, or pass "
                "`task=` to hookloop.train or hookloop.evaluate."
            )
        found = self._locate(node.child("use"))
        given = self._instantiate("task", found, node.without("use"), optional=False)
        self.resolved_task = {"task": {"use": found.use, **given}}

    def _declare_plugin(self, name: str, node: Node) -> None:
        if isinstance(node.value, Text) and not node.is_null:
            try:
                if not options.read(node, bool):
                    return
            except ConfigError:
                hint = "Give it {use: ..., option: ...}, nothing, or false to switch it off."
                raise node.error(
                    f"{node.describe()} is no way to declare a plugin. {hint}"
                ) from None
            node = node.holding({})
        if name in _RESERVED_NAMES or not re.fullmatch(r"[\w-]+", name):
            raise node.error("choose another name: letters, digits, _ and -, and not task or core.")
        optional = False
        if "optional" in node.entries():
            with self._problems.gather():
                optional = options.read(node.child("optional"), bool)
        use = node.child("use")
        try:
            found = self._locate(node.holding(Text(name, quoted=True)) if use.is_null else use)
        except ConfigError as error:
            if not optional:
                raise
            logger.warning("an optional plugin is left out: %s", error)
            return
        given = self._instantiate(name, found, node.without(*_RESERVED_OPTIONS), optional=optional)
        reserved = {"use": found.use if found.use != name else None, "optional": optional}
        self.resolved_plugins[name] = {k: v for k, v in reserved.items() if v} | given

    def _instantiate(
        self, name: str, found: Located, node: Node, *, optional: bool
    ) -> dict[str, Any]:
        """Adds the plugin and returns its options."""
        cls = found.target
        if not isinstance(cls, type):
            raise node.error(f"{found.use} is a {type(cls).__name__}. Name a class.")
        if taken := options.option_fields(cls).keys() & set(_RESERVED_OPTIONS):
            raise node.error(
                f"{cls.__name__} has an option '{min(taken)}', a reserved word. Rename it."
            )
        try:
            instance = options.read(node, cls) if attrs.has(cls) else _plain_instance(node, cls)
        except ConfigError as error:
            # Its hooks are checked all the same, on an instance that no __init__ has seen.
            self._problems.add(error)
            with suppress(TypeError):  # an abstract class has none
                self.plugins.append(Plugin(name, object.__new__(cls), node, optional))
            return {}
        self.plugins.append(Plugin(name, instance, node, optional, found.entry_point))
        return plain_options(instance, node)

    def _add_instance(self, name: str, instance: object) -> None:
        if isinstance(instance, type):
            raise ConfigError(f"{instance.__name__} is a class. Pass {instance.__name__}(...).")
        if any(instance is plugin.instance for plugin in self.plugins):
            raise ConfigError(f"one {type(instance).__name__} is passed twice. Pass it once.")
        self.plugins.append(Plugin(name, instance))

    def _free_name(self, wanted: str) -> str:
        taken = {*_RESERVED_NAMES, *(plugin.name for plugin in self.plugins)}
        names = (wanted, *(f"{wanted}_{n}" for n in range(2, len(taken) + 2)))
        return next(name for name in names if name not in taken)


def _plain_instance(node: Node, cls: type) -> object:
    hint = "A plugin with options is an attrs class: put @attrs.define on it."
    if node.entries():
        raise node.error(f"{cls.__name__} takes no option '{next(iter(node.entries()))}'. {hint}")
    try:
        return cls()
    except Exception as error:
        hint = f" {hint}" if isinstance(error, TypeError) else ""
        raise node.error(
            f"{cls.__name__}() failed: {options.describe_error(error)}.{hint}"
        ) from error


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.strip("_")).lower()
