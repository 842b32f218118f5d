"""Shows what hookloop has to say, unless the program has set up logging itself."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hookloop.kit import LogStream


class _StderrHandler(logging.Handler):
    """Writes each message to stderr, with the rank where that matters."""

    def __init__(self) -> None:
        super().__init__()
        self._stream, self._lines = sys.stderr, LogStream(sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        if rank := int(os.environ.get("RANK") or 0):
            names_rank = record.getMessage().startswith("rank ")
            if not (level or names_rank):
                return  # rank 0 says the same
            level += "" if names_rank else f"rank {rank}: "
        try:
            # Looked up each time: a progress bar or a notebook replaces sys.stderr.
            if self._stream is not sys.stderr:
                self._stream, self._lines = sys.stderr, LogStream(sys.stderr)
            self._lines.write(f"hookloop: {level}{self.format(record)}\n")
        except Exception:  # a closed pipe must not end the run
            self.handleError(record)

    def flush(self) -> None:
        """Writes the messages that have been waiting for room."""
        with suppress(Exception):
            self._lines.write("")


@contextmanager
def messages_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("hookloop"), _StderrHandler()
    level, propagate = logger.level, logger.propagate
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.propagate = False  # or a library that sets up logging later doubles each line
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        handler.flush()
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
