"""The run folder as all ranks see it. Rank 0 writes, and every rank knows what it found there."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from hookloop._checkpoints.state import has_progress
from hookloop._config.problems import ConfigError
from hookloop._config.writer import to_yaml
from hookloop._distributed.topology import Topology
from hookloop._launch.environment import describe
from hookloop._launch.folder import STATUS, RunFolder
from hookloop._launch.recipe import Recipe
from hookloop._loop.claim import Claim
from hookloop._metrics.log import last_row

logger = logging.getLogger("hookloop")


class SharedFolder:
    """Owns the run folder on rank 0. On the other ranks, its methods write nothing."""

    def __init__(
        self, recipe: Recipe, topology: Topology, device: torch.device, *, saves: bool
    ) -> None:
        self._recipe = recipe
        self._topology = topology
        self._device = device
        self._path = recipe.config.run.dir
        self._folder: RunFolder | None = None
        self._continues, self.finished_at, claim = topology.on_rank_zero(self._take)
        self.claim = claim if claim.holds() else None
        """None on a node that does not share rank 0's file system."""
        seen = topology.gather((self._path / STATUS).exists())
        if saves and not all(seen):
            self.close()
            raise ConfigError(
                f"run.dir: rank {seen.index(False)} cannot see what rank 0 wrote in "
                f"{self._path}. Checkpoints need a folder that all nodes share."
            )

    def _take(self) -> tuple[bool, int | None, Claim]:
        resumable = self._recipe.registry.replaces("load_checkpoint")
        self._folder = folder = RunFolder(self._path, resumable=resumable)
        if not folder.continues:  # Otherwise the old records stand until the resume is accepted.
            self._describe_launch(folder, step=0)
        return folder.continues, folder.finished_at, folder.claim

    def _describe_launch(self, folder: RunFolder, step: int) -> None:
        recipe, ranks = self._recipe, self._topology.size
        environment = describe(recipe.registry.plugins, recipe.tree.place.base, self._device, ranks)
        folder.begin(to_yaml(recipe.config.to_dict()), environment, step)

    def warn_if_restarting(self, saved: Mapping[str, Any] | None) -> None:
        if self._folder and self._continues and (saved is None or not has_progress(saved)):
            logger.warning("%s has no checkpoint, so the run starts again at step 0", self._path)

    def begin_training(self, step: int, row: Mapping[str, float]) -> None:
        """`row` is the checkpoint's own, which is written again as it was when it was saved."""
        if self._folder and self._continues:
            self._describe_launch(self._folder, step)
        if row:
            self.write_row(step, row)

    def write_row(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._folder:
            self._folder.write_row(step, metrics)

    def prepare_for_save(self) -> None:
        """Raises if the folder is lost. A resume logs no earlier step again, so rows go first."""
        if self.claim is not None:
            self.claim.require()
        if self._folder:
            self._folder.flush()

    def last_row(self) -> dict[str, float]:
        return last_row(self._path / "metrics.jsonl")

    def mark_finished(self, step: int) -> None:
        if self._folder:
            self._folder.mark_finished(step)

    def close(self) -> None:
        if self._folder:
            self._folder.close()
