"""Wrote the run folders in folders/, and recorded.json, under hookloop 0.1.0 and its plugins.

It shows how they were made, and is the pattern for a later release's own folders.
"""

import json
import os
import platform
import shutil
import socket
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import hookloop
import hookloop_checkpoint
from hookloop.testing import on_ranks

FOLDERS = Path(__file__).resolve().parent / "folders"
HERE = "/proc/self/cwd"
"""A run records its folder's absolute path. This one is the same on every Linux machine."""


def stored(folder):
    """The newest checkpoint's weights, and the average that the ema plugin keeps."""
    state = hookloop_checkpoint.load(folder)
    weights = {"model": state["model"], "ema": state["rank"]["plugins"]["ema"]["weights"]}
    return {
        kind: {name: tensor[:].tolist() for name, tensor in tensors.items()}
        for kind, tensors in weights.items()
    }


def make_paused(name, ranks):
    """Leaves a paused run in the folder `name`, and returns what later releases must reproduce."""
    config, unbroken = f"{name}.yaml", ["run.dir=unbroken", "plugins.pause=false"]
    on_ranks(ranks, lambda: hookloop.train(config, overrides=[f"run.dir={HERE}/{name}"]).step)
    on_ranks(ranks, lambda: hookloop.train(config, overrides=unbroken).step)
    lines = Path("unbroken/metrics.jsonl").read_text().splitlines()
    rows = [{k: v for k, v in json.loads(x).items() if not k.startswith("perf/")} for x in lines]
    record = {
        "at_pause": stored(name),
        "scores_at_pause": hookloop.evaluate(config, hookloop_checkpoint.load(name)),
        "at_end": stored("unbroken"),
        "rows": rows,
    }
    shutil.rmtree("unbroken")
    return record


def publish(name):
    """Copies a run folder to folders/, with nothing in it that names this machine."""
    file = Path(name, "environment.json")
    neutral = {"command": ["hookloop", "train"], "working_directory": HERE, "system": "Linux"}
    file.write_text(json.dumps(json.loads(file.read_text()) | neutral, indent=2) + "\n")
    for file in filter(Path.is_file, Path(name).rglob("*")):
        for word in (os.getcwd(), sys.prefix, str(FOLDERS), os.uname().nodename):
            assert word.encode() not in bytes(file) + file.read_bytes(), f"{file} has {word}"
    shutil.rmtree(FOLDERS / name, ignore_errors=True)
    shutil.copytree(name, FOLDERS / name)


def main():
    assert hookloop.__version__ == "0.1.0", "only the release itself may write its folders"
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        patch.object(platform, "node", lambda: "localhost"),
        patch.object(socket, "gethostname", lambda: "localhost"),
    ):
        for file in [FOLDERS / "line.py", *FOLDERS.glob("*.yaml")]:
            shutil.copy(file, scratch)
        recorded = {"paused": make_paused("paused", 1), "sharded": make_paused("sharded", 2)}
        with suppress(FloatingPointError):
            hookloop.train("incident.yaml", overrides=[f"run.dir={HERE}/incident"])
        for name in ("paused", "sharded", "incident"):
            publish(name)
    (FOLDERS / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
