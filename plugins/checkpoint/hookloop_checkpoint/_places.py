"""Where a training launch finds and keeps its checkpoints: in its folder, or under a prefix too."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hookloop import Run
from hookloop_checkpoint import _reader as reader
from hookloop_checkpoint._format import Manifest
from hookloop_checkpoint._history import History, next_launch
from hookloop_checkpoint._policy import Retention
from hookloop_checkpoint._remote.choice import FolderRecord
from hookloop_checkpoint._remote.initial import fetch_weights
from hookloop_checkpoint._remote.inventory import manifest_in
from hookloop_checkpoint._remote.reading import Location, is_prefix
from hookloop_checkpoint._remote.session import RemoteSession
from hookloop_checkpoint._remote.uploads import Uploads
from hookloop_checkpoint._store import CheckpointStore


class LocalPlaces:
    """Owns one launch's use of the run folder's checkpoints, but for the writing of them."""

    def __init__(self, run: Run, peers: Sequence[int], retention: Retention) -> None:
        self.peers = peers
        """The ranks that share this rank's folder."""
        self._run, self._retention = run, retention
        self._store = CheckpointStore(run.dir, run.holds_dir)
        self._until_training = ExitStack()

    def resume(self) -> dict[str, Any] | None:
        return reader.resume(self._run)

    def initial_state(self, source: Location) -> dict[str, Any]:
        run = self._run
        if not run.broadcast(is_prefix(source)):
            return reader.initial_weights(run, Path(source))
        weights = fetch_weights(run, self.peers, source, self._until_training)
        return reader.as_initial_state(run, weights)

    def manifests(self) -> dict[int, Manifest]:
        return self._store.manifests()

    def open_best(self) -> dict[str, Any] | None:
        return reader.open_best(self._run)

    def begin(self, on_upload_timed: Callable[[float], object]) -> History:
        """Returns the history that this launch's checkpoints will have. Every rank calls it."""
        self._until_training.close()
        past = self._run.broadcast(self._past() if self._run.rank == 0 else History())
        return past.followed_by(self._number_launch(past))

    def _past(self) -> History:
        resumed = manifest_in(self._store.folder_of(self._run.step))
        return History.of(resumed) if resumed else History()

    def _number_launch(self, past: History) -> int:
        record = FolderRecord.read(self._store.path) or FolderRecord()
        return self._run.broadcast(next_launch(past.latest, record.launch, record.rolled_back))

    def prune(self) -> None:
        if self._retention.newest is not None:
            self._store.prune(self._retention.newest, self._retention.best, self._spared())

    def _spared(self) -> Collection[int]:
        return ()

    def note_save(self, saves: int) -> None:
        """The writer's thread calls this when the launch's save of that number has ended."""

    def poll(self) -> None:
        """The loop calls this after each step."""

    def end_training(self) -> None:
        if self._run.rank == self.peers[0]:
            self._store.discard_final(self._run.step)

    def finish(self) -> None:
        """Waits for whatever follows the launch's last save."""

    def close(self) -> None:
        self._until_training.close()


class RemotePlaces(LocalPlaces):
    """Owns the launch's session with its prefix as well, and the uploads once it trains."""

    def __init__(
        self, run: Run, peers: Sequence[int], retention: Retention, url: Location, timeout: float
    ) -> None:
        super().__init__(run, peers, retention)
        self._session = RemoteSession(run, peers, url, retention, timeout)
        self._uploads: Uploads | None = None
        self._has_ended_training = False
        self.latest_rollback = self._session.latest_rollback

    def resume(self) -> dict[str, Any] | None:
        run, fetched = self._run, self._session.fetched
        if not self._session.is_split:
            return super().resume()
        if fetched is None:
            return None
        final = reader.as_final_model(fetched.final_weights()) if fetched.has_final else {}
        return reader.read_for_loop(run, fetched.state(run.rank, run.world_size)) | final

    def manifests(self) -> dict[int, Manifest]:
        local = super().manifests()
        history = History.of(local[max(local)]) if local else History()
        return self._session.checkpoints(history) | local

    def open_best(self) -> dict[str, Any] | None:
        if self._uploads is None or not self._session.is_split:
            return super().open_best()
        self._uploads.wait_for_all()
        return self._session.open_best()

    def begin(self, on_upload_timed: Callable[[float], object]) -> History:
        history = super().begin(on_upload_timed)
        self._uploads = self._session.start_uploads(history, on_upload_timed)
        return history

    def _number_launch(self, past: History) -> int:
        return self._session.take_over()

    def _spared(self) -> Collection[int]:
        return self._uploads.in_use if self._uploads else ()

    def note_save(self, saves: int) -> None:
        if self._uploads is not None:
            self._uploads.note_save(saves)

    def poll(self) -> None:
        if self._uploads is not None:
            self._uploads.poll(self._run)

    def end_training(self) -> None:
        super().end_training()
        self._has_ended_training = True

    def finish(self) -> None:
        run = self._run
        if self._uploads is None and run.ending is None and self._session.lacks_the_end():
            self._has_ended_training = True
            self.begin(lambda _: None)
        if self._uploads is not None and run.holds_dir():
            self._uploads.finish(run, hurry=run.ending is not None or not self._has_ended_training)
            if run.rank == self.peers[0] and run.ending is None:
                with suppress(OSError):  # The next save tries again, and warns.
                    self.prune()  # An upload may have held on to a checkpoint.

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(super().close)
            stack.callback(self._session.close)
            if self._uploads is not None:
                stack.callback(self._uploads.stop)
                self._uploads.send_last_logs(self._run)
