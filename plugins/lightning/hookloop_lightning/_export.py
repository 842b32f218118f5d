"""`hookloop export-lightning`."""

import argparse
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import hookloop
from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import read_config


def export_lightning(argv: list[str]) -> int | None:
    """Write a checkpoint of a Lightning task's run as a .ckpt file."""
    parser = argparse.ArgumentParser(
        "hookloop export-lightning", description=export_lightning.__doc__
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("output", metavar="FILE", type=Path, help="a new file")
    parser.add_argument(
        "--checkpoint", metavar="last|best|STEP", default="last", help="default: last"
    )
    args = parser.parse_args(argv)
    if args.output.exists():
        raise ConfigError(f"{args.output} exists. Name a new file.")
    if not (args.run / "config.yaml").is_file():
        raise ConfigError(f"{args.run} is no run folder: it has no config.yaml.")
    config = read_config(args.run)
    if "module" not in config.get("task", {}):
        raise ConfigError(
            f"{args.run} does not name a LightningModule. For a module that was passed from "
            "Python, call module.trainer.save_checkpoint(FILE) after hookloop.train."
        )
    try:
        from hookloop_checkpoint import CheckpointError, load
    except ImportError:
        raise ConfigError("reading a checkpoint takes hookloop-checkpoint. Install it.") from None

    which = args.checkpoint.removeprefix("step-")
    try:
        state = load(args.run, int(which) if which.isdecimal() else which)
        overrides = [f"plugins.{name}=false" for name in config["plugins"]]
        overrides.append("eval.every=null")
        hookloop.evaluate(args.run, state, plugins=[_Export(args.output)], overrides=overrides)
    except (CheckpointError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    print(f"Wrote step {state['step']} to {args.output}.")
    return None


class _Export:
    """Owns the file to write. It turns an evaluation into a launch that only restores the run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @hookimpl(wrapper=True)
    def build_dataset(self, split: str) -> Generator[None, Any, Any]:
        data = yield
        return data if split == "train" else {}

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        if run.ending == "evaluated":
            module: Any = run.model
            module.trainer.save_checkpoint(self._path, weights_only=False)
