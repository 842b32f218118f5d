"""A task and a plugin to start from. `hookloop hooks` lists all that either can implement."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hookloop import Run, hookimpl


@attrs.define
class Spirals:
    """Tells which of three spiral arms a point lies on. Put your data, model and loss here."""

    width: int = 64
    """The size of the hidden layers. Each field is an option, which the YAML can set."""

    @hookimpl
    def build_dataset(self, split: str) -> TensorDataset | None:
        if split == "test":
            return None
        size = 3000 if split == "train" else 600
        arms, radii = torch.arange(size) % 3, 0.1 + torch.rand(size)
        angles = arms * 2 * torch.pi / 3 + 4 * radii + 0.2 * torch.randn(size)
        return TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], 1), arms)

    @hookimpl
    def build_model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 3)
        )

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        points, arms = batch
        logits = model(points)
        return {
            "loss": nn.functional.cross_entropy(logits, arms),
            "accuracy": (logits.argmax(1) == arms).float().mean(),
        }


class Report:
    """Prints the metrics of each evaluation."""

    observer = True  # it leaves the training alone, so it may come and go when a run resumes

    @hookimpl
    def on_eval_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if run.rank == 0:
            texts = (f"{name} {value:.4f}" for name, value in metrics.items())
            print(f"step {run.step}", *texts, sep="  ")
