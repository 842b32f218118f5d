"""The JSON Lines files in `debug/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookloop import Run
from hookloop.kit import LogFile
from hookloop_debug._text import as_json, logger


class ReportFiles:
    """Owns the open report files. On a full disk their lines wait for room, after one warning."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._files: dict[Path, LogFile] = {}
        self._warned = False

    def append(self, path: Path, record: Mapping[str, Any]) -> None:
        if path not in self._files:
            self._files[path] = LogFile(path, self._run.holds_dir, on_failure=self._warn)
        self._files[path].append(as_json(record).encode())

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "debug cannot write a report: %s. Training goes on, and it catches up once it can.",
                error,
            )
