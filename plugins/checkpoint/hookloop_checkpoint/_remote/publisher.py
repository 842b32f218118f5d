"""Rank 0's part in the uploads: it chooses what goes up, and publishes it when all of it is there.

Each round looks at the folder afresh and takes the newest and the best, so there is no queue.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import attrs

from hookloop import ConfigError
from hookloop_checkpoint._format import FINAL, Manifest
from hookloop_checkpoint._history import History
from hookloop_checkpoint._policy import Retention, steps_to_keep
from hookloop_checkpoint._remote.channel import CLOSING, NO_GOAL, Channel, Goal, Notice
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.inventory import manifest_in, upload_name
from hookloop_checkpoint._remote.logs import read_status
from hookloop_checkpoint._remote.prefix import Lease, TakenOverError
from hookloop_checkpoint._remote.records import Files, StoredCheckpoint, seal
from hookloop_checkpoint._remote.share import Report, Share, Upload
from hookloop_checkpoint._store import CheckpointStore

logger = logging.getLogger("hookloop.checkpoint")


@attrs.frozen(kw_only=True)
class Rules:
    """What a launch counts as its run's checkpoints, and how many of them the prefix keeps."""

    history: History
    damaged: Collection[str]
    """The folders under the prefix that have been found damaged."""
    retention: Retention
    rolled_back: int
    """The number of the latest rollback in the run folder."""

    def kept(self, manifests: dict[int, Manifest], *, urgent: bool = False) -> set[int]:
        """With `urgent`, only those that a resume needs: the newest, and the best."""
        newest_first = dict(sorted(manifests.items(), reverse=True))
        newest, best = 1 if urgent else self.retention.newest, self.retention.best
        return steps_to_keep(newest_first, newest, best) if newest else set(manifests)


@attrs.frozen
class _Local:
    """A checkpoint in the run folder."""

    manifest: Manifest
    final: Manifest | None

    def parts(self) -> dict[Upload, Manifest]:
        step, found = self.manifest.step, {False: self.manifest, True: self.final}
        return {
            Upload(upload_name(manifest, is_final=is_final), step, is_final): manifest
            for is_final, manifest in found.items()
            if manifest is not None
        }


