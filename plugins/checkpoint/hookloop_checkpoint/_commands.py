"""`hookloop checkpoints` and `rollback`, which need no torch, and `export`, `eval`, `predict`."""

import argparse
import collections
import functools
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import hookloop
from hookloop import ConfigError
from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import CheckpointError, write_file
from hookloop_checkpoint._listing import list_folder, list_prefix
from hookloop_checkpoint._remote.reading import is_prefix, local_copy
from hookloop_checkpoint._rollback import roll_back_folder, roll_back_prefix

logger = logging.getLogger("hookloop.checkpoint")

_Command = Callable[[list[str]], int | None]


def _without_traceback(command: _Command) -> _Command:
    @functools.wraps(command)
    def guarded(argv: list[str]) -> int | None:
        try:
            return command(argv)
        except (CheckpointError, OSError) as error:
            if isinstance(error, BrokenPipeError) or hasattr(error, "__notes__"):
                # Core handles a broken pipe. An error with notes comes from the user's own code,
                # and needs its traceback.
                raise
            print(error, file=sys.stderr)
            return 1

    return guarded


def _parser(name: str, command: _Command, *, chooses: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"hookloop {name}", description=command.__doc__)
    what = "a run folder, " + "one checkpoint's, " * chooses + "or the URL of a run's remote"
    parser.add_argument("run", metavar="RUN", help=what)
    if chooses:
        parser.add_argument(
            "--checkpoint", metavar="last|best|STEP", type=_choice, default="last",
            help="default: last",
        )  # fmt: skip
    return parser


def _choice(text: str) -> int | str:
    if text in ("last", "best"):
        return text
    if not text.removeprefix("step-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected last, best or a step, not {text!r}")
    return int(text.removeprefix("step-"))


@_without_traceback
def checkpoints(argv: list[str]) -> int:
    """List a run's checkpoints and verify every byte. Exits with 1 if one is not whole."""
    run = _parser("checkpoints", checkpoints).parse_args(argv).run
    listing = list_prefix(run) if is_prefix(run) else list_folder(Path(run))
    listing.print()
    return 1 if listing.problems else 0


@_without_traceback
def rollback(argv: list[str]) -> None:
    """Set aside the checkpoints after STEP, so that the next launch carries on from there."""
    parser = _parser("rollback", rollback)
    parser.add_argument("step", metavar="STEP", type=_choice, help="a checkpoint's step, or best")
    args = parser.parse_args(argv)
    step = (roll_back_prefix if is_prefix(args.run) else roll_back_folder)(args.run, args.step)
    print(f"The next launch carries on from step {step}.")


@_without_traceback
def export(argv: list[str]) -> None:
    """Write the weights as one safetensors file, for the plain module's load_state_dict."""
    parser = _parser("export", export, chooses=True)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="default: RUN/model.safetensors, or here for a URL",
    )
    parser.add_argument(
        "--weights", metavar="PLUGIN", help="those that this plugin keeps, such as an average"
    )
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    args = parser.parse_args(argv)
    output = args.output or _home(args.run) / "model.safetensors"
    if os.path.isfile(args.run):
        parser.error(f"{args.run} is a file. Name a run folder or a checkpoint folder.")
    if output.is_dir():
        parser.error(f"{output} is a folder. Name a file, as in {output / 'model.safetensors'}.")
    if output.exists() and not args.force:
        raise ConfigError(f"{output} exists. Replace it with --force, or name another with -o.")
    with local_copy(args.run, args.checkpoint) as (folder, which):
        _export(folder, which, args.weights, output)


def _home(run: str) -> Path:
    """Where a command's output goes unless it is named."""
    return Path() if is_prefix(run) else Path(run)


