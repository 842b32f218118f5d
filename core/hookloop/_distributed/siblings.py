"""Makes the processes that srun or mpirun has started the ranks of one job.

People also use those launchers to start separate runs, such as one for each seed. So the processes
first compare their run folders, and become ranks only if they all have the same one.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from hookloop._config.problems import ConfigError
from hookloop._distributed.launchers import Sibling, find_sibling, meeting_point
from hookloop._distributed.network import store_advice

logger = logging.getLogger("hookloop")

_PATIENCE = 300.0
"""Seconds for which the processes wait for each other."""
_TOGETHER, _APART, _UNANSWERED = "together", "apart", "unanswered"
_OPT_OUT = "If each process is meant to train by itself, set WORLD_SIZE=1."


def join_siblings(run_dir: Path) -> None:
    """Sets the variables that torchrun would have set, or else WORLD_SIZE=1."""
    sibling = find_sibling()
    if sibling is None or sibling.size == 1 or _has_place():
        return
    if _meet(sibling, str(run_dir.resolve())):
        os.environ.update(RANK=str(sibling.rank), WORLD_SIZE=str(sibling.size))
        os.environ["LOCAL_RANK"] = str(sibling.local_rank)
    else:
        os.environ["WORLD_SIZE"] = "1"


def _has_place() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return size == "1" or (size is not None and "RANK" in os.environ) or dist.is_initialized()


def _meet(sibling: Sibling, folder: str) -> bool:
    """Returns whether the processes are one job. Rank 0 decides that for all."""
    if (point := meeting_point(sibling)) is None:
        return _go_alone(sibling, "MASTER_ADDR and MASTER_PORT do not say where they are to meet.")
    host, port = point
    with _saying_why_it_waits(sibling):
        try:
            store = _open_store(sibling, host, port)
        except dist.DistError:
            return _go_alone(sibling, store_advice(sibling.rank, host, port))
        store.set(f"hookloop/folder/{sibling.rank}", folder)
        verdict = _decide(store, sibling) if sibling.rank == 0 else _await_verdict(store, sibling)
    if verdict == _UNANSWERED:
        return _go_alone(sibling, f"not all have come to {host}:{port} in {_PATIENCE:g} s.")
    if verdict == _TOGETHER:
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        atexit.register(lambda: store)  # The process group goes on using this server.
    elif verdict != _APART:
        raise ConfigError(verdict)
    return verdict == _TOGETHER


def _open_store(sibling: Sibling, host: str, port: int) -> dist.Store:
    deadline = time.monotonic() + _PATIENCE
    while True:
        store = dist.TCPStore(
            host,
            port,
            is_master=sibling.rank == 0,
            timeout=timedelta(seconds=_PATIENCE / 2),  # torch tries twice.
            wait_for_workers=False,
            multi_tenant=True,
        )
        if store.add(f"hookloop/visits/{sibling.rank}", 1) == 1:
            return store
        # A script has run two commands, and rank 0 has not ended the first one yet.
        if time.monotonic() > deadline:
            raise dist.DistStoreError("another job has the port")
        time.sleep(1)


def _decide(store: dist.Store, sibling: Sibling) -> str:
    keys = [f"hookloop/folder/{rank}" for rank in range(sibling.size)]
    _wait_for(store, keys)
    folders = {rank: store.get(key).decode() for rank, key in enumerate(keys) if store.check([key])}
    store.set("hookloop/verdict", verdict := _verdict(folders, sibling))
    # The store may end with this function, so the others must have read it by then.
    _wait_for(store, [f"hookloop/heard/{rank}" for rank in folders if rank > 0])
    return verdict


def _verdict(folders: dict[int, str], sibling: Sibling) -> str:
    """One of the three outcomes, or else the text of an error."""
    absent = [rank for rank in range(sibling.size) if rank not in folders]
    if len(set(folders.values())) == len(folders):
        return _UNANSWERED if absent else _APART
    if absent:
        return (
            f"process {absent[0]} of {sibling.launcher}'s {sibling.size} has not joined the job in "
            f"{_PATIENCE:g} s. Its own output may say why."
        )
    if (other := next((r for r in folders if folders[r] != folders[0]), None)) is not None:
        return (
            f"run.dir: it is {folders[0]} in process 0 of {sibling.launcher}, and {folders[other]} "
            f"in process {other}. Give all of them one folder, to train together, or each its own."
        )
    return _TOGETHER


def _await_verdict(store: dist.Store, sibling: Sibling) -> str:
    store.wait(["hookloop/verdict"], timedelta(seconds=2 * _PATIENCE))
    verdict = store.get("hookloop/verdict").decode()
    store.set(f"hookloop/heard/{sibling.rank}", "")
    return verdict


def _wait_for(store: dist.Store, keys: list[str]) -> None:
    with suppress(dist.DistStoreError):
        if keys:
            store.wait(keys, timedelta(seconds=_PATIENCE))


def _go_alone(sibling: Sibling, reason: str) -> bool:
    """The others may be running some other program, so this is no certain mistake."""
    logger.warning(
        "%s has started %d processes, but process %d trains alone: %s %s",
        *(sibling.launcher, sibling.size, sibling.rank, reason, _OPT_OUT),
    )
    return False


@contextmanager
def _saying_why_it_waits(sibling: Sibling) -> Iterator[None]:
    message = f"waiting for all {sibling.size} processes of {sibling.launcher}. {_OPT_OUT}"
    timer = threading.Timer(30, logger.info, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
