"""One launch's saves: write beside the target, sync, agree, publish, prune."""

import functools
import logging
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import Run
from hookloop_checkpoint._format import (
    MANIFEST,
    SUMS,
    Manifest,
    rank_part,
    read_sums,
    sync,
    to_json,
    write_file,
    write_sums,
)
from hookloop_checkpoint._history import History
from hookloop_checkpoint._ranks import FileBarrier, gather_results
from hookloop_checkpoint._snapshot import StagingBuffer, split_state
from hookloop_checkpoint._store import CheckpointStore
from hookloop_checkpoint._tensors import stream

logger = logging.getLogger("hookloop.checkpoint")

_CHUNK = 4 << 20
_GRACE_SECONDS = 10


@attrs.frozen
class _PendingSave:
    """What this rank has to write for one checkpoint, and the scratch folder that it goes in."""

    number: int
    manifest: Callable[..., Manifest]
    """Makes the manifest, given the run's id and the time."""
    step: int
    is_final: bool
    folder: Path
    trees: dict[str, Any]
    tensor_files: Mapping[str, Iterable[memoryview]]


def finite_metrics(state: Mapping[str, Any]) -> dict[str, float]:
    """The state's finite metrics. Core stores a NaN or an infinity as a dict, which is left out."""
    metrics = state["metrics"]
    pairs = metrics.get("$dict", metrics.items())  # Core stores pairs if a name starts with `$`.
    return {name: value for name, value in pairs if not isinstance(value, dict)}


