"""The plugin's options and its command. wandb itself is imported only by whoever sends."""

import os
import re
from typing import ClassVar

import attrs

from hookloop.tracking import Connection, TrackedRun, Tracker

_LONGEST_NAME = 150
"""In bytes. wandb adds to a media's name, and the whole must fit a file's."""


def _check_project(_plugin: object, _field: object, name: str | None) -> None:
    if name is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", name):
        raise ValueError(r"a project's name must have 1 to 128 characters, and none of /\#?%:")


def _check_tags(_plugin: object, _field: object, tags: tuple[str, ...]) -> None:
    if isinstance(tags, str) or not all(1 <= len(tag) <= 64 for tag in tags):
        raise ValueError("must be a list of tags, each of 1 to 64 characters.")


@attrs.define(kw_only=True, slots=False, eq=False)
class WandB(Tracker):
    """Sends the config, metrics, media and status to Weights & Biases, from another process."""

    folder_name: ClassVar[str] = "wandb"

    project: str | None = attrs.field(default=None, validator=_check_project)
    """The project. Default: `WANDB_PROJECT`, or else `hookloop`."""
    entity: str | None = None
    """The team or user that owns the project. Default: `WANDB_ENTITY`, or else the account's."""
    group: str | None = None
    """The run's group. Default: the sweep that it is a trial of, or else `WANDB_RUN_GROUP`."""
    tags: tuple[str, ...] = attrs.field(default=(), validator=_check_tags)
    """Tags for the run."""

    def fit_name(self, name: str) -> str:
        """W&B keeps names such as `_step` for itself, and takes a media's name for a path."""
        plain = re.sub(r'[\x00-\x1f\ud800-\udfff<>:"\\|?*]', "_", name)
        parts = plain.encode()[:_LONGEST_NAME].decode(errors="ignore").split("/")
        fitted = "/".join(re.sub(r"^\.{0,2}$", "-", part) for part in parts)
        return f"user{fitted}" if fitted.startswith("_") else fitted

    def connect(self, run: TrackedRun) -> Connection:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        from hookloop_wandb._connection import WandbRun, start_afresh

        start_afresh()
        return WandbRun(
            run,
            project=self.project or os.environ.get("WANDB_PROJECT") or "hookloop",
            entity=self.entity,
            group=self.group or (f"{run.sweep}-{run.sweep_key:.6}" if run.sweep else None),
            tags=self.tags,
        )


def send(argv: list[str]) -> int:
    """Send what Weights & Biases lacks of some runs, as after a job that had no network."""
    return WandB.send_command(argv)
