"""Writes one rank's files in a launch's folder."""

import logging
from contextlib import suppress

from hookloop import Run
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
from hookloop_telemetry._trace import trace

logger = logging.getLogger("hookloop.telemetry")


class LaunchWriter:
    """Owns this rank's files for one launch. A write that fails is warned of once, not raised."""

    def __init__(self, run: Run) -> None:
        """Makes the launch's folder. Every rank must call this, to agree on the folder's number.

        Rank 0 also closes the spans that the launch before left open when it was killed.
        """
        earlier = launch_numbers(run.dir) if run.rank == 0 else []
        number = run.broadcast(max(earlier, default=0) + 1)
        folder = launch_folder(run.dir, number)
        folder.mkdir(parents=True, exist_ok=True)
        for files in ranks_of(launch_folder(run.dir, number - 1)) if earlier else ():
            append(files.log, files.open_spans("killed"))
        self.files = RankFiles(folder, run.rank)
        self._run = run
        self._warned = False

    def write(self, spans: list[Record], summary: Record, parts_at_save: Record | None) -> None:
        """`parts_at_save` is the launch's time by part, if a checkpoint is about to be saved."""
        try:
            append(self.files.log, spans)
            self.files.write_summary(summary)
            if parts_at_save is not None and self._run.rank == 0:
                held = {part: parts_at_save[part] for part in OF_STEPS}
                append(saves_log(self.files.folder), [{"step": self._run.step, "parts_ns": held}])
        except OSError as error:
            if not self._warned:
                logger.warning("telemetry cannot write, and training goes on without: %s", error)
            self._warned = True

    def write_trace(self) -> None:
        """The rank that ends last writes the trace, as no collective may run after a failure."""
        folder = self.files.folder
        with suppress(OSError):  # `write` has warned of it already
            summaries = (RankFiles(folder, rank).summary() for rank in range(self._run.world_size))
            if all(summary and summary["outcome"] for summary in summaries):
                replace(folder / "trace.json", trace([folder]))
