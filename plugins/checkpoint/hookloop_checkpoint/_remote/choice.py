"""Where a launch carries on from, when both its folder and the prefix hold checkpoints."""

import json
from collections.abc import Collection
from pathlib import Path

import attrs

from hookloop.kit import atomic_replace
from hookloop_checkpoint._format import Manifest
from hookloop_checkpoint._history import History
from hookloop_checkpoint._remote.records import RunManifest


@attrs.frozen
class FolderRecord:
    """Owns `checkpoints/.remote`, which only the folder of a run with a prefix has."""

    launch: int = 0
    """The last launch whose logs the folder has."""
    rolled_back: int = 0
    """The number of the folder's latest rollback."""

    @classmethod
    def read(cls, checkpoints: Path) -> "FolderRecord | None":
        try:
            return cls(**json.loads((checkpoints / ".remote").read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def write(self, checkpoints: Path) -> None:
        checkpoints.mkdir(exist_ok=True)
        with atomic_replace(checkpoints / ".remote", sole_writer=True) as draft:
            draft.write_text(json.dumps(attrs.asdict(self)))


@attrs.frozen
class Choice:
    """The outcome of comparing the two places."""

    lead: int
    """Above 0 if the prefix is ahead, below 0 if the folder is, and 0 if they agree."""
    history: History
    candidates: list[Manifest]
    """The checkpoints of both places that belong to that history, the newest first."""

    @classmethod
    def between(
        cls, local: Collection[Manifest], rolled_back: int, remote: RunManifest
    ) -> "Choice":
        """The later launch wins, and then the later step. A rollback counts as a launch."""
        stored = list(remote.manifests().values())
        ours, theirs = _standing(local, rolled_back), _standing(stored, remote.rolled_back)
        if ours > theirs:
            history = History.of(max(local, key=lambda each: each.order))
        else:
            history = History(remote.history).up_to(max(remote.manifests(), default=-1))
        both = {each.identity: each for each in (*stored, *local) if history.includes(each)}
        candidates = sorted(both.values(), key=lambda each: (each.step, each.order), reverse=True)
        return cls((theirs > ours) - (theirs < ours), history, candidates)


def _standing(checkpoints: Collection[Manifest], rolled_back: int) -> tuple[int, ...]:
    if not checkpoints:
        return ()
    newest = max(checkpoints, key=lambda each: each.order)
    return max(newest.launch, rolled_back), newest.step, *newest.order
