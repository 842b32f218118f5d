"""Makes a launch's folder hold the run as it stands, from the prefix and from what is there."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import attrs

from hookloop import ConfigError, Run
from hookloop_checkpoint._format import CheckpointError, Manifest, verify
from hookloop_checkpoint._history import History
from hookloop_checkpoint._policy import by_score
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._remote.choice import Choice, FolderRecord
from hookloop_checkpoint._remote.fetcher import Fetched, Fetcher
from hookloop_checkpoint._remote.inventory import Inventory, manifest_in
from hookloop_checkpoint._remote.logs import fetch_logs, replace_logs
from hookloop_checkpoint._remote.parts import Downloader
from hookloop_checkpoint._remote.records import RunManifest
from hookloop_checkpoint._store import CheckpointStore

logger = logging.getLogger("hookloop.checkpoint")


def require_same_run(store: CheckpointStore, run_id: str | None, url: str) -> None:
    """A folder that has no checkpoint belongs to no run yet."""
    if run_id is not None and (ours := store.owner()) not in (None, run_id):
        raise ConfigError(
            f"plugins.checkpoint.remote: {url} holds the run {run_id}, and {store.path.parent} "
            f"holds another ({ours}). Give each run a prefix of its own, or choose an empty "
            "run.dir to carry that one on."
        )


@attrs.define(kw_only=True, eq=False)
class Restorer:
    """Owns one try at that, for one manifest. Every rank must call `restore`."""

    _run: Run
    _peers: Sequence[int]
    _store: CheckpointStore
    _downloader: Downloader
    _remote: RunManifest
    _keep_best: int
    _upload: Callable[[History], RunManifest]
    """Uploads the folders' newest checkpoint of that history, and returns the new manifest."""
    damaged: set[str] = attrs.field(init=False, factory=set)
    """The folders under the prefix that have been found damaged."""
    _local: set[str] = attrs.field(init=False, factory=set)
    _reasons: dict[int, str] = attrs.field(init=False, factory=dict)

    def restore(self) -> Fetched | None:
        """Afterwards the folder's newest checkpoint is the one to resume from, if it has any."""
        run, store = self._run, self._store
        self._on_each_node(self._open_folder)
        local = Inventory.take(run, store, self._peers).manifests.values()
        self._local = {manifest.identity for manifest in local}
        record = run.broadcast(FolderRecord.read(store.path)) or FolderRecord()
        choice = Choice.between(local, record.rolled_back, self._remote)
        self._on_each_node(lambda: self._bring_logs(choice.lead))
        chosen, fetched = self._first_whole(choice) or (None, None)
        history = History() if chosen is None else choice.history.up_to(chosen.step)
        self._on_each_node(lambda: self._set_aside_others(history))
        if chosen is not None and len(self._peers) == run.world_size:
            self._fetch_best([each for each in choice.candidates if history.includes(each)])
        return fetched

    def _on_each_node(self, work: Callable[[], None]) -> None:
        gather_results(self._run, work if self._run.rank == self._peers[0] else lambda: None)

    def _open_folder(self) -> None:
        self._store.recover()
        require_same_run(self._store, self._remote.run, self._downloader.client.url)
        if self._remote.run is not None:
            self._store.adopt(self._remote.run)

    def _bring_logs(self, lead: int) -> None:
        """The logs come from the same place as the checkpoint, since they must reach as far."""
        remote, path = self._remote, self._store.path
        record = FolderRecord.read(path) or FolderRecord()
        is_newer = remote.logs_launch > record.launch
        if remote.logs and (lead > 0 or (lead == 0 and is_newer)):
            replace_logs(self._downloader, remote, self._run)
            attrs.evolve(record, launch=remote.logs_launch).write(path)
        elif not is_newer:  # The prefix also has what the other nodes wrote.
            fetch_logs(self._downloader, remote.logs, self._run.dir)

    def _first_whole(self, choice: Choice) -> tuple[Manifest, Fetched] | None:
        problems: list[str] = []
        for candidate in choice.candidates:
            if candidate.nonfinite:
                self._reasons[candidate.step] = "nonfinite"
                self._warn(f"passing over step {candidate.step}, whose weights are not finite")
                continue
            try:
                fetched = self._obtain(candidate, choice.history)
            except CheckpointError as error:
                self._reasons[candidate.step] = "damaged"
                problems.append(str(error))
            else:
                for problem in problems:
                    self._warn(f"passing over a damaged checkpoint: {problem}")
                return candidate, fetched
        unreadable = [f for f in self._store.folders().values() if not manifest_in(f)]
        problems += self._run.broadcast(
            [f"{folder} has no whole manifest" for folder in unreadable]
        )
        if problems:
            raise CheckpointError(
                "\n  ".join(["no checkpoint to choose from is whole:", *problems])
                + "\nPut back a good copy, or choose another prefix and run.dir to start again."
            )
        return None

    def _obtain(self, candidate: Manifest, history: History) -> Fetched:
        run, folder = self._run, self._store.folder_of(candidate.step)
        fetcher = Fetcher(run, self._peers, self._downloader, self._store)
        stored = self._remote.find(candidate.identity)
        if candidate.identity in self._local and len(self._peers) == run.world_size:
            try:
                gather_results(run, lambda: verify(folder, slice(run.rank, None, run.world_size)))
            except CheckpointError as error:
                if stored is None:
                    raise
                self._warn(f"a damaged file is fetched again: {error}")
            else:
                if stored is not None:
                    fetcher.fetch_final(stored)
                return Fetched(folder, {})
        elif stored is None:  # The other nodes can get rank 0's files only by way of the prefix.
            self._remote = self._upload(history.up_to(candidate.step))
            if (stored := self._remote.find(candidate.identity)) is None:
                raise CheckpointError(f"{folder} is not whole on every node")
        try:
            fetched = fetcher.fetch(stored)
        except CheckpointError:
            self.damaged.add(stored.folder)
            raise
        if run.rank == 0 and candidate.identity not in self._local:
            logger.info("fetched step %d from %s", candidate.step, self._downloader.client.url)
        return fetched

    def _fetch_best(self, checkpoints: list[Manifest]) -> None:
        """One folder then has all that `best` names, as it would have had without the move."""
        manifests: dict[int, Manifest] = {}
        for each in checkpoints:
            manifests.setdefault(each.step, each)
        newest, wanted = max(manifests), self._keep_best
        for step in by_score(manifests):
            if wanted == 0:
                return
            try:
                if step != newest and manifests[step].identity not in self._local:
                    self._obtain(manifests[step], History())
                wanted -= 1
            except CheckpointError as error:
                self._warn(f"passing over a damaged best checkpoint: {error}")

    def _set_aside_others(self, history: History) -> None:
        """An older checkpoint that was copied in from another run stays, as it does anywhere."""
        store, newest = self._store, max((step for _, step in history.launches), default=-1)
        for step, folder in store.folders().items():
            manifest = manifest_in(folder)
            is_ours = manifest is not None and manifest.run == store.run_id()
            if step > newest or (manifest and is_ours and not history.includes(manifest)):
                reason = self._reasons.get(step, "superseded" if manifest else "damaged")
                with suppress(FileNotFoundError):
                    place = store.set_aside(folder, reason)
                    logger.warning("%s has moved to %s", folder.name, place)

    def _warn(self, message: str) -> None:
        if self._run.rank == 0:
            logger.warning("%s", message)
