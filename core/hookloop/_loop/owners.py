"""The owners that exist from the start of a launch, before anything is built."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from hookloop._distributed.topology import Topology
from hookloop._loop.activity import Activity
from hookloop._loop.claim import Claim
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._loop.train_step import TrainStep
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows
from hookloop._optim.update import UpdateResult


@attrs.define(eq=False)
class Setup:
    """Owns what the launch has set up so far. Hooks fire while it does, so `run` needs to know."""

    dir: Path
    device: torch.device
    claim: Claim | None = None
    """None until the folder is taken, and where there is none that this rank could lose."""
    model: nn.Module | None = None
    optimizers: tuple[Optimizer, ...] = ()
    named: Mapping[str, tuple[Optimizer, ...]] = attrs.field(factory=dict)
    maths: Mapping[str, Any] = attrs.field(factory=dict)
    train_step: TrainStep | None = None
    """None again once the launch has ended, or `run` would keep the whole loop alive."""
    update: UpdateResult = attrs.field(factory=UpdateResult)

    def move_to(self, folder: Path) -> None:
        self.dir = folder

    def note_claim(self, claim: Claim | None) -> None:
        self.claim = claim

    def note_model(self, model: nn.Module) -> None:
        self.model = model

    def note_optimizers(
        self, optimizers: tuple[Optimizer, ...], named: Mapping[str, tuple[Optimizer, ...]]
    ) -> None:
        self.optimizers, self.named = optimizers, named

    def note_maths(self, maths: Mapping[str, Any]) -> None:
        self.maths = maths

    def begin_training(self, train_step: TrainStep) -> None:
        self.train_step = train_step

    def end_training(self) -> None:
        self.train_step = None

    def holds_dir(self) -> bool:
        return self.claim is None or self.claim.holds()


@attrs.frozen(kw_only=True, eq=False)
class Owners:
    """What `run` is a view of. Every other part of the loop is given only those that it uses."""

    topology: Topology
    position: Position
    requests: Requests
    activity: Activity
    metrics: Metrics
    rows: Rows
    setup: Setup
