"""Requests to a storage: tried again when they fail, and several at a time."""

import functools
import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from hookloop import ConfigError
from hookloop_checkpoint._remote.storage import open_storage

logger = logging.getLogger("hookloop.checkpoint")

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4
_JOBS_FOR_A_THREAD = 8
_MOST_DELETED = 1000


class StorageError(OSError):
    """The store has not done what was asked of it, in all the time that it was given."""


class Client:
    """Owns the connection to one URL, and the rule for trying a request again."""

    def __init__(self, location: str | os.PathLike[str], timeout: float) -> None:
        self.url = os.fspath(location)
        self.timeout = timeout
        self._storage = open_storage(location, timeout)
        self._closed = threading.Event()
        self._is_failing = False

    def get(self, key: str) -> bytes:
        return self._patiently(lambda: self._storage.get(key), answers=FileNotFoundError)

    def put(self, key: str, data: bytes) -> None:
        self._patiently(lambda: self._storage.put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        """Returns False if the key is taken, which may be by a try whose answer was lost."""
        try:
            self._patiently(lambda: self._storage.create(key, data), answers=FileExistsError)
        except FileExistsError:
            return False
        return True

    def keys(self, folder: str) -> list[str]:
        return self._patiently(lambda: list(self._storage.keys(folder)))

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _MOST_DELETED):
            some = keys[start : start + _MOST_DELETED]
            self._patiently(functools.partial(self._storage.delete, some))

    def close(self) -> None:
        self._closed.set()
        self._storage.close()

    def _patiently(self, request: Callable[[], T], answers: type[OSError] | None = None) -> T:
        """`answers` is the error that is an answer to this request, and no failure."""
        started, pause, tries = time.monotonic(), 0.05, 0
        while not self._closed.is_set():
            try:
                result = request()
            except (PermissionError, ConfigError) as error:
                fix = "Check the URL, and that the credentials may list, read, write and delete."
                raise ConfigError(f"{self.url} cannot be used: {error}\n{fix}") from None
            except OSError as error:
                if answers is not None and isinstance(error, answers):
                    raise
                tries, waited = tries + 1, time.monotonic() - started
                if tries > 1 and waited + pause > self.timeout:  # One may have hung for that long.
                    message = f"{self.url} has failed for {waited:.0f} s: {error}"
                    raise StorageError(message) from None
                if (tries > 2 or waited > 1) and not (self._is_failing or self._closed.is_set()):
                    self._is_failing = True
                    logger.warning("%s is failing, and is being tried again: %s", self.url, error)
                # The jitter has a generator of its own, because the global one is the training's.
                self._closed.wait(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, 5)
            else:
                self._is_failing = False
                return result
        raise StorageError(f"the launch ended before its request to {self.url} did")


def in_parallel(work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
    """The results in order. The first error stops the rest, and is raised.

    The threads are daemons, because Python would wait for an executor's after a second Ctrl-C.
    """
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    waiting = iter(range(len(jobs)))

    def take_jobs() -> None:
        try:
            while not errors and (index := next(waiting, None)) is not None:
                results[index] = work(jobs[index])
        except BaseException as error:
            errors.append(error)

    count = min(_MOST_THREADS, math.ceil(len(jobs) / _JOBS_FOR_A_THREAD))
    threads = [threading.Thread(target=take_jobs, daemon=True) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    take_jobs()
    for thread in threads if all(isinstance(error, Exception) for error in errors) else ():
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(jobs))]
