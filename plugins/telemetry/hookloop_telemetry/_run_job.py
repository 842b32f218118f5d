"""A hookloop run, as a `LaunchTracker` sees it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from hookloop import Run


class RunJob:
    """The `Job` of hookloop's own loop. It owns nothing, and reads each fact from the run."""

    hooks_between_steps = ("on_step_start", "on_step_end", "on_metrics")

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def dir(self) -> Path:
        return self._run.dir

    @property
    def rank(self) -> int:
        return self._run.rank

    @property
    def world_size(self) -> int:
        return self._run.world_size

    @property
    def device(self) -> torch.device:
        return self._run.device

    @property
    def step(self) -> int:
        return self._run.step

    def broadcast(self, number: int) -> int:
        return self._run.broadcast(number)

    def holds_dir(self) -> bool:
        return self._run.holds_dir()

    def replicated_parameters(self) -> Iterable[torch.Tensor]:
        is_ddp = self._run.world_size > 1 and self._run.config.train.strategy == "ddp"
        return self._run.model.parameters() if is_ddp else ()

    def timed(self, add: Callable[[str, str, float], None]) -> AbstractContextManager[object]:
        return self._run.hook.timed(add)
