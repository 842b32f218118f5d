"""The type of an option that names a class, with the arguments to call it with."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hookloop._config import options
from hookloop._config.problems import Problems
from hookloop._config.tree import Node, Text
from hookloop._plugins.locate import locate


class Constructor(Mapping[str, Any]):
    """An option that names a class or a function: `{use: model.py:Net, hidden: 64}`.

    Give a task's or a plugin's option this type. When the config is loaded, `use` is imported and
    the other entries are checked against its signature. An entry that has a `use` of its own is
    built first. As a mapping, it is what `config.yaml` records.
    """

    def __init__(self, target: Callable[..., Any], use: str, arguments: dict[str, Any]) -> None:
        self._target = target
        self._arguments = arguments
        self._entries = {"use": use, **arguments}

    def build(self) -> Any:
        """Calls the class or the function, and returns a new object each time."""
        return self._target(**{name: _built(value) for name, value in self._arguments.items()})

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _built(value: object) -> object:
    if isinstance(value, list):
        return [_built(item) for item in value]
    return value.build() if isinstance(value, Constructor) else value


def _read(node: Node, _kind: object = None) -> Constructor:
    if not isinstance(node.value, dict | list) and not node.is_null:  # The name stands alone.
        node = node.holding({"use": node})
    if "use" not in node.entries():
        raise node.error("name a class, as in `use: file.py:MyClass`.")
    use = node.child("use")
    if isinstance(use.value, Text) and "." not in use.value.text and ":" not in use.value.text:
        raise use.error(f"say where the class is, as in file.py:{use.value.text}.")
    found = locate(use)
    if not callable(found.target):
        raise node.error(f"{found.use} is a {type(found.target).__name__}. Name a class.")
    parameters = inspect.signature(found.target).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    nested = {
        name: entry
        for name, entry in node.entries().items()
        if _names_a_class(entry) and (takes_any or name in parameters)
    }
    problems = Problems()
    arguments: dict[str, Any] = {}
    with problems.gather():
        arguments |= options.read_arguments(
            node, found.target, skip=0, besides=("use", *nested), inherited=nested
        )
    for name, entry in nested.items():
        with problems.gather():
            kind = list[Constructor] if isinstance(entry.value, list) else Constructor
            arguments[name] = options.read(entry, kind)
    problems.raise_any()
    return Constructor(found.target, found.use, arguments)


def _names_a_class(node: Node) -> bool:
    if isinstance(node.value, list):
        return bool(node.value) and all(map(_names_a_class, node.value))
    return isinstance(node.value, dict) and "use" in node.value


options.add_reader(Constructor, _read)
