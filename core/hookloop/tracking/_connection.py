"""What a tracker is given, and what it must do with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import attrs

Outcome = Literal["finished", "failed", "interrupted"]


@attrs.frozen(kw_only=True)
class TrackedRun:
    """What is known of one tracker run before its steps are sent."""

    key: str
    """Sixteen hexadecimal digits that identify it in every launch and on every machine."""
    name: str
    dir: Path
    """The run folder."""
    started: float
    """When its first launch began to train, in seconds since 1970."""
    launch: int
    """A number for its latest launch. A later launch has a greater one."""
    is_live: bool
    """Whether that launch is sending it as it trains."""
    has_ended: bool
    """Whether that launch is over."""
    parameters: Mapping[str, Any]
    """The config, by dotted key. Its secrets are hidden, as they are in the next two."""
    environment: Mapping[str, Any]
    """environment.json, by dotted key."""
    files: Mapping[str, str]
    """The text of config.yaml and of environment.json, by those names."""
    renamed: Mapping[str, str]
    """The name that is sent for each that the tracker would reject. It grows as steps are read."""
    parent: str | None
    """The key of the tracker run that this one branched from."""
    origin: str | None
    """Where and why it branched, as in "after a rollback to step 500"."""
    sweep: str | None
    """The name of the sweep that it is a trial of."""
    sweep_key: str | None
    """Sixteen hexadecimal digits that identify that sweep."""


@attrs.define
class Step:
    """All that is known so far of one step."""

    step: int
    time: float
    """When it was logged, in seconds since 1970."""
    metrics: dict[str, float] = attrs.field(factory=dict)
    media: dict[tuple[str, str], Path] = attrs.field(factory=dict)
    """The file for each name and kind: UTF-8 text, PNG, WAV, or for a histogram JSON with its
    `edges`, its `counts`, and the number of values that are `nonfinite`."""


class Connection(Protocol):
    """An open tracker run. A call may block. If one raises, a new connection takes its place."""

    url: str
    """Where the user finds the run."""

    def add_steps(self, steps: Sequence[Step]) -> None:
        """Stores what the tracker lacks of `steps`, which come in order.

        Every connection starts from the first step, and the last one may come again with more.
        """

    def add_checkpoint(self, folder: Path, version: str) -> None:
        """Stores `folder`, unless the tracker has this `version` of a checkpoint of that name."""

    def flush(self) -> None:
        """Sends what `add_steps` has put off so as not to hold up the metrics, such as media."""

    def end(self, outcome: Outcome, ending: str, time: float) -> None:
        """Stores how the launch ended. No more steps follow.

        `outcome` is "finished", "failed" or "interrupted", and `ending` says more, for people.
        """

    def close(self) -> None:
        """Returns once everything has arrived."""
