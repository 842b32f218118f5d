"""A built run that does not train, for tools that repeat a part of one."""

from collections.abc import Sequence
from typing import Any

from hookloop._data.nested import count_samples
from hookloop._loop.batches import Batch
from hookloop._loop.forward import Forward
from hookloop._loop.owners import Owners
from hookloop._loop.run import Run
from hookloop._metrics.mean import Mean
from hookloop._plugins.registry import naming


class Sandbox:
    """What `hookloop.sandbox` yields. It owns the right to set the run's step, epoch and rank."""

    def __init__(self, run: Run, owners: Owners, forward: Forward) -> None:
        self._run = run
        self._owners = owners
        self._forward = forward

    @property
    def run(self) -> Run:
        """The run, with its model and plugins built. Fire any other hook through `run.hook`."""
        return self._run

    def seek(self, *, step: int, epoch: int, rank: int = 0) -> None:
        """Sets `run.step`, `run.epoch` and `run.rank`. The weights and the data do not change."""
        self._owners.position.seek(step, epoch)
        self._owners.topology.act_as(rank)

    def compute_loss(
        self,
        batch: Any,
        *,
        seed: int,
        indices: Sequence[int] | None = None,
        update: str | None = None,
    ) -> dict[str, Mean]:
        """Runs one forward pass as the loop does, and returns each entry with its weight.

        `batch` must be on the device. `seed` and `indices` are the values that `run.batch_seed` and
        `run.batch_indices` had in the pass to repeat. The pass is seeded and under autocast, and
        logs nothing. `update` is the name of the update that it was part of.
        """
        activity = self._owners.activity
        activity.turn_to_batch(0, seed)
        activity.note_indices(indices)
        samples = len(indices) if indices is not None else count_samples(batch) or 1
        with self._owners.metrics.muted(), naming(self._run.hook, update):
            return self._forward(Batch(batch, seed, samples))
