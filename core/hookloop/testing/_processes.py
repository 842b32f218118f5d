"""Calls a function in several processes, which find each other as torchrun's ranks do."""

import gc
import math
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch

T = TypeVar("T")

GRACE_SECONDS = 10.0
"""For the other ranks to end by themselves, and say why, once one has failed."""


@attrs.frozen
class Outcome:
    """Owns the record of how one process ended: its exit code, and its result or its error."""

    code: int | None
    """The exit code, or None for a process that had to be killed."""
    value: Any = None
    error: BaseException | None = None
    trace: str = ""


def on_ranks(count: int, function: Callable[[], T], *, timeout: float = 120.0) -> list[T]:
    """Calls `function` on `count` ranks of this machine, and returns what each returned.

    If a rank fails, or is not done in `timeout` seconds, it raises `AssertionError` with every
    rank's traceback. The results must pickle. So must `function`, on macOS and on a machine with a
    GPU, where the ranks cannot be forked.
    """
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    method = "fork" if forks else "spawn"
    environments = rank_environments(count)
    return values_of(in_processes(function, environments, timeout, method, GRACE_SECONDS))


def values_of(outcomes: Sequence[Outcome]) -> list[Any]:
    reports = [
        f"rank {rank} {'hung' if each.code is None else f'exited with {each.code}'}.\n{each.trace}"
        for rank, each in enumerate(outcomes)
        if each.code != 0
    ]
    if reports:
        raise AssertionError("\n".join(reports))
    return [each.value for each in outcomes]


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def rank_environments(count: int) -> list[dict[str, str]]:
    if count < 1:
        raise ValueError(f"there must be 1 rank or more, not {count}.")
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def in_processes(
    function: Callable[[], object],
    environments: Sequence[Mapping[str, str]],
    timeout: float,
    method: str,
    grace: float = math.inf,
) -> list[Outcome]:
    if method == "fork":  # a launch imports these, which takes seconds: do it once for all
        import torch._dynamo
        import torch.distributed.fsdp  # noqa: F401

    context: Any = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory(prefix="hookloop-") as folder:
        files = [Path(folder, str(index)) for index in range(len(environments))]
        children = []
        try:
            for environment, file in zip(environments, files, strict=True):
                child = context.Process(target=_child, args=(function, environment, file))
                child.start()
                children.append(child)
            deadline = time.monotonic() + timeout
            while None in (codes := [c.exitcode for c in children]) and time.monotonic() < deadline:
                if any(codes):  # the others may be waiting for it to join them
                    deadline = min(deadline, time.monotonic() + grace)
                children[codes.index(None)].join(0.1)
        finally:
            for child in children:
                child.kill()
                child.join()
        return [
            Outcome(code) if code is None or not file.exists() else pickle.loads(file.read_bytes())
            for code, file in zip(codes, files, strict=True)
        ]


def _child(function: Callable[[], object], environment: Mapping[str, str], file: Path) -> None:
    gc.freeze()  # what a fork inherits may belong to threads that it lacks, and crash a collection
    os.setsid()  # a group of its own, which a test may signal as a whole
    os.environ.update(environment)
    torch.set_num_threads(1)  # a thread pool does not survive a fork, and waiting for it hangs
    try:
        outcome = Outcome(0, function())
        pickled = pickle.dumps(outcome)
    except BaseException as error:
        outcome = _failure(error)
        pickled = pickle.dumps(outcome)
    file.write_bytes(pickled)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(outcome.code or 0)  # tearing down a process group that has lost a member can hang


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return Outcome(error.code or 0)
    if isinstance(error, KeyboardInterrupt):
        return Outcome(130)
    trace = "".join(traceback.format_exception(error))
    try:
        return Outcome(1, error=pickle.loads(pickle.dumps(error)), trace=trace)
    except Exception:  # not every exception survives pickling
        return Outcome(1, trace=trace)
