"""The built-in subcommands. Like a plugin's, each is a function of the arguments after its name."""

import argparse
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext

import hookloop
from hookloop import hookspecs
from hookloop._config.problems import suggest
from hookloop._plugins.locate import PLUGIN_GROUP, distribution_of, installed

Command = Callable[[list[str]], int | None]


def _parser(command: Command, *, takes_config: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"hookloop {command.__name__}", description=command.__doc__)
    if takes_config:
        parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a run folder")
        parser.add_argument(
            "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in train.steps=50"
        )
    return parser


def train(argv: list[str]) -> int:
    """Train, or carry on from the run's last checkpoint."""
    parser = _parser(train, takes_config=True)
    parser.add_argument(
        "--accept-changes",
        action="store_true",
        help="resume even though the config's maths has changed",
    )
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="try a few steps, a resume, validation and test, in a temporary folder",
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="train on N ranks of this machine")
    args = parser.parse_intermixed_args(argv)
    if args.nproc is not None and (args.nproc < 1 or _is_rank()):
        parser.error("--nproc takes 1 or more, and is left out under torchrun.")
    if not args.smoke:
        return _train(args)

    from hookloop._cli.smoke import FOLDER_VARIABLE, smoke_environment

    if _is_rank() and FOLDER_VARIABLE not in os.environ:
        parser.error("--smoke makes one temporary folder for all ranks. Use --nproc, not torchrun.")
    with nullcontext() if _is_rank() else smoke_environment():
        return _train(args)


def _is_rank() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _train(args: argparse.Namespace) -> int:
    smoke = None
    if args.smoke:
        from hookloop._cli.smoke import SmokeTest

        smoke = SmokeTest.of(args.config, args.overrides)
    if args.nproc not in (None, 1):
        from hookloop._cli.ranks import start_torchrun
        from hookloop._launch.recipe import load_recipe

        # A mistake in the config is reported here, once, and not by each rank.
        config = (smoke or load_recipe(args.config, args.overrides)).config
        flags = ["--accept-changes"] * args.accept_changes + ["--smoke"] * args.smoke
        return start_torchrun(args.nproc, config, [args.config, *args.overrides, *flags])
    try:
        if smoke is None:
            hookloop.train(
                args.config, overrides=args.overrides, accept_changes=args.accept_changes
            )
        else:
            smoke.run()
    except Exception as error:
        if _is_rank() and not isinstance(error, hookloop.ConfigError):
            from hookloop._cli.ranks import exit_as_failed_rank

            exit_as_failed_rank(error)
        raise
    finally:
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python would exit with 120 if its last flush failed, as in a log on a full disk."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            pass  # `main` gives this an exit code of its own.
        except OSError:
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), stream.fileno())


def check(argv: list[str]) -> None:
    """Validate a config, and print it resolved, with the order of each hook."""
    args = _parser(check, takes_config=True).parse_args(argv)

    from hookloop._config.writer import to_yaml
    from hookloop._launch.defaults import DEFAULT_HOOKS
    from hookloop._launch.recipe import load_recipe

    recipe = load_recipe(args.config, args.overrides)
    registry = recipe.registry
    print(to_yaml(recipe.config.to_dict()))
    print("# Hooks, in the order of their calls:")  # as comments, so that the whole is a config
    for hook in dict.fromkeys([*hook_functions(), *registry.specs]):
        names = [impl.plugin_name + " (wraps)" * impl.wrapper for impl in registry.order(hook)]
        if hook in DEFAULT_HOOKS and not registry.replaces(hook):
            names.append("core")
        if names:
            print(f"#   {hook}: {', '.join(names)}")


def plugins(argv: list[str]) -> None:
    """List the installed plugins and tasks, without importing them."""
    _parser(plugins).parse_args(argv)
    rows = [
        (entry.name, distribution_of(entry), entry.dist.metadata["Summary"] if entry.dist else "")
        for entry in installed(PLUGIN_GROUP)
    ]
    if not rows:
        print("No plugin is installed. In a hookloop checkout: pip install . ./plugins/*")
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    for name, package, summary in rows:
        print(f"{name:<{widths[0]}}  {package:<{widths[1]}}  {summary or ''}".rstrip())


def hooks(argv: list[str]) -> None:
    """List the hooks, or describe one."""
    parser = _parser(hooks)
    parser.add_argument("name", metavar="HOOK", nargs="?", help="the hook to describe in full")
    wanted = parser.parse_args(argv).name
    functions = hook_functions()
    if wanted is not None and wanted not in functions:
        parser.error(f"there is no hook '{wanted}'. {suggest(wanted, functions)}")
    for name, function in functions.items():
        if wanted in (None, name):
            print(f"{name}({', '.join(inspect.signature(function).parameters)})")
            for line in str(inspect.getdoc(function)).splitlines()[: None if wanted else 1]:
                print(f"    {line}".rstrip())


def hook_functions() -> dict[str, Callable[..., object]]:
    return {name: f for name, f in vars(hookspecs).items() if hasattr(f, "hookloop_spec")}
