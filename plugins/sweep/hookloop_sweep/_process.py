"""One trial's process, and the sweep's end of its link."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hookloop.kit import read_warnings
from hookloop_sweep._plugin import LINK_VARIABLE

# A trial is a job of its own, even if a launcher has started the sweep.
_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def spawn(
    arguments: Sequence[str], environment: Mapping[str, str], log: Path
) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it gets each signal once: from the sweep.

    A second SIGINT would end it without a save. With -P, as for the `hookloop` script, a file in
    the working directory cannot shadow a module.
    """
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "hookloop", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


class TrialProcess:
    """Owns a `hookloop train` process, and the socket on which it reports."""

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        *,
        log: Path,
        address: Path,
        metric: str,
        prunes: bool,
    ) -> None:
        self._log, self._log_start = log, log.stat().st_size if log.exists() else 0
        self._started_at = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._started = time.monotonic()
        self._unread = b""
        self._is_connected = False
        link = json.dumps({"address": str(address), "metric": metric, "prunes": prunes})
        environment = {k: v for k, v in os.environ.items() if k not in _LAUNCHERS_VARIABLES}
        environment |= {"WORLD_SIZE": "1", "PYTHONUNBUFFERED": "1", LINK_VARIABLE: link}

        address.unlink(missing_ok=True)
        self.socket = socket.create_server(str(address), family=socket.AF_UNIX)
        """The listening socket until the trial connects, and then the connection."""
        self.socket.setblocking(False)
        try:
            self._process = spawn(arguments, environment | dict(variables), log)
        except OSError:
            self.socket.close()
            raise

    @property
    def is_linked(self) -> bool:
        return self.socket.fileno() >= 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def messages(self) -> Iterator[dict[str, Any]]:
        """Those that have arrived. It does not wait."""
        with suppress(BlockingIOError):
            if not self._is_connected:
                listener, self.socket = self.socket, self.socket.accept()[0]
                listener.close()
                self.socket.setblocking(False)
                self._is_connected = True
            while self.is_linked:
                *lines, self._unread = (self._unread + self._receive()).split(b"\n")
                yield from map(json.loads, lines)

    def _receive(self) -> bytes:
        with suppress(ConnectionError):
            if data := self.socket.recv(1 << 16):
                return data
        self.socket.close()
        return b""

    def answer(self, *, pruned: bool) -> None:
        with suppress(OSError):  # It has been killed since it asked.
            self.socket.send(b"1" if pruned else b"0")

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def close(self) -> None:
        self.socket.close()

    def cause_of_failure(self, run_dir: Path) -> str:
        """From the signal that ended it, the error that it recorded, or its last line of output."""
        code = self._process.returncode
        with suppress(ValueError):
            name = signal.Signals(-code if code < 0 else code - 128).name
            hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
            return f"it was ended by {name}{hint}"
        for entry in read_warnings(run_dir):
            is_cores = entry["level"] == "error" and entry["source"] == "hookloop"
            if is_cores and entry["time"] >= self._started_at:
                message: str = entry["message"].removeprefix("the launch failed: ")
                return re.sub(r"^[\w.]+\.ConfigError: ", "", message).partition('\n  File "')[0]
        with suppress(OSError, IndexError), self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 4096))
            return (
                f"exit code {code}: {log.read().decode(errors='replace').strip().splitlines()[-1]}"
            )
        return f"exit code {code}"
