"""Brings a checkpoint from a prefix into each node's folder. Each rank fetches its own files."""

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import attrs

from hookloop import Run
from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import (
    FINAL,
    SUMS,
    CheckpointError,
    read_sums,
    write_sums,
)
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._reader import open_state
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.inventory import manifest_in, writer_of
from hookloop_checkpoint._remote.parts import Downloader, checksum_of
from hookloop_checkpoint._remote.records import Files, StoredCheckpoint
from hookloop_checkpoint._store import CheckpointStore
from hookloop_checkpoint._tensors import Opener

logger = logging.getLogger("hookloop.checkpoint")


def connect_on_all_ranks(
    run: Run, location: str | os.PathLike[str], timeout: float, clean_ups: ExitStack
) -> Client:
    """If one rank cannot, as for want of a package or a mount, all raise its error."""
    clients: list[Client] = []

    def connect() -> None:
        clients.append(clean_ups.enter_context(closing(Client(location, timeout))))

    gather_results(run, connect)
    return clients[0]


@attrs.frozen
class Fetched:
    """A verified checkpoint in this node's folder, with a way to read the other nodes' files."""

    folder: Path
    _elsewhere: dict[Path, Callable[[], Any]]
    has_final: bool = False

    def state(self, rank: int = 0, world_size: int = 1) -> dict[str, Any]:
        return open_state(self.folder, rank, world_size, self._opener)

    def final_weights(self) -> dict[str, Any]:
        weights: dict[str, Any] = open_state(self.folder / FINAL, opener=self._opener)["model"]
        return weights

    @property
    def _opener(self) -> Opener:
        return lambda path: self._elsewhere[path]() if path in self._elsewhere else path.open("rb")


@attrs.frozen
class Fetcher:
    """Owns the division of a download among the ranks. Every rank must make each call."""

    _run: Run
    _peers: Sequence[int]
    """The ranks that share this rank's folder."""
    _downloader: Downloader
    _store: CheckpointStore

    def fetch(self, stored: StoredCheckpoint) -> Fetched:
        """A file that the folder has already is only checked. Raises `CheckpointError`."""
        step, store = stored.manifest.step, self._store
        folder = store.folder_of(step)

        def publish(written: Path) -> None:
            if folder.exists():
                store.set_aside(folder, "superseded" if manifest_in(folder) else "damaged")
            store.publish(written, step)

        elsewhere = self._bring(stored, folder, publish)
        final = self.fetch_final(stored)
        return Fetched(folder, elsewhere | (final or {}), has_final=final is not None)

    def fetch_final(self, stored: StoredCheckpoint) -> dict[Path, Callable[[], Any]] | None:
        """Final weights matter only to a finished run, so their damage stops no resume."""
        step, store = stored.manifest.step, self._store
        folder = store.folder_of(step) / FINAL
        here = self._run.broadcast(manifest_in(folder))
        if stored.final is None or (here and here.order > stored.final.manifest.order):
            return None

        def publish(written: Path) -> None:
            store.discard_final(step)
            store.publish_final(written, step)

        try:
            return self._bring(stored.final, folder, publish)
        except CheckpointError as error:
            if self._run.rank == 0:
                logger.warning(
                    "passing over damaged final weights, for the trained ones: %s", error
                )
            return None

    def _bring(
        self, stored: StoredCheckpoint, folder: Path, publish: Callable[[Path], None]
    ) -> dict[Path, Callable[[], Any]]:
        """Returns how to open each file that this node has not fetched."""
        run, downloader, is_first = self._run, self._downloader, self._run.rank == self._peers[0]
        files = gather_results(run, lambda: downloader.files_of(stored) if run.rank == 0 else {})[0]
        here = gather_results(run, lambda: manifest_in(folder) if is_first else None)[
            self._peers[0]
        ]
        is_here = here is not None and here.identity == stored.manifest.identity
        work = folder if is_here else self._store.scratch(stored.folder.rpartition("/")[2])
        fetchers = self._divide(files, stored.manifest.world_size)

        def fetch_own() -> None:
            self._store.require_folder()
            for name in (name for name, rank in fetchers.items() if rank == run.rank):
                if checksum_of(work / name) != files[name].sha256:
                    downloader.fetch(files[name], work / name)

        def complete() -> None:
            before = read_sums(work / SUMS) if is_here else {}
            if (sums := before | {name: files[name].sha256 for name in fetchers}) != before:
                with atomic_replace(work / SUMS, sole_writer=True) as draft:
                    write_sums(draft, sums)
            if not is_here:
                publish(work)

        gather_results(run, fetch_own)
        gather_results(run, complete if is_first else lambda: None)
        others = files.keys() - fetchers.keys()
        return {folder / name: functools.partial(downloader.open, files[name]) for name in others}

    def _divide(self, files: Files, saved_by: int) -> dict[str, int]:
        """The files that this node fetches, each with the rank that does.

        A rank takes the files of the ranks that had its place in the job, so that all are verified.
        """
        size = self._run.world_size
        takers: dict[int, int] = {}
        for rank in reversed(self._peers):
            earlier = range(rank * saved_by // size, math.ceil((rank + 1) * saved_by / size))
            takers |= dict.fromkeys(earlier, rank)
        shared = {name: self._peers[0] for name in files if not name.startswith("rank-")}
        return {
            name: takers[writer_of(name)] for name in files if writer_of(name) in takers
        } | shared
