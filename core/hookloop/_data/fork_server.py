"""Imported only by multiprocessing's fork server, whose end would be the end of its workers.

The server keeps the job's signals blocked. The program's other processes come from the same
server, so they get their signals back.
"""

import multiprocessing
import signal
from multiprocessing.util import register_after_fork

from hookloop._data.worker_process import Worker
from hookloop._distributed.signals import SIGNALS


def _unblock_unless_worker(_key: object) -> None:
    if not isinstance(multiprocessing.current_process(), Worker):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


register_after_fork(Worker, _unblock_unless_worker)  # It lasts for as long as its first argument.
