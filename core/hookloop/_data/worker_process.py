"""The process of a DataLoader worker. It survives the job's signals, and ends with the job.

A worker is born with those signals blocked, and unblocks them once it has handlers that do
nothing. Blocking or ignoring them for good would pass on to the programs that a dataset starts,
which then could not be terminated.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.context import BaseContext, ForkProcess, ForkServerProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from hookloop._distributed.signals import SIGNALS, call_in_forks, signals_blocked

_FORK_SERVER_SETUP = "hookloop._data.fork_server"


class Worker(BaseProcess):
    """Owns the pipe that ends a worker in place of SIGTERM, which the worker does not heed."""

    _popen: Any

    def start(self) -> None:
        self._end_request, requests = multiprocessing.Pipe(duplex=False)
        with self._end_request, signals_blocked():
            super().start()
        # torch ends a stuck worker through this method, and so does Python as it exits.
        self._popen.terminate = functools.partial(_request_end, requests)

    def run(self) -> None:
        threading.Thread(target=self._end_with_job, name="hookloop-worker", daemon=True).start()
        super().run()

    def _end_with_job(self) -> None:
        """torch looks for the parent only between batches, and takes a fork server for it."""
        job: Any = multiprocessing.parent_process()
        parent = os.getppid()  # Another forked child of the job may keep the sentinel open.
        while not connection.wait([self._end_request, job.sentinel], 1) and os.getppid() == parent:
            pass
        os._exit(0)  # torch would report any other code as a failure.


def _request_end(requests: connection.Connection) -> None:
    with suppress(BrokenPipeError):  # The worker has ended already.
        requests.send_bytes(b"")


class ForkWorker(Worker, ForkProcess):
    """A worker that is forked from the job."""


class SpawnWorker(Worker, SpawnProcess):
    """A worker in a new interpreter."""


class ForkServerWorker(Worker, ForkServerProcess):
    """A worker that is forked from multiprocessing's fork server."""


WORKERS = {"fork": ForkWorker, "spawn": SpawnWorker, "forkserver": ForkServerWorker}


class WorkerContext(BaseContext):
    """A multiprocessing context whose processes are `Worker`s. It owns their start method."""

    def __init__(self, method: str) -> None:
        if method != "fork":
            # The tracker inherits the mask too. Starting it unblocks signals in this process, so
            # that must not be left to the start of a worker.
            with signals_blocked():
                resource_tracker.ensure_running()
        if method == "forkserver" and not _start_fork_server():
            method = "spawn"
        self._name = method
        self.Process = WORKERS[method]


def _start_fork_server() -> bool:
    """False if the program has started it already. A signal would end that one and its workers."""
    server: Any = forkserver._forkserver
    if _FORK_SERVER_SETUP not in server._preload_modules:
        if server._forkserver_pid is not None:
            return False
        server.set_forkserver_preload([*server._preload_modules, _FORK_SERVER_SETUP])
    with signals_blocked():
        server.ensure_running()
    return True


def init_worker(users_init: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn`, because torch sets a handler of its own just before it calls that."""
    handled = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in handled:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)  # A library's read goes on where it was.
    call_in_forks(lambda: [signal.signal(number, signal.SIG_DFL) for number in handled])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if users_init is not None:
        users_init(worker_id)
