"""Finds what a `use` names: an installed plugin, `package.module:Class` or `file.py:Class`."""

import importlib
import importlib.util
import multiprocessing
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from hookloop._config.problems import ConfigError, closest, closest_file, suggest
from hookloop._config.scalars import read_path, read_text
from hookloop._config.tree import Node, Text

PLUGIN_GROUP = "hookloop"


@attrs.frozen
class Located:
    """What a `use` names, and where it was found."""

    target: Any
    use: str
    """The spelling that finds the same thing from any folder."""
    entry_point: EntryPoint | None = None


def installed(group: str) -> list[EntryPoint]:
    return sorted(entry_points(group=group), key=lambda entry: entry.name)


def distribution_of(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def locate(
    use: Node,
    built_in: Mapping[str, object] | None = None,
    *,
    scan: Callable[[str], list[EntryPoint]] = installed,
) -> Located:
    """A bare name is looked up in `built_in` if that is given, else among the entry points.

    Listing those reads every installed package, so a caller with many names passes a cached `scan`.
    """
    if callable(use.value):
        named = use.value if hasattr(use.value, "__qualname__") else type(use.value)
        return Located(use.value, f"{named.__module__}:{named.__qualname__}")
    text = read_text(use, "a name, package.module:Class or file.py:Class").strip()
    source, colon, attribute = text.rpartition(":")
    if colon:
        return _import(use, source, attribute)
    if text.endswith(".py"):
        raise use.error(f"name the class too, as in {text}:MyClass.")
    if built_in is None:
        return _load_installed(use, text, scan(PLUGIN_GROUP))
    name = text.lower().replace("-", "_")
    if name not in built_in:
        raise use.error(f"unknown name '{text}'. {suggest(text, built_in)}")
    return Located(built_in[name], name)


def _load_installed(use: Node, name: str, available: list[EntryPoint]) -> Located:
    found = [entry for entry in available if entry.name.lower() == name.lower()]
    if not found and "." in name.strip("."):
        raise use.error(f"put a colon before the class: {':'.join(name.rsplit('.', 1))}.")
    if not found:
        match = closest(name, (entry.name for entry in available))
        guess = f"Did you mean '{match}'? If not, install" if match else "Install"
        raise use.error(
            f"no installed plugin is named '{name}'. {guess} the package that provides it "
            "(hookloop's own are in a checkout: `pip install ./plugins/*`, or just one folder), "
            "or name your class with `use: file.py:Class`."
        )
    if len(found) > 1:
        owners = " and ".join(map(distribution_of, found))
        choices = " or ".join(entry.value for entry in found)
        raise use.error(
            f"{owners} both provide '{name}'. Uninstall one, or set 'use' to {choices}."
        )
    with _importing(use, distribution_of(found[0])):
        return Located(found[0].load(), found[0].name, found[0])


def _import(use: Node, source: str, attribute: str) -> Located:
    if source.endswith(".py"):
        path = read_path(use.holding(Text(source, quoted=True)))
        if not os.path.isfile(path):
            match = closest_file(path, ".py")
            hint = f"Did you mean '{match.name}'?" if match else "It is relative to its config."
            raise use.error(f"there is no file {path}. {hint}")
        source = str(path)
        with _importing(use, source):
            target: Any = _import_file(path)
    else:
        _make_importable(Path.cwd())  # as under `python -m hookloop`
        with _importing(use, source):
            target = importlib.import_module(source)
    for name in attribute.split("."):
        if not hasattr(target, name):
            members = getattr(target, "__dict__", {})
            classes = [key for key, value in members.items() if isinstance(value, type)]
            raise use.error(f"{source} has no '{name}'. {suggest(name, classes)}")
        target = getattr(target, name)
    return Located(target, f"{source}:{attribute}")


@contextmanager
def _importing(use: Node, what: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at {f.filename}:{f.lineno}" for f in frames if f.name == "<module>"]
        where = lines[-1] if lines else ""
        hint = ". Install it, or mend the name." if isinstance(error, ModuleNotFoundError) else ""
        raise use.error(
            f"importing {what} failed{where}: {type(error).__name__}: {error}{hint}"
        ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@attrs.frozen
class _FileFinder:
    """Owns the place of a file whose module has a made-up name, for processes that are spawned.

    Such a worker finds a dataset's class by importing its module's name.
    """

    name: str
    path: Path

    def pass_to_children(self) -> None:
        # multiprocessing hands this mapping to each child, which unpickles it before all else.
        inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        inherited[self.name] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _install_finder, (self.name, self.path)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_mine = name == self.name
        return importlib.util.spec_from_file_location(name, self.path) if is_mine else None


def _install_finder(name: str, path: Path) -> _FileFinder:
    sys.meta_path.append(finder := _FileFinder(name, path))
    return finder


def _import_file(path: Path) -> ModuleType:
    """Imports `path`, again if it has been edited, so that it can import its neighbours."""
    _make_importable(path.parent)
    name = path.stem  # Its neighbours import it by this name, so it keeps that where it is free.
    if not name.isidentifier() or _origin(name) != path.resolve():
        name = f"_hookloop_file_{zlib.crc32(bytes(path)):08x}"
        _FileFinder(name, path).pass_to_children()
    source = path.read_bytes()
    loaded = sys.modules.get(name)
    if loaded is not None and vars(loaded).setdefault("__hookloop_source__", source) == source:
        return loaded
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__hookloop_source__"] = source
    try:
        # Not through the loader: its bytecode cache misses an edit made within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _origin(name: str) -> Path | None:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(file).resolve() if file else None
