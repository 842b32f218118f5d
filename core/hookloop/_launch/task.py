"""A task made of a model, data and a loss function that the user already has."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor, nn
from torch.nn import functional

from hookloop._metrics.mean import Mean
from hookloop._plugins.markers import hookimpl


@attrs.frozen(kw_only=True, eq=False)
class Task:
    """A task made of the model, the data and the loss function that you already have.

    Use it as in `hookloop.train(config, task=Task(model=..., train=..., loss=...))`.
    """

    model: nn.Module | Callable[[], nn.Module]
    """A module, which is trained in place, or a function that builds one under the run's seed."""
    train: Any
    """An indexable dataset, an `IterableDataset` or a loader."""
    loss: Callable[..., Any]
    """A function of `(model, batch)` that returns what `compute_loss` does.

    Or, for batches of `(inputs, targets)`, one of torch's own losses, such as `nn.MSELoss()` or
    `F.cross_entropy`.
    """
    val: Any = None
    """Like `train`, or a dict of them by name."""
    test: Any = None
    """Like `val`."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of samples. Default: torch's."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.loss, type):
            raise TypeError(f"the loss is a class. Pass an instance: {self.loss.__name__}().")
        reduction = getattr(self.loss, "reduction", "mean")
        if _is_criterion(self.loss) and reduction not in ("mean", "batchmean"):
            raise ValueError(
                f"the loss has reduction='{reduction}', so its size would follow the batch's. "
                "Use reduction='mean'."
            )

    @hookimpl
    def build_model(self) -> nn.Module:
        return self.model if isinstance(self.model, nn.Module) else self.model()

    @hookimpl
    def build_dataset(self, split: str) -> Any:
        return getattr(self, split)

    @hookimpl(wrapper=True)
    def build_collate(self) -> Any:
        # A wrapper, so that a Task with no collate function leaves the hook free for a plugin.
        default = yield
        return self.collate or default

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: Any) -> Any:
        if not _is_criterion(self.loss):
            try:
                return self.loss(model, batch)
            except (TypeError, AttributeError) as error:
                error.add_note(
                    "Task calls this loss with (model, batch). For one of (outputs, targets), "
                    "pass `lambda model, batch: loss(model(batch[0]), batch[1])`."
                )
                raise
        if batch is None or (isinstance(batch, list | tuple) and not batch):
            return Mean(0.0, 0)  # The collate function has dropped every sample.
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise TypeError(
                "a loss from torch needs batches of (inputs, targets). For any other batch, "
                "pass a function of (model, batch) as the loss."
            )
        inputs, targets = batch
        if isinstance(self.loss, nn.Module):
            self.loss.to(targets.device)  # class weights are buffers
        value = self.loss(model(inputs), targets)
        weight = _labels_weight(self.loss, targets)
        return value if weight is None else Mean(value, weight)


def _is_criterion(loss: object) -> bool:
    return isinstance(loss, nn.modules.loss._Loss) or loss in vars(functional).values()


def _labels_weight(loss: object, targets: Tensor) -> Tensor | None:
    """What a classification loss has divided by, where that is not the number of samples."""
    is_module = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
    if not (is_module or loss in (functional.cross_entropy, functional.nll_loss)):
        return None
    if targets.is_floating_point():
        return None
    labelled = targets != getattr(loss, "ignore_index", -100)
    classes: Tensor | None = getattr(loss, "weight", None)
    return labelled.sum() if classes is None else (classes[targets * labelled] * labelled).sum()
