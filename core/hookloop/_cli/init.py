"""`hookloop init`: a config and a task that need nothing but core."""

import argparse
import os
import shlex
from importlib import resources
from pathlib import Path

from hookloop._config.problems import ConfigError, Problem

_CONFIG, _TASK = "job.yaml", "task.py"


def init(argv: list[str]) -> None:
    """Write a starting config and task, job.yaml and task.py."""
    parser = argparse.ArgumentParser("hookloop init", description=init.__doc__)
    parser.add_argument(
        "folder", metavar="FOLDER", nargs="?", type=Path, default=Path(), help="default: this one"
    )
    folder = parser.parse_args(argv).folder
    config, task = folder / _CONFIG, folder / _TASK
    if taken := [str(path) for path in (config, task) if os.path.lexists(path)]:
        fix = "Name another folder, as in `hookloop init my-project`."
        raise ConfigError(Problem(f"will not overwrite {' or '.join(taken)}. {fix}"))
    made = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (config, task):
            with open(path, "xb") as file:
                made.append(path)
                file.write((resources.files("hookloop._cli") / "starter" / path.name).read_bytes())
    except OSError as error:
        for path in made:
            path.unlink()  # a leftover file would block the next try
        raise ConfigError(Problem(f"cannot write in {folder}: {error.strerror}.")) from None
    print(f"Wrote {config} and {task}. Next: hookloop train {shlex.quote(str(config))}")
