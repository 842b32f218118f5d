"""A Trainer, as hookloop-telemetry sees it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_KEY = "hookloop_telemetry"


class Progress:
    """Owns the run's counts of steps and samples, which outlive a launch.

    A step is one of `global_step`. In manual optimization that counts each optimizer's updates, or
    nothing at all, so a step is a batch there.
    """

    def __init__(self) -> None:
        self.step = 0
        self.samples = 0.0
        """Over all ranks. NaN if that cannot be known."""
        self._global_step: int | None = 0
        """The Trainer's `global_step` for which the counts hold."""

    def advance(self, trainer: Any, samples: float) -> None:
        automatic = trainer.lightning_module.automatic_optimization
        self._global_step = trainer.global_step
        self.step = trainer.global_step if automatic else self.step + 1
        self.samples += samples

    def catch_up(self, trainer: Any) -> None:
        """If the Trainer has got to its step unseen, the count of samples is lost."""
        if trainer.lightning_module.automatic_optimization:
            step = trainer.global_step
        elif trainer.global_step != self._global_step:
            step = trainer.fit_loop.total_batch_idx + 1
        else:
            step = self.step
        if step != self.step or not step:
            self.step, self.samples = step, math.nan if step else 0.0
        self._global_step = trainer.global_step

    def save(self, checkpoint: dict[str, Any]) -> None:
        """A key of its own: of a callback's state, Lightning warns when the callback is absent."""
        samples = None if math.isnan(self.samples) else round(self.samples)
        checkpoint[_KEY] = {"step": self.step, "samples": samples}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(_KEY, {"step": checkpoint.get("global_step", 0), "samples": None})
        self.step = state["step"]
        self.samples = math.nan if state["samples"] is None else state["samples"]
        self._global_step = checkpoint["global_step"] if _KEY in checkpoint else None


class TrainerJob:
    """The `Job` of a Trainer. It owns only the function that callbacks' times are given to.

    Without a Trainer, it is a job of one rank, which waits for nobody.
    """

    hooks_between_steps = ("on_train_batch_end",)

    def __init__(self, dir: Path, progress: Progress, trainer: Any | None) -> None:
        self.dir = dir
        self.trainer = trainer
        self.add_cost: Callable[[str, str, float], None] | None = None
        self._progress = progress

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def step(self) -> int:
        return self._progress.step

    def broadcast(self, number: int) -> int:
        return self.trainer.strategy.broadcast(number) if self.trainer else number

    def holds_dir(self) -> bool:
        return True

    def replicated_parameters(self) -> Iterable[torch.Tensor]:
        model = self.trainer.model if self.trainer else None
        return model.parameters() if isinstance(model, DistributedDataParallel) else ()

    @contextmanager
    def timed(self, add: Callable[[str, str, float], None]) -> Iterator[None]:
        self.add_cost = add
        try:
            yield
        finally:
            self.add_cost = None

    def samples_of_all_ranks(self, samples: float) -> float:
        """Every rank calls this at each step's end.

        Adding up only for a save would be cheaper, but a save after a failure or a signal comes at
        another moment on each rank, and a collective there could hang before the file is written.
        """
        if self.trainer is None or self.world_size == 1:
            return samples
        if not torch.distributed.is_initialized():
            return math.nan
        total = torch.tensor(samples, device=self.device, dtype=torch.float64)
        torch.distributed.all_reduce(total)
        # Ranks that share a model's layers get the same batches.
        replicas: int = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 0)
        return total.item() * (replicas or self.world_size) / self.world_size