def _export(folder: Path, which: int | str, plugin: str | None, output: Path) -> None:
    from hookloop_checkpoint._reader import (
        LEFT_OUT,
        kept_weights,
        left_out,
        open_chosen,
        without_compile_prefixes,
    )
    from hookloop_checkpoint._tensors import DTYPE_NAMES, StoredTensor, stream

    state = open_chosen(folder, which)
    kept = kept_weights(state)
    if plugin is not None and plugin not in kept:
        fix = f"Choose from: {', '.join(kept)}." if kept else "No plugin has, so leave it out."
        raise ConfigError(f"--weights: '{plugin}' has none at step {state['step']}. {fix}")
    weights = without_compile_prefixes(state["model"] | (kept[plugin] if plugin else {}))
    if missing := sorted(left_out(state) - weights.keys()):
        logger.warning(
            "the run has not saved its %d frozen tensors, such as %s, so the file lacks them. "
            "Build the model as the run did, and load the file with strict=False.",
            *(len(missing), missing[0]),
        )
    else:
        weights.pop(LEFT_OUT, None)
    unfit = [
        n
        for n, w in weights.items()
        if not isinstance(w, StoredTensor) or w.dtype not in DTYPE_NAMES
    ]
    if unfit:
        logger.warning(
            "safetensors cannot hold %s, so load the file with strict=False. "
            "hookloop_checkpoint.load returns everything.",
            ", ".join(unfit),
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_replace(output, fsync=False) as draft:  # write_file syncs it
        write_file(draft, stream({n: w for n, w in weights.items() if n not in unfit}))
    whose = f"'{plugin}' " if plugin else ""
    print(f"Wrote the {whose}weights of step {state['step']} to {output}.")
    for name in () if plugin else kept:
        print(f"These are the trained weights. For those of '{name}', add --weights {name}.")


@_without_traceback
def evaluate(argv: list[str]) -> None:
    """Score a checkpoint on the validation and test data, and print the metrics as JSON."""
    args = _parser_with_config("eval", evaluate).parse_intermixed_args(argv)
    # What plugins print would spoil the JSON.
    with _config_and_state(args) as (config, state), redirect_stdout(sys.stderr):
        metrics = hookloop.evaluate(config, state, overrides=args.overrides)
    if not metrics:
        raise ConfigError("the task has no validation or test data, so there is nothing to score.")
    row = {name: x if math.isfinite(x) else json.dumps(x) for name, x in metrics.items()}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"step": state["step"], **row} if "step" in state else row, indent=2))


@_without_traceback
def predict(argv: list[str]) -> None:
    """Write a checkpoint's prediction for each sample of the task's "predict" data, in order."""
    parser = _parser_with_config("predict", predict)
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path,
        help="a .safetensors file, or else JSON Lines. "
        "Default: RUN/predictions.jsonl, or here for a URL",
    )  # fmt: skip
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    args = parser.parse_intermixed_args(argv)
    output = args.output or _home(args.run) / "predictions.jsonl"
    if args.output is None and os.path.isfile(args.run):
        parser.error(f"{args.run} is no folder to write in. Name a file with -o.")
    if output.is_dir():
        parser.error(f"{output} is a folder. Name a file, as in {output / 'predictions.jsonl'}.")
    if output.exists() and not args.force:
        raise ConfigError(f"{output} exists. Replace it with --force, or name another with -o.")

    from hookloop_checkpoint._predictions import write_predictions

    with (
        _config_and_state(args) as (config, state),
        closing(hookloop.predict(config, state, overrides=args.overrides)) as items,
    ):
        if os.environ.get("RANK", "0") == "0":
            print(f"Wrote {write_predictions(items, output):,} predictions to {output}.")
        else:
            collections.deque(items, maxlen=0)  # Each rank makes its share as it reads.


def _parser_with_config(name: str, command: _Command) -> argparse.ArgumentParser:
    parser = _parser(name, command, chooses=True)
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in eval.batch_size=8"
    )
    parser.add_argument(
        "--config", type=Path, help="default: the run's config.yaml. With it, RUN may be an export"
    )
    return parser


@contextmanager
def _config_and_state(args: argparse.Namespace) -> Iterator[tuple[Path, dict[str, Any]]]:
    from hookloop_checkpoint._reader import read_chosen

    with local_copy(args.run, args.checkpoint) as (folder, which):
        state = read_chosen(folder, which)
        yield _config_of(args, folder.absolute()), state


def _config_of(args: argparse.Namespace, path: Path) -> Path:
    homes = [path.parent.parent if path.parent.name == "checkpoints" else path]
    homes += [path.parent] * path.is_file()
    found = [home / "config.yaml" for home in homes if (home / "config.yaml").exists()]
    if args.config is None and not found:
        raise ConfigError(f"{args.run} has no config.yaml to go with it. Name one with --config.")
    return Path(args.config or found[0])
