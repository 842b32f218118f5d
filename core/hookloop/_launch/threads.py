"""Notices two launches in threads of one process, which cannot both be exact."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("hookloop")

_running: list[tuple[int, int]] = []
"""The process and the thread of each launch that is under way. A fork inherits the list."""


@contextmanager
def warning_of_other_threads() -> Iterator[None]:
    """Taking turns instead would hang a launch that waits for the other, and undo the point of
    the threads. A launch inside a hook of another is fine: it puts the generators back."""
    process, thread = mine = os.getpid(), threading.get_ident()
    _running.append(mine)
    try:
        if any(other[0] == process and other[1] != thread for other in list(_running)):
            logger.warning(
                "another thread of this process is running hookloop too. Both seed the same global "
                "random generators, so each changes the other's initial weights, dropout and "
                "augmentation, and neither can be repeated or resumed exactly. Give each run a "
                "process of its own."
            )
        yield
    finally:
        _running.remove(mine)
