"""The command on several ranks: starting torchrun, and ending as a rank under it."""

import logging
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    SubprocessContext,
)
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from hookloop._config.schema import Config
from hookloop._distributed.rank_files import read_failure
from hookloop._distributed.watchdog import OtherRankError, tell_torchrun
from hookloop._launch.signals import handled_signals
from hookloop._launch.warning_log import warnings_kept

logger = logging.getLogger("hookloop")


def start_torchrun(ranks: int, config: Config, arguments: Sequence[str]) -> int:
    """Runs torchrun's agent in this process, so that the exit code and last line are ours."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    for number in handled_signals():
        signal.signal(number, _pass_on)
    started = time.time()
    with tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        launch = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="hookloop",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(scratch),
            signals_to_handle="SIGQUIT",
            shutdown_timeout=int(config.train.timeout) + 30,  # the last save may be long
        )
        try:
            elastic_launch(launch, sys.executable)("-m", "hookloop", "train", *arguments)
        except SignalException as error:
            return _report(config.run.dir, started, {}) or 128 + error.sigval
        except ChildFailedError as error:
            codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            rank, first = error.get_first_failure()
            return _report(config.run.dir, started, codes) or _unexplained(rank, first.exitcode)
    return 0


def _pass_on(number: int, _frame: object) -> None:
    """The agent answers this exception by signalling the ranks and waiting for them."""
    for repeated in handled_signals():
        signal.signal(repeated, _pass_on_repeat)
    # A second Ctrl-C. The ranks see that their launcher is gone, and follow.
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    raise SignalException(f"got signal {number}", signal.Signals(number))


def _pass_on_repeat(number: int, frame: FrameType | None) -> None:
    """A stuck rank ends on a repeat. torch shows the ranks only to the code that waits."""
    owners = (each.f_locals.get("self") for each, _ in traceback.walk_stack(frame))
    if ranks := next((each for each in owners if isinstance(each, SubprocessContext)), None):
        for handler in ranks.subprocess_handlers.values():
            handler.proc.send_signal(number)


def _report(run_dir: Path, started: float, codes: Mapping[int, int]) -> int | None:
    failure = read_failure(run_dir)
    if failure is None or failure["time"] < started:
        return None
    code = codes.get(failure["rank"], 0)
    killer = f" ({signal.Signals(-code).name})" if code < 0 and "died" in failure["summary"] else ""
    if failure["exit"] != 2:  # a mistake in the config has been spelt out already
        with warnings_kept() as warnings:  # A rank that was killed could not write this itself.
            warnings.write_to(run_dir, lambda: True, failure["rank"], lambda: None)
            logger.error("%s%s", failure["summary"], killer)
    return int(failure["exit"])


def _unexplained(rank: int, code: int) -> int:
    if code == 2 or code > 128:
        return code
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    logger.error("rank %d %s", rank, cause)
    return 1


def exit_as_failed_rank(error: Exception) -> NoReturn:
    """At once: tearing down a process group that has lost a member can hang."""
    if isinstance(error, OtherRankError):
        logger.error("%s", summary := str(error))
    else:
        traceback.print_exception(error)
        summary = getattr(error, "__notes__", [repr(error)])[-1]
    tell_torchrun(summary)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
