"""The backward pass and the optimizer's step, with Lightning's hooks around them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookloop import ConfigError, Mean, Run
from hookloop.kit import is_sharded
from hookloop_lightning._internals import Hooks, Progress
from hookloop_lightning._item import Item


class Optimization:
    """Owns the arguments of a backward pass or a step, on their way through core's hook for it.

    In automatic optimization core calls `backward`, `before_step` and `step_now`. In manual
    optimization the module calls `manual_backward` and `step` first, and those go to core.
    """

    def __init__(self, run: Run, trainer: Any, hooks: Hooks, progress: Progress) -> None:
        self._run = run
        self._trainer = trainer
        self._hooks = hooks
        self._progress = progress
        self._item: Item | None = None
        self._has_gone_backward = False
        """Whether `manual_backward` has been called for the batch in hand."""
        self._backward_arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._manual_step: Callable[[], Any] | None = None
        self.built: list[Optimizer] = []
        """The optimizers that core has been given."""
        self._as_built: set[Tensor] = set()

    @property
    def is_automatic(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization)

    @property
    def is_in_batch(self) -> bool:
        return self._item is not None

    @contextmanager
    def on(self, item: Item) -> Iterator[None]:
        self._item, self._has_gone_backward = item, False
        try:
            yield
        finally:
            self._item = None

    def build(self) -> Any:
        """Returns the optimizers as core takes them. Several are named by their places."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*this fit will run with no optimizer")
            self._trainer.strategy.setup_optimizers(self._trainer)
        optimizers = self.built = list(self._trainer.optimizers)
        if not any(optimizer.param_groups for optimizer in optimizers):
            raise ConfigError(
                "configure_optimizers returned no optimizer, and hookloop cannot train without "
                "one. For a module that only scores or predicts, use hookloop.evaluate or predict."
            )
        self._as_built = {parameter for each in optimizers for parameter in _parameters_of(each)}
        named = {str(number): optimizer for number, optimizer in enumerate(optimizers)}
        return named if len(optimizers) > 1 else optimizers[0]

    def unfreeze_additions(self) -> None:
        """A finetuning callback restores the groups that it had added, and leaves them frozen."""
        for optimizer in self.built:
            for parameter in set(_parameters_of(optimizer)) - self._as_built:
                parameter.requires_grad_()

    @contextmanager
    def keeping_groups(self) -> Iterator[None]:
        """Undoes what the enclosed hooks do to the parameter groups."""
        kept = [[(group, dict(group)) for group in each.param_groups] for each in self.built]
        yield
        for optimizer, groups in zip(self.built, kept, strict=True):
            optimizer.param_groups = [group for group, _ in groups]
            for group, settings in groups:
                group.update(settings)

    def before_backward(self, loss: Tensor | None, index: int) -> None:
        trainer, hooks = self._trainer, self._hooks
        if index % trainer.accumulate_grad_batches == 0:
            optimizer = trainer.optimizers[0]
            hooks.both("on_before_zero_grad", optimizer)
            if hooks.overrides("optimizer_zero_grad"):  # Core has cleared the gradients already.
                hooks.module("optimizer_zero_grad", trainer.current_epoch, index, optimizer)
        if loss is not None:
            hooks.both("on_before_backward", loss)

    def backward(self, loss: Tensor) -> None:
        args, kwargs = self._backward_arguments
        with self._hooks.running("backward"):
            self._trainer.lightning_module.backward(loss, *args, **kwargs)

    def before_step(self) -> None:
        trainer, (optimizer,) = self._trainer, self._run.optimizers
        self._hooks.both("on_before_optimizer_step", optimizer)
        # Core clips by train.clip_norm, which is all that Lightning's own hook would do.
        if self.is_automatic and self._hooks.overrides("configure_gradient_clipping"):
            self._hooks.module(
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def step_now(self) -> None:
        if self._manual_step is not None:
            self._manual_step()
            return
        closure = _after_first_call(lambda: self._run.loss, self._run.recompute)
        place = self._trainer.current_epoch, self._trainer.fit_loop.batch_idx
        self._hooks.module("optimizer_step", *place, self._hooks.optimizer(), closure)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._item is None:
            raise RuntimeError("under hookloop, manual_backward belongs in training_step.")
        self._hooks.both("on_before_backward", loss)
        if loss.numel() > 1:  # It comes with the gradient of each of its elements.
            gradient, args = args[0] if args else kwargs.pop("gradient"), args[1:]
            loss = (loss * gradient).sum()
        self._backward_arguments, self._has_gone_backward = (args, kwargs), True
        try:
            self._run.backward(Mean(loss, self._item.weight))
        finally:
            self._backward_arguments = (), {}
        self._hooks.both("on_after_backward")

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """What a LightningOptimizer's `step` does."""
        if self.is_automatic:
            return optimizer.step(closure=closure, **kwargs)
        if self._item is None:
            raise RuntimeError("under hookloop, an optimizer's step belongs in training_step.")
        result = None
        if _calls_closure_first(optimizer):  # The guard must see the gradient that this gives.
            result = closure()
            closure = _after_first_call(lambda: result, closure)

        if self._run.world_size > 1 and not self._has_gone_backward:
            self._discount_padding(optimizer, self._item)

        def step() -> None:
            nonlocal result
            result = optimizer.step(closure=closure, **kwargs)

        optimizers, self._manual_step = self._trainer.optimizers, step
        try:
            self._run.apply_gradients(str(optimizers.index(optimizer)) if optimizers[1:] else None)
        finally:
            self._manual_step = None
        self._progress.count_update()
        return result

    def _discount_padding(self, optimizer: Optimizer, item: Item) -> None:
        """For a gradient that the module has made by itself. Core takes padding for one sample."""
        counted = len(item) or 1
        weights = self._trainer.strategy.ranks.gather(0 if item.is_padding else counted)
        if not all(weights):
            factor = 0 if item.is_padding else 1 + weights.count(0) / sum(weights)
            for parameter in _parameters_of(optimizer):
                if parameter.grad is not None and not is_sharded(parameter):
                    parameter.grad.mul_(factor)


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _after_first_call(first: Callable[[], Any], later: Callable[[], Any]) -> Callable[[], Any]:
    """A closure for a gradient that is there already. Only a second call computes another."""
    calls = 0

    def closure() -> Any:
        nonlocal calls
        calls += 1
        loss = first() if calls == 1 else later()
        return torch.tensor(loss, dtype=torch.float64) if isinstance(loss, float) else loss

    return closure


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """Torch's own do. One such as SAM moves the weights by the gradient that it finds."""
    is_torchs = type(optimizer).__module__.startswith("torch.")
    return is_torchs or all(parameter.grad is None for parameter in _parameters_of(optimizer))
