"""The lock that lets one job at a time write in a run folder."""

import fcntl
import logging
import os
import weakref
from pathlib import Path
from typing import IO

from hookloop._config.problems import ConfigError

logger = logging.getLogger("hookloop")

LOCK_FILE = ".lock"

_held: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked data worker would else hold the lock for some seconds after its job is killed."""
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_close_in_child)


def lock_run_folder(run_dir: str | os.PathLike[str]) -> IO[str]:
    """Takes the lock that a job holds on its run folder, as in `with lock_run_folder(path):`.

    The lock lasts until the returned file is closed or the process ends, and a forked child does
    not inherit it. A folder that is in use raises `ConfigError`, and one that is missing or
    read-only raises `OSError`. On a file system without locks, this warns and goes on.
    """
    lock = (Path(run_dir) / LOCK_FILE).open("a")
    _held.add(lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        lock.close()
        raise ConfigError(
            f"run.dir: {run_dir} is in use by another job. "
            "Wait for it to end, or choose another folder."
        ) from None
    except OSError:
        logger.warning("%s cannot be locked. Start only one job in it at a time.", run_dir)
    return lock
