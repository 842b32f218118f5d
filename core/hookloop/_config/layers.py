"""Stacks a config's layers into one tree: the files it extends, itself, then the overrides."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hookloop._config import scalars
from hookloop._config.problems import ConfigError, Place, Problem, Problems, closest_file
from hookloop._config.reader import read_file, read_value
from hookloop._config.schema import DEFAULT_USE
from hookloop._config.tree import MAX_DEPTH, Node, Text, from_python, shorten

MAX_FILES = 32

Source = str | os.PathLike[str] | Mapping[str, object]
Override = str | tuple[str, Node]
"""`KEY=VALUE`, or a dotted key with a value that has been read already."""

_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>\w+)(?::-(?P<default>[^{}]*))?\}|\$\{")


def load_tree(source: Source, overrides: Sequence[str], problems: Problems) -> Node:
    return merge_layers(read_layers(source, problems), overrides, problems)


def read_layers(source: Source, problems: Problems) -> list[Node]:
    """The config's bases and then the config itself. Merging them does not change them."""
    stack = _Stack(problems)
    if isinstance(source, Mapping):
        stack.add(from_python(source, Place("config")), ())
    else:
        stack.add_file(Path(source), None, ())
    return stack.layers


def merge_layers(layers: Sequence[Node], overrides: Sequence[Override], problems: Problems) -> Node:
    top = layers[-1]
    tree = top.holding({})
    # The overrides are one layer, so that a new `use` keeps the options given beside it.
    for layer in (*layers, _overrides(overrides, problems)):
        tree = _merge(tree, layer, ())
    return _finish(top.holding(tree.value), "", problems)


class _Stack:
    """Owns the layers that a config and its bases make, the lowest first."""

    def __init__(self, problems: Problems) -> None:
        self.layers: list[Node] = []
        self._seen: set[str] = set()
        self._unfinished: set[str] = set()
        self._problems = problems

    def add(self, tree: Node, chain: tuple[Path, ...]) -> None:
        """Adds the bases of `tree`, then `tree`. `chain` is the files that led to it."""
        anchors = [name for name in tree.entries() if name.startswith("x-")]
        extends = _finish(tree.child("extends"), "extends", self._problems)
        for base in extends.value if isinstance(extends.value, list) else [extends]:
            if not base.is_null:
                name = scalars.read_file_name(base, "a file or a list of files")
                self.add_file(chain[-1].parent / name if chain else name, base, chain)
        self.layers.append(tree.without("extends", *anchors))

    def add_file(self, path: Path, named_by: Node | None, chain: tuple[Path, ...]) -> None:
        refuse = named_by.error if named_by else ConfigError
        real = os.path.realpath(path)
        if real in self._unfinished:
            cycle = " -> ".join(map(str, (*chain, path)))
            raise refuse(f"the files extend each other in a cycle: {cycle}. Remove one 'extends'.")
        if real in self._seen:
            return  # a base that two files share would undo the first one's changes
        if len(self._seen) == MAX_FILES:
            raise refuse(f"more than {MAX_FILES} files extend one another. Merge some of them.")
        self._seen.add(real)
        try:
            tree = read_file(path, self._problems)
        except OSError as error:
            match = closest_file(path, ".yaml", ".yml")
            hint = f" Did you mean '{match}'?" if match else ""
            raise refuse(f"cannot read {path}: {error.strerror}.{hint}") from None
        self._unfinished.add(real)
        self.add(tree, (*chain, path))
        self._unfinished.remove(real)


def _overrides(overrides: Sequence[Override], problems: Problems) -> Node:
    place = Place("command line")
    layer = Node({}, place)
    for override in overrides:
        with problems.gather():
            typed, node = (override, None) if isinstance(override, str) else override
            key, equals, text = (typed, "=", "") if node else typed.partition("=")
            names = key.split(".")
            if not equals or not all(names) or len(names) > MAX_DEPTH:
                message = f"'{shorten(typed)}' is no override. Write it like train.steps=50."
                raise ConfigError(Problem(message, place))
            if key == "extends":
                raise ConfigError(Problem("cannot be overridden. Set it in a file.", place, key))
            node = node or read_value(text, shorten(key), place, problems)
            for name in reversed(names):
                node = Node({name: node}, node.place)
            layer = _merge(layer, node, (), inherited=False)
    return layer


def _merge(old: Node, new: Node, path: tuple[str, ...], *, inherited: bool = True) -> Node:
    is_plugin = len(path) == 2 and path[0] == "plugins"
    is_section = path in (("task",), ("optimizer",), ("schedule",))
    if is_section and isinstance(new.value, Text) and not new.is_null:
        new = new.holding({"use": new})
    if isinstance(old.value, dict) and (new.word == "" or (is_plugin and _switches_on(new))):
        return old  # naming a section again leaves its options alone
    if not isinstance(new.value, dict):
        return new

    # `old` is the result of earlier merges, whose mappings are not shared, so it may be changed.
    entries = old.value if isinstance(old.value, dict) else {}
    if inherited and (is_plugin or is_section) and "use" in new.value:
        implied = path[-1] if is_plugin else DEFAULT_USE.get(path[0], "")
        earlier = entries.get("use", old.holding(Text(implied)))
        if not earlier.is_null and _target(earlier) != _target(new.value["use"]):
            entries = {name: node for name, node in entries.items() if name == "optional"}
    place = old.place if entries else new.place
    for name, node in new.value.items():
        before = entries.get(name, node.holding(Text("")))
        entries[name] = _merge(before, node, (*path, name), inherited=inherited)
    return Node(entries, place)


def _switches_on(plugin: Node) -> bool:
    plugin = _finish(plugin, "", Problems())
    return plugin.is_null or scalars.FLAGS.get(plugin.word or "", False)


def _target(use: Node) -> object:
    """What a `use` points at, so that two spellings of one thing compare equal."""
    if not isinstance(use.value, Text):
        return use.value
    text = _finish(use, "", Problems()).value.text
    file, _, name = text.rpartition(":")
    if file.endswith(".py"):
        return os.path.normpath(use.place.base / os.path.expanduser(file)), name
    return text if file else text.lower().replace("-", "_")


def _finish(node: Node, key: str, problems: Problems) -> Node:
    """Gives each node its dotted key and fills in variables, now that no dead value is left."""
    value = node.value
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        value = {k: _finish(v, prefix + shorten(k), problems) for k, v in value.items()}
    elif isinstance(value, list):
        value = [_finish(item, f"{key}[{i}]", problems) for i, item in enumerate(value)]
    elif isinstance(value, Text):
        value = Text("".join(_expand(Node(value, node.place, key), problems)), value.quoted)
    return Node(value, node.place, key)


def _expand(node: Node, problems: Problems) -> Iterator[str]:
    text, done = node.value.text, 0
    for match in _VARIABLE.finditer(text):
        yield text[done : match.start()]
        done = match.end()
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            yield "${"
        elif name is None:
            problems.refuse_value(
                node.error(
                    "write a variable as ${NAME} or ${NAME:-default}, a plain '${' as '$${'."
                )
            )
        elif default is not None:
            yield os.environ.get(name) or default
        elif name in os.environ:
            yield os.environ[name]
        else:
            hint = f"Set it, or give a default: ${{{name}:-value}}."
            problems.refuse_value(node.error(f"the variable {name} is not set. {hint}"))
    yield text[done:]