class CheckpointWriter:
    """Owns one rank's saves in one launch: the staging buffer, the thread and the barrier."""

    def __init__(
        self,
        run: Run,
        peers: Sequence[int],
        history: History,
        *,
        best: dict[str, str] | None,
        prune: Callable[[], None],
        on_ended: Callable[[int], None],
    ) -> None:
        """A collective: every rank makes its writer at the same point.

        The `peers`, who share a folder, save into it together. `history` ends with this launch.
        `on_ended` gets the number of each save, just before its future has an outcome.
        """
        self._peers, self._history, self._on_ended = peers, history, on_ended
        self._dir, self._rank, self._world_size = run.dir, run.rank, run.world_size
        self._store, self._best, self._prune = CheckpointStore(run.dir, run.holds_dir), best, prune
        self._buffer, self._saves, self._abandoned = StagingBuffer(), 0, False
        # This id is in every scratch folder's name, so that what a crashed launch left is never
        # mistaken for this launch's work.
        self._launch = gather_results(run, lambda: secrets.token_hex(8))[0]
        self._barrier = None
        if len(peers) > 1:
            folder = self._store.scratch(self._launch)
            self._barrier = FileBarrier(folder, run.rank, run.config.train.timeout)

    def prepare(self, run: Run) -> None:
        """Allocates the staging buffer. Call it after a step, when the optimizers' state exists."""
        states = [state for optimizer in run.optimizers for state in optimizer.state.values()]
        values = [value for value in run.model.state_dict().values() if not is_lazy(value)]
        values += [value for state in states if isinstance(state, dict) for value in state.values()]
        dense = [value for value in values if isinstance(value, Tensor) and not value.is_sparse]
        self._buffer.prefault(
            split_state({"model": dense, "rank": {}}, self._rank, self._world_size)
        )

    def save(
        self,
        state: Mapping[str, Any],
        *,
        background: bool,
        after_failure: bool = False,
        nonfinite: Sequence[str] = (),
    ) -> Future[Path]:
        is_final = state.get("final", False)
        stored = {"model": state["model"], "rank": {}} if is_final else state
        parts = split_state(stored, self._rank, self._world_size)
        self._saves += 1
        manifest = functools.partial(
            Manifest,
            step=state["step"],
            world_size=self._world_size,
            metrics={} if is_final else finite_metrics(state),
            best=self._best,
            after_failure=after_failure,
            nonfinite=list(nonfinite),
            launch=self._history.launches[-1][0],
            serial=self._saves,
            earlier=self._history.launches[:-1],
        )
        save = _PendingSave(
            self._saves,
            manifest,
            state["step"],
            is_final,
            self._store.scratch(f"{self._launch}-{self._saves}"),
            {stem: part.tree for stem, part in parts.items()},
            self._buffer.stage(parts)
            if background
            else {stem: stream(part.tensors) for stem, part in parts.items()},
        )
        future: Future[Path] = Future()
        if background:
            # This is a daemon thread, because Python waits for an executor's threads at exit, even
            # after a second Ctrl-C.
            threading.Thread(None, self._run, "hookloop-save", (save, future), daemon=True).start()
        else:
            self._run(save, future)
        return future

    def shorten_timeout(self) -> None:
        """Cuts the wait for other ranks short: the launch is failing, and one may have died."""
        if self._barrier is not None:
            self._barrier.give_up_in(_GRACE_SECONDS)

    def abandon(self) -> None:
        """The launch is letting go of the run folder, so a save still under way must stop."""
        self._abandoned = True

    def _run(self, save: _PendingSave, future: Future[Path]) -> None:
        is_first = self._rank == self._peers[0]
        try:
            try:
                (self._save_on_first_rank if is_first else self._save_on_other_rank)(save)
            finally:
                self._on_ended(save.number)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self._store.folder_of(save.step))

    def _save_on_other_rank(self, save: _PendingSave) -> None:
        assert self._barrier is not None
        failed: int | None = self._rank
        try:
            write_sums(save.folder / f"{rank_part(self._rank)}.sha256", self._write(save))
            failed = None
        # A rank waits even after it has failed, or its next report could replace this one before
        # the first rank has read it.
        finally:
            self._barrier.report(save.number, failed)
            failed = self._barrier.wait(save.number, self._peers[:1])
        _raise_for(failed)

    def _save_on_first_rank(self, save: _PendingSave) -> None:
        failed: int | None = self._rank
        try:
            try:
                sums = self._write(save)
            # It waits even after it has failed, or a slow rank would write into the folder
            # after it has been removed.
            finally:
                others = self._peers[1:]
                other = self._barrier.wait(save.number, others) if self._barrier else None
            if other is not None:
                failed = other
                _raise_for(other)
            self._publish(save, sums)
            failed = None
        finally:
            shutil.rmtree(save.folder, ignore_errors=True)
            if self._barrier is not None:
                self._barrier.report(save.number, failed)
        try:
            self._prune()
        except OSError as error:
            logger.warning("older checkpoints could not be removed: %s", error)

    def _write(self, save: _PendingSave) -> dict[str, str]:
        self._raise_if_abandoned()
        save.folder.mkdir(parents=True, exist_ok=True)
        files = {f"{stem}.safetensors": content for stem, content in save.tensor_files.items()}
        files |= {f"{stem}.json": [memoryview(to_json(tree))] for stem, tree in save.trees.items()}
        return {
            name: write_file(save.folder / name, self._in_chunks(content))
            for name, content in files.items()
        }

    def _in_chunks(self, content: Iterable[memoryview]) -> Iterator[memoryview]:
        for piece in content:
            for start in range(0, len(piece), _CHUNK):
                self._raise_if_abandoned()
                yield piece[start : start + _CHUNK]

    def _raise_if_abandoned(self) -> None:
        if self._abandoned:
            raise InterruptedError("the launch ended before the save did")
        self._store.require_folder()

    def _publish(self, save: _PendingSave, sums: dict[str, str]) -> None:
        for rank in self._peers[1:]:
            theirs = save.folder / f"{rank_part(rank)}.sha256"
            sums |= read_sums(theirs)
            theirs.unlink()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        manifest = save.manifest(run=self._store.run_id(), saved_at=now)
        sums[MANIFEST] = write_file(save.folder / MANIFEST, [to_json(attrs.asdict(manifest), 2)])
        write_sums(save.folder / SUMS, sums)
        with suppress(FileNotFoundError):
            # A resume does not log the earlier steps again, so their lines must be on disk too.
            sync(self._dir / "metrics.jsonl")
        self._raise_if_abandoned()
        publish = self._store.publish_final if save.is_final else self._store.publish
        publish(save.folder, save.step)


def _raise_for(failed: int | None) -> None:
    if failed is not None:
        raise OSError(f"rank {failed} could not write its part")
