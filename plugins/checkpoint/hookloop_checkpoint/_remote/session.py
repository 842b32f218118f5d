"""One launch's dealings with its prefix: restore, take over, upload, and see the last one there."""

import logging
import os
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import attrs

from hookloop import ConfigError, Run
from hookloop_checkpoint._format import FINAL, Manifest
from hookloop_checkpoint._history import History, next_launch
from hookloop_checkpoint._policy import Retention, by_score
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._remote.channel import Channel, Follower
from hookloop_checkpoint._remote.choice import FolderRecord
from hookloop_checkpoint._remote.fetcher import Fetcher, connect_on_all_ranks
from hookloop_checkpoint._remote.inventory import Inventory, manifest_in
from hookloop_checkpoint._remote.logs import LogMirror
from hookloop_checkpoint._remote.parts import Downloader, PrunedError
from hookloop_checkpoint._remote.prefix import Lease, launch_folder, read_prefix, try_permissions
from hookloop_checkpoint._remote.publisher import Publisher, Rules
from hookloop_checkpoint._remote.records import RunManifest
from hookloop_checkpoint._remote.restorer import Restorer, require_same_run
from hookloop_checkpoint._remote.share import Share
from hookloop_checkpoint._remote.storage import folder_of
from hookloop_checkpoint._remote.uploads import Uploads
from hookloop_checkpoint._store import CheckpointStore, first_intact

logger = logging.getLogger("hookloop.checkpoint")

T = TypeVar("T")

_TRIES_BESIDE_A_JOB = 2


