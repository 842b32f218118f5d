"""Which launches led to a checkpoint. It tells a run's past from a branch that was given up."""

import sys
import time

import attrs

from hookloop_checkpoint._format import Manifest


def next_launch(*known: int) -> int:
    """A number for a launch or a rollback: the time in milliseconds, but above all `known` ones.

    So a clock decides the order only of two launches that could not know of each other.
    """
    return max(time.time_ns() // 1_000_000, max(known, default=0) + 1)


@attrs.frozen
class History:
    """Owns the list of the launches that led to a state, each with its last step that counts."""

    launches: list[list[int]] = attrs.field(factory=list)

    @classmethod
    def of(cls, checkpoint: Manifest) -> "History":
        return cls([*checkpoint.earlier, [checkpoint.launch, checkpoint.step]])

    @property
    def latest(self) -> int:
        return max((launch for launch, _ in self.launches), default=0)

    def up_to(self, step: int) -> "History":
        return History([[launch, min(last, step)] for launch, last in self.launches])

    def followed_by(self, launch: int) -> "History":
        """With a launch that is under way, so that all its steps count."""
        return History([*self.launches, [launch, sys.maxsize]])

    def includes(self, checkpoint: Manifest) -> bool:
        return any(
            launch == checkpoint.launch and checkpoint.step <= last
            for launch, last in self.launches
        )
