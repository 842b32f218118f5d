"""A batch on its way from a loader, through core, to Lightning's hooks."""

from typing import Any, Self

from torch import Tensor

from hookloop.kit import leaves


class Item:
    """Owns a batch and its place. Core cannot look inside, so the module moves it to the device."""

    def __init__(self, data: Any, samples: int | None, *, is_padding: bool = False) -> None:
        self.data = data
        self.samples = samples
        self.counted = samples or 0
        """What core counts. It takes 0 for a number that is not known."""
        self.is_padding = is_padding
        self.is_last = False
        self.index = 0
        """Lightning's `batch_idx`."""
        self.loader = 0
        """Lightning's `dataloader_idx`."""

    def __len__(self) -> int:
        return self.counted

    @property
    def weight(self) -> int:
        """Where the samples are not known, Lightning's guess serves: the first tensor's rows."""
        if self.is_padding:
            return 0
        if self.samples is not None:
            return self.samples
        tensors = (leaf for _, leaf in leaves(self.data) if isinstance(leaf, Tensor))
        return next((len(tensor) if tensor.ndim else 1 for tensor in tensors), 1)


class Padding(list[Any]):
    """Carries a padding item through core, which counts an empty list as no samples."""

    def __init__(self, item: Item) -> None:
        self.item = item

    def to(self, _device: object) -> Self:
        return self