class RemoteSession:
    """Owns a launch's client and its lease on the prefix. Every rank must make each call."""

    def __init__(
        self,
        run: Run,
        peers: Sequence[int],
        location: str | os.PathLike[str],
        retention: Retention,
        timeout: float,
    ) -> None:
        """Restores the folder. The prefix is taken over only later, once the launch will train."""
        self._run, self._peers = run, peers
        self._store = CheckpointStore(run.dir, run.holds_dir)
        self._retention = retention
        self._damaged: set[str] = set()
        self._lease: Lease | None = None
        self._launch = 0
        _require_apart(run, location)
        with ExitStack() as unless_ready:
            self._client = connect_on_all_ranks(run, location, timeout, unless_ready)
            self._manifest = self._on_rank_0(lambda: read_prefix(self._client))
            self._on_each_node(self._try_permissions)
            self._restore()
            self._logs = self._mirror()
            unless_ready.pop_all()

    @property
    def is_split(self) -> bool:
        """Whether the nodes have a folder each, so that none has a whole checkpoint."""
        return len(self._peers) < self._run.world_size

    @property
    def latest_rollback(self) -> int:
        return max(self._manifest.rolled_back, self._record().rolled_back)

    def _on_rank_0(self, work: Callable[[], T]) -> T:
        results = gather_results(self._run, lambda: work() if self._run.rank == 0 else None)
        return cast(T, results[0])

    def _on_each_node(self, work: Callable[[], None]) -> None:
        gather_results(self._run, work if self._run.rank == self._peers[0] else lambda: None)

    def _try_permissions(self) -> None:
        require_same_run(self._store, self._manifest.run, self._client.url)
        if not try_permissions(self._client, self._manifest.launch) and self._run.rank == 0:
            logger.warning(
                "%s ignores conditional writes, so an earlier job that still runs may not be shut "
                "out. Upgrade the server, or start only one job on the prefix at a time.",
                self._client.url,
            )

    def _restore(self) -> None:
        for tries in range(1, _TRIES_BESIDE_A_JOB + 2):
            restorer = Restorer(
                run=self._run,
                peers=self._peers,
                store=self._store,
                downloader=Downloader(self._client),
                remote=self._manifest,
                keep_best=self._retention.best,
                upload=self._upload_now,
            )
            try:
                self.fetched = restorer.restore()
            except PrunedError:
                if tries > _TRIES_BESIDE_A_JOB:
                    raise
                if tries == _TRIES_BESIDE_A_JOB:  # That job saves faster than this one can fetch.
                    self.take_over()
                self._manifest = self._on_rank_0(lambda: read_prefix(self._client))
            else:
                self._damaged = restorer.damaged
                return

    def _mirror(self) -> LogMirror | None:
        return LogMirror(self._client, self._run) if self._run.rank == self._peers[0] else None

    def _upload_now(self, history: History) -> RunManifest:
        self.take_over()
        uploads = self._uploads(history, self._mirror(), lambda _: None)
        try:
            gather_results(self._run, uploads.wait_for_newest)
        finally:
            uploads.stop()
        self._manifest = self._on_rank_0(self._newest_manifest)
        return self._manifest

    def _newest_manifest(self) -> RunManifest:
        return self._lease.manifest if self._lease else self._manifest

    def checkpoints(self, history: History) -> dict[int, Manifest]:
        """The prefix's checkpoints that belong to `history`. This is no collective."""
        whole = [each for each in self._manifest.checkpoints if each.folder not in self._damaged]
        return {
            each.manifest.step: each.manifest for each in whole if history.includes(each.manifest)
        }

    def take_over(self) -> int:
        """Shuts out any earlier launch, and returns this one's number."""
        if not self._launch:
            self._launch, run_id = self._on_rank_0(self._take_lease)
            self._on_each_node(lambda: self._store.adopt(run_id))
        return self._launch

    def _record(self) -> FolderRecord:
        return FolderRecord.read(self._store.path) or FolderRecord()

    def _take_lease(self) -> tuple[int, str]:
        store, record = self._store, self._record()
        known = [record.launch, record.rolled_back, *(m.launch for m in store.manifests().values())]

        def claim(manifest: RunManifest) -> RunManifest:
            require_same_run(store, manifest.run, self._client.url)
            launch = max(manifest.launch, next_launch(*known))
            return attrs.evolve(manifest, launch=launch, run=manifest.run or store.run_id())

        self._lease = Lease(self._client, claim)
        return self._lease.manifest.launch, str(self._lease.manifest.run)

    def start_uploads(self, history: History, on_timed: Callable[[float], object]) -> Uploads:
        """`history` ends with this launch, which has taken over."""
        launch, path = self._launch, self._store.path
        # Only rank 0's folder gets this launch's metrics. The others must fetch them next time.
        self._on_rank_0(lambda: attrs.evolve(self._record(), launch=launch).write(path))
        return self._uploads(history, self._logs, on_timed)

    def _uploads(
        self, history: History, logs: LogMirror | None, on_timed: Callable[[float], object]
    ) -> Uploads:
        run, client, store = self._run, self._client, self._store
        inventory = Inventory.take(run, store, self._peers)
        folder = f"{launch_folder(self._launch)}/ranks-{run.broadcast(secrets.token_hex(4))}"
        channel = Channel(client, folder, run.world_size)
        share = Share(client, store, inventory, logs, rank=run.rank, launch=self._launch)
        published: deque[int] = deque()
        side: Publisher | Follower
        if self._lease is None:
            side = Follower(client, channel, share, run.rank, published.append)
        else:
            side = Publisher(
                client=client,
                lease=self._lease,
                channel=channel,
                share=share,
                store=store,
                run_dir=run.dir,
                rules=Rules(
                    history=history,
                    damaged=self._damaged,
                    retention=self._retention,
                    rolled_back=self._record().rolled_back,
                ),
                patience=run.config.train.timeout,
                on_published=published.append,
                on_timed=on_timed,
                unusable=dict.fromkeys(inventory.incomplete, "a node's part of it is missing"),
            )
        return Uploads(client, side, share, published)

    def lacks_the_end(self) -> bool:
        """Whether the prefix has yet to get something of a run that has finished."""

        def compare() -> bool:
            folder = self._store.folder_of(self._run.step)
            manifest, final = manifest_in(folder), manifest_in(folder / FINAL)
            stored = self._manifest.find(manifest.identity) if manifest else None
            is_there = stored is not None and (final is None or stored.final is not None)
            return not is_there or self._manifest.finished_at != self._run.step

        return self._on_rank_0(compare)

    def open_best(self) -> dict[str, Any] | None:
        """The unread state of the prefix's best checkpoint, if one has a score."""
        manifest = self._on_rank_0(self._newest_manifest)
        by_step = {each.manifest.step: each for each in manifest.checkpoints}
        if not (ranked := [by_step[step] for step in by_score(manifest.manifests())]):
            return None
        fetcher = Fetcher(self._run, self._peers, Downloader(self._client), self._store)
        return first_intact(ranked, fetcher.fetch, quiet=self._run.rank > 0)[1].state()

    def close(self) -> None:
        self._client.close()


def _require_apart(run: Run, location: str | os.PathLike[str]) -> None:
    if (folder := folder_of(location)) is not None:
        ours, theirs = run.dir.resolve(), folder.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise ConfigError(
                f"plugins.checkpoint.remote: {folder} and run.dir must not be inside one another. "
                "Choose a folder on another disk."
            )
