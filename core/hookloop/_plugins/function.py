"""The type of an option that names a function, which its owner calls with one value at a time."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hookloop._config import options
from hookloop._config.tree import Node, Text
from hookloop._plugins.locate import locate


class Function(Mapping[str, Any]):
    """An option that names a function of one value: `prepare.py:to_chat`.

    Give a task's or a plugin's option this type, and call what it receives. Further arguments are
    written as in `{use: prepare.py:to_chat, language: fr}`, and are checked against the signature.
    A function that is passed from Python arrives as it is, and `config.yaml` does not record it.
    """

    def __init__(self, target: Callable[..., Any], use: str, arguments: dict[str, Any]) -> None:
        self._target = target
        self._arguments = arguments
        self._entries = {"use": use, **arguments}

    def __call__(self, value: Any, /) -> Any:
        return self._target(value, **self._arguments)

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _read(node: Node, _kind: object = None) -> Any:
    if callable(node.value):
        return node.value
    if isinstance(node.value, Text):  # The name stands alone.
        node = node.holding({"use": node})
    use = node.child("use")
    if not isinstance(use.value, Text) or ":" not in use.value.text:
        raise node.error("name a function and where it is, as in file.py:my_function.")
    found = locate(use)
    if not callable(found.target) or not inspect.signature(found.target).parameters:
        raise node.error(f"{found.use} cannot be called with a value. Name a function that can.")
    arguments = options.read_arguments(node, found.target, skip=1, besides=("use",))
    return Function(found.target, found.use, arguments)


options.add_reader(Function, _read)
