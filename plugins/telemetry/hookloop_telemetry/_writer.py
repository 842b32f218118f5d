"""Writes one rank's files in a launch's folder."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from hookloop.kit import LogFile
from hookloop_telemetry._files import (
    RankFiles,
    Record,
    append,
    launch_folder,
    launch_numbers,
    ranks_of,
    replace,
    saves_log,
)
from hookloop_telemetry._goodput import OF_STEPS
from hookloop_telemetry._job import Job
from hookloop_telemetry._trace import trace

logger = logging.getLogger("hookloop.telemetry")


class LaunchWriter:
    """Owns this rank's files for one launch. A write that fails is warned of once, not raised."""

    def __init__(self, job: Job) -> None:
        """Makes the launch's folder. Every rank must call this, to agree on the folder's number.

        Rank 0 also closes the spans that the launch before left open when it was killed.
        """
        earlier = launch_numbers(job.dir) if job.rank == 0 else []
        number = job.broadcast(max(earlier, default=0) + 1)
        folder = launch_folder(job.dir, number)
        folder.mkdir(parents=True, exist_ok=True)
        self.files = RankFiles(folder, job.rank)
        self._job = job
        self._warned = False
        self._spans, self._saves = self._log(self.files.log), self._log(saves_log(folder))
        for files in ranks_of(launch_folder(job.dir, number - 1)) if earlier else ():
            with closing(self._log(files.log)) as log:
                append(log, files.open_spans("killed"))

    def _log(self, path: Path) -> LogFile:
        return LogFile(path, self._job.holds_dir, on_failure=self._warn)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "telemetry cannot write: %s. Training goes on, and it catches up once it can.",
                error,
            )

    def write(self, spans: list[Record], summary: Record, parts_at_save: Record | None) -> None:
        """`parts_at_save` is the launch's time by part, if a checkpoint is about to be saved."""
        append(self._spans, spans)
        try:
            if self._job.holds_dir():
                self.files.write_summary(summary)
        except OSError as error:
            self._warn(error)
        if parts_at_save is not None and self._job.rank == 0:
            held = {part: parts_at_save[part] for part in OF_STEPS}
            append(self._saves, [{"step": self._job.step, "parts_ns": held}])

    def close(self) -> None:
        self._spans.close()
        self._saves.close()

    def write_trace(self) -> None:
        """The rank that ends last writes the trace, as no collective may run after a failure."""
        folder = self.files.folder
        if not self._job.holds_dir():
            return
        with suppress(OSError):  # `write` has warned of it already
            summaries = (RankFiles(folder, rank).summary() for rank in range(self._job.world_size))
            if all(summary and summary["outcome"] for summary in summaries):
                replace(folder / "trace.json", trace([folder]))
