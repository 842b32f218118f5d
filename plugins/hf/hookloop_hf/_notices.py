"""Notices that every rank would give alike, and that one rank prints."""

import logging

import attrs

logger = logging.getLogger("hookloop.hf")


@attrs.frozen
class Notices:
    """Owns whether this rank is the one that speaks."""

    _speaks: bool = True

    def info(self, notice: str) -> None:
        if self._speaks:
            logger.info("%s", notice)

    def warn(self, notice: str) -> None:
        if self._speaks:
            logger.warning("%s", notice)
