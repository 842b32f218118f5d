"""A task made of a model, data and a loss function that the user already has."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor, nn
from torch.nn import functional

from hookloop import hookspecs
from hookloop._loop.run import Run
from hookloop._metrics.mean import Mean
from hookloop._plugins.markers import hookimpl


def model_output(model: nn.Module, batch: Any) -> Any:
    """Calls the model on a batch of `(inputs, ...)`, of keyword arguments, or of inputs alone."""
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        has_fields = isinstance(batch, list | tuple) and not isinstance(batch[0], str)
        return model(batch[0] if has_fields else batch)
    except Exception as error:
        error.add_note("To call the model in another way, write predict_batch, or Task's `output`.")
        raise


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Task:
    """A task made of the model, the data and the loss function that you already have.

    Use it as in `hookloop.train(config, task=Task(model=..., train=..., loss=...))`.

    For `hookloop.predict`, which needs neither `train` nor `loss`, pass the data as `predict`. If
    the default of `predict_batch` does not fit, pass a function of `(model, batch)` as `output`.
    """

    model: nn.Module | Callable[[], nn.Module]
    """A module, which is trained in place, or a function that builds one under the run's seed."""
    train: Any = None
    """An indexable dataset, an `IterableDataset` or a loader."""
    loss: Callable[..., Any] | None = None
    """A function of `(model, batch)` that returns what `compute_loss` does. It also gets `run`
    and `update`, if it has parameters of those names that have no default.

    Or, for batches of `(inputs, targets)`, one of torch's own losses, such as `nn.MSELoss()` or
    `F.cross_entropy`.
    """
    val: Any = None
    """Like `train`, or a dict of them by name."""
    test: Any = None
    """Like `val`."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of samples. Default: torch's."""
    # These two are private so that they hide no method of a subclass.
    _predict: Any = None
    _output: Callable[[nn.Module, Any], Any] = model_output

    def __attrs_post_init__(self) -> None:
        if (
            callable(self._predict)
            and not hasattr(self._predict, "__len__")
            and not hasattr(self._predict, "__iter__")
        ):
            raise TypeError("`predict` is the data. Pass a function of (model, batch) as `output`.")
        if isinstance(self.loss, type):
            raise TypeError(f"the loss is a class. Pass an instance: {self.loss.__name__}().")
        reduction = getattr(self.loss, "reduction", "mean")
        if _is_criterion(self.loss) and reduction not in ("mean", "batchmean"):
            raise ValueError(
                f"the loss has reduction='{reduction}', so its size would follow the batch's. "
                "Use reduction='mean'."
            )
        # The method keeps its two arguments, since subclasses call it.
        if (asked := _asked_for(self.loss)) and type(self).compute_loss is Task.compute_loss:
            hook = functools.partial(_call_asking_loss, self.loss, asked)
            vars(hook)["__wrapped__"] = hookspecs.compute_loss  # pluggy reads the arguments there.
            object.__setattr__(self, "compute_loss", hookimpl(hook))

    @hookimpl
    def build_model(self) -> nn.Module:
        return self.model if isinstance(self.model, nn.Module) else self.model()

    @hookimpl
    def build_dataset(self, split: str) -> Any:
        return self._predict if split == "predict" else getattr(self, split)

    @hookimpl(wrapper=True)
    def build_collate(self) -> Any:
        # A wrapper, so that a Task with no collate function leaves the hook free for a plugin.
        default = yield
        return self.collate or default

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: Any) -> Any:
        if self.loss is None:
            raise TypeError("the Task has no `loss`, which training and evaluation need. Pass one.")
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


def output_function(task: object) -> Callable[[nn.Module, Any], Any]:
    """The default of `predict_batch`.

    Task does not implement that hook itself, because a plugin may offer another by the same name.
    """
    return task._output if isinstance(task, Task) else model_output


def _asked_for(loss: Any) -> list[inspect.Parameter]:
    """The loss's required parameters, if they are a model, a batch, and `run` or `update`."""
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    except (TypeError, ValueError):  # There is no loss, or it is a built-in function.
        return []
    named = [p for p in signature.parameters.values() if "VAR" not in p.kind.name]
    required = [p for p in named if p.default is p.empty]
    others = [p for p in required if p.name not in ("run", "update")]
    return required if len(others) == 2 < len(required) else []


def _call_asking_loss(
    loss: Any,
    parameters: list[inspect.Parameter],
    run: Run,
    model: nn.Module,
    batch: Any,
    update: str | None,
) -> Any:
    offered, others = {"run": run, "update": update}, [model, batch]
    values = {p.name: offered[p.name] if p.name in offered else others.pop(0) for p in parameters}
    in_order = [values.pop(p.name) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    return loss(*in_order, **values)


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
