"""S3, Google Cloud Storage and Azure, through obstore in helper processes.

Once a process has used obstore, it hangs in every fork of that process. A dataset may well read
with obstore in its workers, so the training process must never use it itself.
"""

import importlib.util
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hookloop import ConfigError

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_ERRORS: dict[str, type[Exception]] = {
    "absent": FileNotFoundError,
    "taken": FileExistsError,
    "denied": PermissionError,
    "wrong": ConfigError,
    "failed": OSError,
}

# `Popen` waits until a pipe of its own is closed. If the loop forked a DataLoader worker just then,
# the worker would hold that pipe open, and the upload would hang for as long as the worker lives.
_NO_FORK = threading.Lock()
os.register_at_fork(
    before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_NO_FORK.release
)


class CloudStorage:
    """Owns the helper processes, of which each serves one request at a time."""

    def __init__(self, url: str, timeout: float) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise ConfigError(f"{url} needs the package obstore. Run `pip install obstore`.")
        program = Path(__file__).with_name("cloud_helper.py")
        self._command = [sys.executable, "-P", str(program), url, str(timeout)]
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
        self._is_closed = False

    def get(self, key: str) -> bytes:
        return cast(bytes, self._ask("get", key))

    def put(self, key: str, data: bytes) -> None:
        self._ask("put", key, data)

    def create(self, key: str, data: bytes) -> None:
        self._ask("create", key, data)

    def keys(self, folder: str) -> list[str]:
        return cast(list[str], self._ask("keys", folder))

    def delete(self, keys: Sequence[str]) -> None:
        self._ask("delete", list(keys))

    def close(self) -> None:
        self._is_closed = True
        while self._helpers:
            _end(self._helpers.pop())

    def _ask(self, *request: object) -> Any:
        try:
            helper = self._idle.get_nowait()
        except queue.Empty:
            helper = self._start_helper()
        assert helper.stdin is not None
        assert helper.stdout is not None
        try:
            pickle.dump(request, helper.stdin)
            helper.stdin.flush()
            outcome, value = pickle.load(helper.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            _end(helper)
            raise OSError(f"the helper process ended with code {helper.returncode}") from None
        self._idle.put(helper)
        if outcome != "done":
            raise _ERRORS[outcome](_without_secrets(value))
        return value

    def _start_helper(self) -> "subprocess.Popen[bytes]":
        # A scheduler signals every process of a job, and the last upload comes after that. The
        # helper inherits this mask, and ends when its input does.
        signals = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            with _NO_FORK:
                helper = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={"TOKIO_WORKER_THREADS": "1", **os.environ},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._helpers.append(helper)
        if self._is_closed:  # Another thread has closed it, perhaps just now.
            _end(helper)
        return helper


def _end(helper: "subprocess.Popen[bytes]") -> None:
    helper.kill()
    with suppress(OSError, ValueError), helper:  # This closes its pipes.
        helper.wait()


def _without_secrets(message: str) -> str:
    """Warnings are kept in the run, and an error may quote a signed URL or the request's key."""
    message = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", message)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= 8:
            message = message.replace(value, f"${name}")
    return message
