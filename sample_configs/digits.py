"""A small convolutional network on scikit-learn's 1,797 handwritten digits of 8 by 8 pixels."""

import attrs
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hookloop import hookimpl


@attrs.define
class Digits:
    channels: int = 16
    """The channels of the first convolution. The second has twice as many."""

    @hookimpl
    def build_dataset(self, split: str) -> TensorDataset:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        # A generator of its own keeps the splits the same under any run.seed.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        val, test, train = order[:300], order[300:600], order[600:]
        rows = {"train": train, "val": val, "test": test, "predict": test}[split]
        return TensorDataset(images[rows], torch.tensor(digits.target)[rows])

    @hookimpl
    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, self.channels, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(self.channels, 2 * self.channels, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(2 * self.channels * 4 * 4, 10),
        )

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images)
        return {
            "loss": nn.functional.cross_entropy(logits, labels, label_smoothing=0.1),
            "accuracy": (logits.argmax(1) == labels).float().mean(),
        }

    @hookimpl
    def predict_batch(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"digit": model(images).argmax(1), "label": labels}