@attrs.define(kw_only=True, eq=False)
class Publisher:
    """Owns the rounds of one launch's uploads."""

    _client: Client
    _lease: Lease
    _channel: Channel
    _share: Share
    _store: CheckpointStore
    _run_dir: Path
    _rules: Rules
    _patience: float
    """The seconds for which it waits for another rank's part."""
    _on_published: Callable[[int], object]
    _on_timed: Callable[[float], object]
    """Gets the seconds that a round with a checkpoint has taken."""
    _unusable: dict[str, str]
    """By upload name, why some rank cannot give its part."""
    is_hurried: bool = False
    """Whether to leave the kept checkpoints that a resume does not need."""
    is_alone: bool = attrs.field(init=False, default=False)
    """Whether the other ranks may be gone, so that only this folder's logs can be uploaded."""
    covered: Goal = attrs.field(init=False, default=NO_GOAL)
    """The launch had come this far when the last published round began."""
    _notice: Notice = attrs.field(init=False, factory=Notice)
    _other_logs: Files = attrs.field(init=False, factory=dict)
    _warned_of_sweep: bool = attrs.field(init=False, default=False)

    def advance(self, goal: Goal, _woken: threading.Event) -> bool:
        """Publishes one round if one is due, and returns whether `goal` is reached."""
        # This is read before the checkpoints, or a finished run could lack its final weights.
        finished_at = read_status(self._run_dir)["finished_at"]
        local = self._local()
        uploads = {} if self.is_alone else self._choose(local)
        if not uploads and self.covered >= goal:
            self._share.in_use = frozenset()
            self._post(done=goal, uploads=[])
            return True
        self._share.in_use = frozenset(upload.step for upload in uploads)
        self._lease.require()
        started = time.monotonic()
        try:
            if reports := self._gather(uploads, goal):
                self._publish(local, uploads, reports, finished_at)
                self.covered = goal
        except TakenOverError:
            with suppress(OSError, ConfigError):  # Otherwise the next launch clears it.
                self._lease.withdraw()
            raise
        if uploads:
            self._on_timed(time.monotonic() - started)
        return False

    def why_incomplete(self) -> str | None:
        """Why the prefix lacks the folder's newest checkpoint, once no round is due."""
        for step, manifest in self._store.manifests().items():
            if self._rules.history.includes(manifest):
                final = manifest_in(self._store.folder_of(step) / FINAL)
                names = {upload.name for upload in _Local(manifest, final).parts()} - self._names()
                return next((self._unusable[name] for name in names & {*self._unusable}), None)
        return None

    def _local(self) -> dict[int, _Local]:
        found = {}
        for step, folder in self._store.folders().items():
            manifest = manifest_in(folder)
            if manifest and self._rules.history.includes(manifest):
                final = manifest_in(folder / FINAL)
                if final and upload_name(final, is_final=True) in self._unusable:
                    final = None
                if upload_name(manifest) not in self._unusable:
                    found[step] = _Local(manifest, final)
        return found

    def _remote(self) -> dict[int, StoredCheckpoint]:
        """The prefix's checkpoints that belong to this launch's past."""
        rules = self._rules
        return {
            each.manifest.step: each
            for each in self._lease.manifest.checkpoints
            if rules.history.includes(each.manifest) and each.folder not in rules.damaged
        }

    def _names(self) -> set[str]:
        stored = (part for each in self._remote().values() for part in (each, each.final) if part)
        return {each.folder.rpartition("/")[2] for each in stored}

    def _choose(self, local: dict[int, _Local]) -> dict[Upload, Manifest]:
        """All that a resume needs, or else one more of those that are kept."""
        both = {step: each.manifest for step, each in self._remote().items()}
        names, missing = self._names(), {}
        for step, each in local.items():
            if step not in both or both[step].order <= each.manifest.order:
                both[step] = each.manifest
                if parts := {u: m for u, m in each.parts().items() if u.name not in names}:
                    missing[step] = parts
        steps = sorted(self._rules.kept(both, urgent=True) & missing.keys())
        if not steps and not self.is_hurried:
            steps = sorted(self._rules.kept(both) & missing.keys())[-1:]
        return {upload: manifest for step in steps for upload, manifest in missing[step].items()}

    def _gather(self, uploads: dict[Upload, Manifest], goal: Goal) -> list[Report] | None:
        """Every rank's report, or None if the choice has to be made again."""
        launch = self._lease.manifest.launch
        saves = max([goal.saves, *(m.serial for m in uploads.values() if m.launch == launch)])
        self._post(round=self._notice.round + 1, uploads=[*uploads], needs=Goal(saves, goal.stage))
        limit = self._client.timeout if goal.stage == CLOSING else self._patience
        reports = [self._share.send([*uploads], self._lease.manifest)]
        if not self.is_alone:
            reports += self._channel.reports(
                self._notice.round, lambda: limit * (not self.is_alone)
            )
        for report in reports:
            self._unusable |= report.gone
        return None if any(report.gone for report in reports) else reports

    def _post(self, **changes: object) -> None:
        number = self._lease.manifest.number
        self._notice = attrs.evolve(self._notice, manifest=number, **changes)  # type: ignore[arg-type]
        if not self.is_alone:
            self._channel.post(self._notice)

    def _publish(
        self,
        local: dict[int, _Local],
        uploads: dict[Upload, Manifest],
        reports: list[Report],
        finished_at: int | None,
    ) -> None:
        last, remote = self._lease.manifest, self._remote()
        ours = {each.folder for each in remote.values()}
        given_up = [each for each in last.checkpoints if each.folder not in ours]
        for upload, manifest in uploads.items():  # A checkpoint comes before its final weights.
            # The manifest has the history once, and not with each checkpoint.
            stored = StoredCheckpoint(
                attrs.evolve(manifest, earlier=[]), self._share.folder_of(upload)
            )
            files = {
                name: file for each in reports for name, file in each.files[upload.name].items()
            }
            self._client.put(stored.listing, seal(files))
            if upload.is_final:
                stored = attrs.evolve(remote[upload.step], final=stored)
            remote[upload.step] = stored
        for step in remote.keys() & local.keys():
            if not local[step].final and local[step].manifest.order == remote[step].manifest.order:
                remote[step] = attrs.evolve(remote[step], final=None)
        kept = sorted(self._rules.kept({step: each.manifest for step, each in remote.items()}))
        other_logs = self._other_logs | {n: f for each in reports[1:] for n, f in each.logs.items()}
        self._lease.publish(
            history=self._rules.history.launches,
            rolled_back=max(last.rolled_back, self._rules.rolled_back),
            checkpoints=[remote[step] for step in reversed(kept)],
            set_aside=[*last.set_aside, *given_up],
            logs=reports[0].logs | other_logs,
            logs_launch=last.launch,
            finished_at=finished_at,
        )
        self._other_logs = other_logs
        steps = sorted({upload.step for upload in uploads})
        self._notice = attrs.evolve(self._notice, published=steps)
        for step in steps:
            self._on_published(step)
        for each in given_up:
            logger.info("step %d is set aside at %s", each.manifest.step, self._client.url)
        self._sweep()

    def _sweep(self) -> None:
        try:
            self._lease.sweep(spared=self._channel.notice_key)
        except (OSError, ConfigError) as error:
            if not self._warned_of_sweep:
                self._warned_of_sweep = True
                logger.warning("older checkpoints could not be removed: %s", error)
