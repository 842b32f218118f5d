"""Shows what hookloop has to say, unless the program has set up logging itself."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _StderrHandler(logging.Handler):
    """Writes each message to stderr, with the rank where that matters."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        if rank := int(os.environ.get("RANK") or 0):
            if not level:
                return  # rank 0 says the same
            level += "" if record.getMessage().startswith("rank ") else f"rank {rank}: "
        try:
            # Looked up each time: a progress bar or a notebook replaces sys.stderr.
            sys.stderr.write(f"hookloop: {level}{self.format(record)}\n")
            sys.stderr.flush()
        except OSError:
            pass  # Neither a closed pipe nor a full disk must end the run.
        except Exception:
            self.handleError(record)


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
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
