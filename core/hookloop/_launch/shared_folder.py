"""The run folder as all ranks see it. Rank 0 writes, and every rank knows what it found there."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from hookloop._checkpoints.state import has_progress
from hookloop._config.problems import ConfigError
from hookloop._config.writer import to_yaml
from hookloop._distributed.nodes import ranks_sharing
from hookloop._distributed.topology import Topology
from hookloop._launch.environment import describe
from hookloop._launch.folder import RunFolder
from hookloop._launch.recipe import Recipe, needs_shared_folder
from hookloop._loop.claim import Claim
from hookloop._metrics.log import last_row

logger = logging.getLogger("hookloop")


class SharedFolder:
    """Owns the run folder on rank 0. On the other ranks, its methods write nothing.

    Where the storage plugin lets each node have a folder of its own, the first rank there holds it.
    """

    def __init__(
        self, recipe: Recipe, topology: Topology, device: torch.device, *, saves: bool
    ) -> None:
        self._recipe = recipe
        self._topology = topology
        self._device = device
        self._path = recipe.config.run.dir
        self._folder: RunFolder | None = None
        self._node_folder: RunFolder | None = None
        self._continues = False
        self.finished_at: int | None = None
        claim = Claim(self._path, topology.on_rank_zero(self._take).token)
        self.claim = claim if claim.holds() else None
        """None on a node that does not share rank 0's file system, and holds no folder."""
        self._peers = tuple(range(topology.size))
        seen = topology.gather(self.claim is not None)
        if saves and not all(seen):
            try:
                self._take_other_nodes(first_outside=seen.index(False))
            except BaseException:
                self.close()
                raise

    def _take(self) -> Claim:
        resumable = self._recipe.registry.replaces("load_checkpoint")
        self._folder = RunFolder(self._path, resumable=resumable)
        return self._folder.claim

    def _take_other_nodes(self, first_outside: int) -> None:
        if needs_shared_folder(self._recipe):
            raise ConfigError(
                f"run.dir: rank {first_outside} cannot see what rank 0 wrote in {self._path}. "
                "Checkpoints need a folder that all nodes share, or plugins.checkpoint.remote."
            )
        self._peers = ranks_sharing(self._path, self._topology)
        outcome: Claim | ConfigError | None = self.claim
        if self.claim is None and self._topology.rank == self._peers[0]:
            try:
                self._node_folder = RunFolder(self._path, resumable=True)
                outcome = self._node_folder.claim
            except ConfigError as error:
                outcome = ConfigError(f"on the node of rank {self._topology.rank}, {error}")
        outcomes = self._topology.gather(outcome)
        for each in outcomes:
            if isinstance(each, ConfigError):
                raise each
        self.claim = Claim(self._path, cast(Claim, outcomes[self._peers[0]]).token)

    def read(self, fetch: Callable[..., object] | None) -> None:
        """Learns whether there is a run to carry on, once `fetch` has had the chance to bring one.

        `fetch` is given the `ranks` that share this rank's folder.
        """
        if fetch is not None:
            fetch(ranks=self._peers)
        self._continues, self.finished_at = self._topology.on_rank_zero(self._read)

    def _read(self) -> tuple[bool, int | None]:
        folder = self._folder
        assert folder is not None
        folder.read_again()
        if not folder.continues:  # Otherwise the old records stand until the resume is accepted.
            self._describe_launch(folder, step=0)
        return folder.continues, folder.finished_at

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
        return self._topology.on_rank_zero(lambda: last_row(self._path / "metrics.jsonl"))

    def mark_finished(self, step: int) -> None:
        if self._folder:
            self._folder.mark_finished(step)

    def close(self) -> None:
        if folder := self._folder or self._node_folder:
            folder.close()
