"""Fires the hooks of Lightning's fit loop, each at its place in hookloop's."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from hookloop import ConfigError, Mean
from hookloop_lightning._backstage import Backstage
from hookloop_lightning._item import Item
from hookloop_lightning._optimization import Optimization
from hookloop_lightning._publishing import publish


class Training:
    """Owns the batch whose hooks are under way, and what is left to do for the last step.

    Its methods stand in the order in which they are called.
    """

    def __init__(self, backstage: Backstage, optimization: Optimization) -> None:
        self.is_step_open = False
        """Whether the last step has yet to be closed. Validation comes before that."""
        self._backstage = backstage
        self._optimization = optimization
        self._hooks = backstage.hooks
        self._progress = backstage.progress
        self._connector = backstage.connector
        self._logged = backstage.in_training
        self._of_step: dict[int, Item] = {}
        """The step's batches by their seeds, which a recomputation has too."""
        self._open: tuple[dict[str, Any] | None, Any, Item] | None = None
        """The outputs, the data and the item of the batch that has not had its end hooks."""
        self._padding = ExitStack()

    @property
    def _is_in_epoch(self) -> bool:
        epochs = self._progress.epochs.current
        return bool(epochs.started > epochs.completed)

    def start(self) -> None:
        configs = self._backstage.trainer.lr_scheduler_configs
        # Otherwise each rank's scheduler would go by its own batch, and the rates would part.
        self._logged.always_synced = {c.monitor for c in configs if c.interval == "step"}
        self._hooks.both("on_train_start")

    def start_epoch(self) -> None:
        if self._is_in_epoch:  # The run has begun with a .ckpt from the middle of this epoch.
            return
        self._progress.epochs.increment_ready()
        self._hooks.both("on_train_epoch_start")
        self._progress.epochs.increment_started()
        self._progress.start_epoch()
        self._backstage.settings.check()

    def start_step(self) -> None:
        self._close_step()
        self._of_step.clear()

    def loss(self, item: Item, batch: Any) -> Mean:
        backstage, batches = self._backstage, self._progress.batches
        item.index = self._progress.start_batch(is_last=item.is_last)
        self._of_step[backstage.run.batch_seed] = item
        backstage.take(item, self._logged)
        self._connector.start_batch()
        if item.is_padding:  # Counters go on, because they must stay alike on all ranks.
            self._padding.enter_context(backstage.attributes.undone(but_counters=True))
        self._open = None, batch, item
        if item.data is None:
            return self._pass_over()
        with backstage.in_full_precision():
            if self._hooks.both("on_train_batch_start", batch, item.index) == -1:
                raise ConfigError(
                    "on_train_batch_start returned -1, and hookloop cannot end an epoch early. "
                    "Shorten the epoch with a sampler, or set trainer.should_stop to end the run."
                )
        batches.increment_started()
        with self._optimization.on(item):
            outputs = _as_mapping(backstage.steps("training_step", batch, item.index))
        loss = outputs.get("loss")
        if not self._optimization.is_automatic:
            self._open = outputs | ({} if loss is None else {"loss": loss.detach()}), batch, item
            return Mean(0.0, item.weight)  # Core has had the losses, and only counts the samples.
        if outputs and loss is None:
            raise ConfigError(f"training_step returned {list(outputs)}, with no 'loss' among them.")
        # Hooks see the loss as Lightning scales it. Core weighs the batches by their samples.
        parts = backstage.trainer.accumulate_grad_batches
        shown = loss if loss is None or parts == 1 else loss / parts
        self._open = outputs | ({} if shown is None else {"loss": shown.detach()}), batch, item
        with backstage.in_full_precision():
            self._optimization.before_backward(shown, item.index)
        return Mean(0.0, 0) if loss is None else Mean(loss, item.weight)

    def _pass_over(self) -> Mean:
        if self._backstage.ranks.size > 1:
            raise ConfigError(
                "the training loader gave None, and on several ranks no batch can be passed over. "
                "Have the collate function keep a sample, or filter the dataset first."
            )
        return Mean(0.0, 0)

    def loss_again(self, batch: Any) -> Mean:
        """For a pass of core's own: a recomputation, padding, or one that shapes lazy layers."""
        backstage = self._backstage
        item = self._of_step.get(backstage.run.batch_seed, Item(batch, None))
        with backstage.without_trace(self._logged), self._optimization.on(item):
            loss = _as_mapping(backstage.steps("training_step", batch, item.index)).get("loss")
        return Mean(0.0, 0) if loss is None else Mean(loss, item.weight)

    def after_backward(self) -> None:
        """A step's last batch waits for the reduced gradient, and for the update."""
        if self._optimization.is_automatic and self._progress.is_accumulating:
            self._fire_after_backward()
            self._end_batch()

    def before_update(self) -> None:
        if self._optimization.is_automatic:
            self._fire_after_backward()
        self._optimization.before_step()

    def _fire_after_backward(self) -> None:
        if self._open is not None and self._open[0]:
            self._hooks.both("on_after_backward")

    def end_step(self) -> None:
        if self._optimization.is_automatic:
            self._progress.count_update()
        self._progress.step_schedulers("step", plateau=False)
        if self._progress.batches.is_last_batch:
            self._progress.step_schedulers("epoch", plateau=False)
        self._end_batch()
        self.is_step_open = True
        self._backstage.heed_trainer()

    def _end_batch(self) -> None:
        assert self._open is not None
        (outputs, batch, item), self._open = self._open, None
        self._progress.batches.increment_processed()
        self._hooks.both("on_train_batch_end", outputs, batch, item.index)
        self._padding.close()
        self._progress.batches.increment_completed()
        self._connector.end_batch()
        self._backstage.take(None, self._logged)

    def _close_step(self) -> None:
        if self.is_step_open:
            self.is_step_open = False
            self._progress.step_schedulers("step", plateau=True)
            self._progress.count_steps(1)

    def end_epoch(self) -> None:
        self._close_step()
        self._connector.reach_epoch_end()
        self._progress.epochs.increment_processed()
        self._logged.settle()
        self._hooks.callbacks("on_train_epoch_end", monitoring=False)
        self._hooks.module("on_train_epoch_end")
        self._logged.settle()
        self._hooks.callbacks("on_train_epoch_end", monitoring=True)
        self._logged.settle()
        self._connector.end_epoch()
        if self._progress.batches.is_last_batch:
            self._step_plateaus()
        for name, value in self._logged.of_epoch().items() if self._backstage.run.rank == 0 else ():
            publish(self._backstage.run, name, value)
        self._progress.count_steps(-1)  # Loggers get the epoch's values at its last step.
        self._connector.log_epoch()
        self._progress.count_steps(1)
        self._connector.reset()
        self._progress.epochs.increment_completed()
        self._backstage.heed_trainer()

    def _step_plateaus(self) -> None:
        try:
            self._progress.step_schedulers("epoch", plateau=True)
        except Exception as error:
            if self._backstage.run.config.eval.every != "epoch":
                error.add_note("If a validation logs it, set eval.every to epoch.")
            raise

    def end(self) -> None:
        if self._is_in_epoch:  # Lightning also ends an epoch that the last step has cut short.
            self.end_epoch()
        self._hooks.both("on_train_end")
        self._hooks.both("on_fit_end")


def _as_mapping(outputs: object) -> dict[str, Any]:
    if isinstance(outputs, Tensor):
        return {"loss": outputs}
    if outputs is None or isinstance(outputs, Mapping):
        return dict(outputs or {})
    raise ConfigError(
        f"training_step returned a {type(outputs).__name__}. Return a tensor, a dict or None."
    )
