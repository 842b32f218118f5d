"""Parses the command line, runs a subcommand and turns its outcome into an exit code."""

import argparse
import ast
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from hookloop import ConfigError, __version__
from hookloop._cli import commands
from hookloop._cli.init import init
from hookloop._cli.new_plugin import new_plugin
from hookloop._cli.schema import schema
from hookloop._config.problems import suggest
from hookloop._launch.messages import messages_shown
from hookloop._plugins.locate import distribution_of, installed

COMMAND_GROUP = "hookloop.commands"

_BUILT_IN = {
    "init": init,
    "train": commands.train,
    "check": commands.check,
    "plugins": commands.plugins,
    "hooks": commands.hooks,
    "schema": schema,
    "new-plugin": new_plugin,
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in any locale
    try:
        with messages_shown():
            code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except ConfigError as error:
        print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError as error:
        if getattr(error, "__notes__", None):  # a hook's own failure, not a `| head`
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code or 0


def _dispatch(argv: list[str]) -> int | None:
    if argv and argv[0] in _BUILT_IN:
        return _BUILT_IN[argv[0]](argv[1:])

    added = {entry.name: entry for entry in installed(COMMAND_GROUP) if entry.name not in _BUILT_IN}
    if not argv or argv[0] not in added:
        _explain_usage(argv, added)
    code: int | None = added[argv[0]].load()(argv[1:])
    return code


def _explain_usage(argv: list[str], added: dict[str, EntryPoint]) -> NoReturn:
    """Answers `--help`, `--version`, or a command that is missing or unknown."""
    summaries = {name: str(command.__doc__).splitlines()[0] for name, command in _BUILT_IN.items()}
    summaries |= {name: _summary(entry) for name, entry in added.items()}
    parser = argparse.ArgumentParser(
        prog="hookloop",
        description="A PyTorch training loop whose every event is a pluggy hook.",
        epilog="commands:\n"
        + "\n".join(f"  {name:<17} {line}" for name, line in summaries.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hookloop {__version__}")
    parser.add_argument("command", metavar="COMMAND", help="see `hookloop COMMAND --help`")
    name = parser.parse_args(argv[:1]).command
    parser.error(f"unknown command '{name}'. {suggest(name, summaries)}")


def _summary(command: EntryPoint) -> str:
    """Read from the source: a plugin's command is imported only to be run."""
    with suppress(Exception):  # one package's fault must not cost the others their help
        top, *inner = command.module.split(".")
        spec: Any = find_spec(top)
        for name in inner:
            spec = PathFinder.find_spec(name, spec.submodule_search_locations)
        for node in ast.parse(Path(spec.origin).read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == command.attr:
                return (ast.get_docstring(node) or "").splitlines()[0]
    return f"From {distribution_of(command)}."
