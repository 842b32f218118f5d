"""A task that trains in milliseconds."""

import attrs
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hookloop import hookimpl


@attrs.define
class TinyTask:
    """Owns a model and data that fit the sum of four numbers.

    In a config it is `use: hookloop.testing:TinyTask`.
    """

    samples: int = 20
    """The size of the training split."""
    val_samples: int = 7
    """The size of the validation split, and of the data to predict. With 0 there is none."""
    test_samples: int = 0
    """The size of the test split. With 0 there is none."""
    dropout: float = 0.0
    """The dropout rate of the hidden layer."""

    @hookimpl
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(8, 1))

    @hookimpl
    def build_dataset(self, split: str) -> TensorDataset | None:
        size = {"train": self.samples, "test": self.test_samples}.get(split, self.val_samples)
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(len(split)))
        return TensorDataset(inputs, inputs.sum(1, keepdim=True)) if size else None

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(model(batch[0]), batch[1])
