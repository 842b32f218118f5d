"""Keeps a launch's warnings and errors in its run folder, where they can be found after the job."""

import json
import logging
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hookloop._config.problems import ConfigError
from hookloop.kit import LogFile
from hookloop.kit._reader import warnings_file

FORMAT = 1

_MOST_EARLY = 1000


class WarningLog:
    """Owns one rank's file of warnings, and those that came before the launch had its folder."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self._early: deque[dict[str, Any]] = deque(maxlen=_MOST_EARLY)
        self._file: LogFile | None = None
        self._rank = 0
        self._has_failure = False
        self._step: Callable[[], int | None] = lambda: None

    def write_to(
        self, folder: Path, may_write: Callable[[], bool], rank: int, step: Callable[[], int | None]
    ) -> None:
        """Writes the warnings so far, and each later one as it comes."""
        self._rank, self._step = rank, step
        # A disk that has no room for this file has none for the others, which say so.
        self._file = LogFile(warnings_file(folder, rank), may_write, on_failure=lambda _: None)
        while self._early:
            self._write(self._early.popleft())

    def add(self, level: str, source: str, message: str) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "step": self._step(), "level": level, "source": source}
        self._write({**entry, "message": message})

    def add_failure(self, error: Exception) -> None:
        """Keeps the exception that ends the launch. Only the first call counts."""
        if not self._has_failure:
            self._has_failure = True
            trace = None if isinstance(error, ConfigError) else error.__traceback__
            summary = "".join(traceback.format_exception_only(error))
            stack = "".join(traceback.format_tb(trace))
            self.add("error", "hookloop", f"the launch failed: {summary}{stack}".rstrip())

    def _write(self, entry: dict[str, Any]) -> None:
        if self._file is None:
            self._early.append(entry)
        else:
            line = json.dumps({"format": FORMAT, "rank": self._rank, **entry})
            self._file.append(f"{line}\n".encode())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Listener(logging.Handler):
    """Owns the process's one tap on hookloop's loggers and on `warnings`, and the open logs.

    A handler alone hears nothing once the program raises a logger's level or disables it, as
    `dictConfig` does by default. So each logger is also tapped ahead of those checks. What the
    program's own handlers get stays the same.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._logs: list[WarningLog] = []
        self._taps = ExitStack()
        self._changing = threading.Lock()

    def add(self, log: WarningLog) -> None:
        with self._changing:
            if not self._logs:
                self._tap_python_warnings()
                logging.getLogger("hookloop").addHandler(self)  # It covers loggers made later.
                self._taps.callback(logging.getLogger("hookloop").removeHandler, self)
            self._logs = [*self._logs, log]
            for name, logger in list(logging.root.manager.loggerDict.items()):
                is_ours = name.partition(".")[0] == "hookloop"
                if is_ours and isinstance(logger, logging.Logger) and "handle" not in vars(logger):
                    self._tap(logger)

    def remove(self, log: WarningLog) -> None:
        with self._changing:
            self._logs = [each for each in self._logs if each is not log]
            if not self._logs:
                self._taps.close()

    def _tap(self, logger: logging.Logger) -> None:
        is_enabled, handle = logger.isEnabledFor, logger.handle

        def keep_and_handle(record: logging.LogRecord) -> None:
            if record.levelno >= self.level:
                self.emit(record)
            if is_enabled(record.levelno):
                handle(record)

        taps = {"isEnabledFor": lambda level: level >= self.level or is_enabled(level)}
        for name, tap in {**taps, "handle": keep_and_handle}.items():
            setattr(logger, name, tap)
            self._taps.callback(delattr, logger, name)

    def _tap_python_warnings(self) -> None:
        """It hears those that Python's filters let through, and they are shown as usual."""
        show = warnings.showwarning

        def keep_and_show(
            message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
        ) -> None:
            self._keep("warning", f"{filename}:{lineno}", f"{category.__name__}: {message}")
            show(message, category, filename, lineno, *rest, **more)

        def restore() -> None:
            if warnings.showwarning is keep_and_show:
                warnings.showwarning = show

        warnings.showwarning = keep_and_show
        self._taps.callback(restore)

    def emit(self, record: logging.LogRecord) -> None:
        if not vars(record).get("hookloop_kept"):  # The tap and the handler may both hear it.
            record.hookloop_kept = True
            with suppress(Exception):  # The handler that shows a malformed message reports it.
                self._keep(record.levelname.lower(), record.name, self.format(record))

    def _keep(self, level: str, source: str, message: str) -> None:
        """A message belongs to its thread's launch. One from any other thread goes to all."""
        own = [log for log in self._logs if log.thread is threading.current_thread()]
        for log in own or self._logs:
            log.add(level, source, message)


_listener = _Listener()


@contextmanager
def warnings_kept() -> Iterator[WarningLog]:
    """Gives the log that hears all warnings in the block, and the exception that ends it."""
    log = WarningLog()
    _listener.add(log)
    try:
        yield log
    except Exception as error:
        log.add_failure(error)
        raise
    finally:
        _listener.remove(log)
        log.close()
