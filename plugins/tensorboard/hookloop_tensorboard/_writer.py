"""What one launch writes. Every rank has a writer, but only rank 0 touches the files."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from hookloop import Run
from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._log import EventLog
from hookloop_tensorboard._protos import Summary


class RankZeroWriter:
    """Owns the event log, which only rank 0 writes, and any error that it has yet to raise."""

    def __init__(self, run: Run, *, uses_collectives: bool) -> None:
        """`uses_collectives` says that the plugin runs collectives in this launch."""
        self._run = run
        self._log = EventLog(run.dir / "tensorboard", run.holds_dir)
        self._uses_collectives = uses_collectives
        self._failure: Exception | None = None

    def begin(self, kept: Collection[str]) -> None:
        run = self._run
        if run.rank == 0:
            with self._deferring_errors():
                config = summaries.text("config", (run.dir / "config.yaml").read_text("utf-8"))
                about = config, summaries.hyperparameters(run.config.to_dict())
                self._log.begin(run.step, kept, about)
        self.raise_if_rank_0_failed()

    def write(self, values: Iterable[Summary.Value], step: int | None = None) -> None:
        """Only rank 0 iterates over `values`, so a generator costs the others nothing."""
        if self._run.rank == 0 and self._failure is None:
            with self._deferring_errors():
                self._log.write(self._run.step if step is None else step, values)

    def tags(self) -> list[str]:
        """The tags that have been written for the current step, for a checkpoint."""
        self._log.flush()  # A resume does not repeat the events that are waiting for room.
        return self._log.tags_at(self._run.step)

    def raise_if_rank_0_failed(self) -> None:
        """Raises on every rank if rank 0 has failed to write. Call it before each collective."""
        if self._uses_collectives and self._run.broadcast(self._failure is not None):
            failure, self._failure = self._failure, None
            raise failure or RuntimeError("rank 0 could not write for TensorBoard.")

    def close(self) -> None:
        self._log.close()
        if self._failure is not None:
            raise self._failure

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        # An optional plugin is switched off only on the rank where it raises, and the others
        # would then wait for that rank in the next collective.
        try:
            yield
        except Exception as error:
            if not self._uses_collectives:
                raise
            self._failure = error
