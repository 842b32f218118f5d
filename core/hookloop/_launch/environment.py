"""The device to train on, and the record of what a launch ran with."""

import platform
import subprocess
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hookloop import __version__
from hookloop._plugins.plugin import Plugin


def describe(
    plugins: Iterable[Plugin], project: Path, device: torch.device, world_size: int
) -> dict[str, Any]:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "working_directory": str(Path.cwd()),
        "git": _git(project) or _git(Path.cwd()),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": np.__version__,
        "hookloop": __version__,
        "plugins": {plugin.name: _origin(plugin) for plugin in plugins},
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()}",
        "device": str(device),
        "device_name": name_of(device) if name_of else platform.machine(),
        "threads": torch.get_num_threads(),
        "world_size": world_size,
    }


def _origin(plugin: Plugin) -> dict[str, str]:
    cls = type(plugin.instance)
    origin = {"class": f"{cls.__module__}:{cls.__qualname__}"}
    if plugin.entry_point and (package := plugin.entry_point.dist):
        origin |= {"distribution": package.name, "version": package.version}
    return origin


def _git(folder: Path) -> dict[str, Any] | None:
    def ask(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=5)
        return done.stdout.decode(errors="replace").strip()

    try:
        return {"commit": ask("rev-parse", "HEAD"), "dirty": bool(ask("status", "-s", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
