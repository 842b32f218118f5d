"""How the ranks' upload threads agree: through objects under the prefix.

A collective on such a thread could interleave with the loop's and hang, and the nodes may share no
folder. So rank 0 posts what is to be uploaded, and each other rank answers with a report.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import attrs

from hookloop_checkpoint._remote.client import Client, StorageError, in_parallel
from hookloop_checkpoint._remote.prefix import read_prefix
from hookloop_checkpoint._remote.records import RunManifest, seal, unseal
from hookloop_checkpoint._remote.share import Report, Share, Upload

TRAINING, FINISHING, CLOSING = range(3)


class Goal(NamedTuple):
    """How far a launch has come. Every rank goes through the same goals, in rising order."""

    saves: int
    stage: int


NO_GOAL = Goal(-1, TRAINING)


@attrs.frozen(kw_only=True)
class Notice:
    """What rank 0 has to say to the others."""

    round: int = 0
    uploads: list[Upload] = attrs.field(factory=list)
    needs: Goal = NO_GOAL
    """A rank takes part in the round once it has come this far."""
    manifest: int = 0
    """The number of the newest manifest."""
    published: list[int] = attrs.field(factory=list)
    """The steps that came with that manifest."""
    done: Goal = NO_GOAL
    """Nothing more will be asked for up to this goal."""


@attrs.frozen
class Channel:
    """Owns the keys of the notice and of the reports."""

    _client: Client
    _folder: str
    _world_size: int

    @property
    def notice_key(self) -> str:
        return f"{self._folder}/notice"

    def post(self, notice: Notice) -> None:
        if self._world_size > 1:
            self._client.put(self.notice_key, seal(notice))

    def notice(self) -> Notice:
        try:
            fields = unseal(self._client.get(self.notice_key), self.notice_key)
        except FileNotFoundError:
            return Notice()
        goals = {name: Goal(*fields[name]) for name in ("needs", "done")}
        return Notice(**fields | goals | {"uploads": [Upload(**u) for u in fields["uploads"]]})

    def report(self, round: int, rank: int, report: Report) -> None:
        self._client.put(f"{self._folder}/round-{round}/rank-{rank}", seal(report))

    def reports(self, round: int, patience: Callable[[], float]) -> list[Report]:
        """Waits for those of all the other ranks, for as many seconds as `patience` allows."""
        folder, started = f"{self._folder}/round-{round}", time.monotonic()
        keys = {f"{folder}/rank-{rank}": rank for rank in range(1, self._world_size)}
        while keys and (missing := keys.keys() - set(self._client.keys(folder))):
            if (waited := time.monotonic() - started) > patience():
                rank = min(keys[key] for key in missing)
                raise StorageError(f"rank {rank} did not upload its part within {waited:.0f} s")
            time.sleep(_pause_after(waited))
        records = in_parallel(lambda key: unseal(self._client.get(key), key), list(keys))
        return list(map(Report.from_record, records))


def _pause_after(waited: float) -> float:
    """A store charges for each request, so a long wait asks seldom."""
    return min(0.02 + waited / 5, 2)


class Follower:
    """Owns the part of a rank other than 0 in the uploads: it does what the notices ask."""

    def __init__(
        self,
        client: Client,
        channel: Channel,
        share: Share,
        rank: int,
        on_published: Callable[[int], object],
    ) -> None:
        self._client, self._channel, self._share = client, channel, share
        self._rank, self._on_published = rank, on_published
        self._round = 0
        self._manifest = RunManifest()
        self._announced = 0
        self._waits_since = time.monotonic()
        self._goal = NO_GOAL

    def advance(self, goal: Goal, woken: threading.Event) -> bool:
        """Does the next thing, and returns whether `goal` is reached."""
        if goal != self._goal:
            self._goal, self._waits_since = goal, time.monotonic()
        notice = self._channel.notice()
        if notice.manifest > self._announced:
            self._announced = notice.manifest
            for step in notice.published:
                self._on_published(step)
        if notice.done >= goal:
            self._share.in_use = frozenset()
            return True
        if notice.round > self._round and notice.needs <= goal:
            report = self._share.send(notice.uploads, self._published(notice.manifest))
            self._channel.report(notice.round, self._rank, report)
            self._round, self._waits_since = notice.round, time.monotonic()
        else:
            woken.wait(_pause_after(time.monotonic() - self._waits_since))
        return False

    def _published(self, number: int) -> RunManifest:
        if self._manifest.number != number:  # A rank that has no logs needs only the number.
            has_logs = self._share.logs is not None
            self._manifest = read_prefix(self._client) if has_logs else RunManifest(number=number)
        return self._manifest
