"""Every private name of Lightning's that this distribution uses. They are those of version 2.6.

A real Trainer stands behind the module and is never fitted. hookloop's loop moves the counters and
fires the hooks in its place, so that all that the module asks of `self.trainer` is true.
"""

import importlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor
from torchmetrics import Metric

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
_EMPTY_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)
"""A LightningModule's own do nothing, and together their calls are a part of a small step."""
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


def namespace_of(thing: object, kind: str) -> ModuleType | None:
    """The package whose class named `kind` is a base of `thing`. The two are unrelated."""
    homes = (cls.__module__ for cls in type(thing).__mro__ if cls.__name__ == kind)
    found = (name for home in homes for name in _NAMESPACES if home.startswith(f"{name}."))
    name = next(found, None)
    return None if name is None else importlib.import_module(name)


def part_of(pl: ModuleType, name: str) -> Any:
    return importlib.import_module(f"{pl.__name__}.{name}")


def own_attributes(pl: ModuleType) -> set[str]:
    """The attributes that torch and Lightning keep on a module."""
    return {*vars(pl.LightningModule()), "_set_hparams", "_hparams_initial", "_hparams_name"}


def batch_value(metric: Metric) -> Any:
    """What the latest call of `metric` returned."""
    return metric._forward_cache


def combined_mode(loader: Any) -> str:
    return str(loader._mode)


def index_metrics(module: Any) -> None:
    """`self.log` would do this on first use, where core could take it for state to restore."""
    found = {id(each): name for name, each in module.named_modules() if isinstance(each, Metric)}
    module._metric_attributes = found or None


def swap_wrapped_checkpoint_io(wrapper: Any, inner: Any) -> None:
    """Replaces what an `AsyncCheckpointIO` writes with. Its public setter takes only the first."""
    wrapper._checkpoint_io = inner


@contextmanager
def without_banner(pl: ModuleType) -> Iterator[None]:
    """A new Trainer announces devices and services that have no part in this run."""
    logger = part_of(pl, "utilities.rank_zero").rank_zero_module.log
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Hooks:
    """Calls Lightning's hooks in the way that lets them use `self.log`."""

    def __init__(self, pl: ModuleType, trainer: Any) -> None:
        self._pl = pl
        self._trainer = trainer
        self._is_overridden = part_of(pl, "utilities.model_helpers").is_overridden
        self._call = part_of(pl, "trainer.call")
        names = (*_EMPTY_HOOKS, *_TRANSFER_HOOKS)
        self._defaults = {name: getattr(pl.LightningModule, name) for name in names}

    def _has_default(self, holder: object, name: str) -> bool:
        return getattr(getattr(holder, name), "__func__", None) is self._defaults[name]

    def module(self, name: str, *args: object, **kwargs: object) -> Any:
        if name in _EMPTY_HOOKS and self._has_default(self._trainer.lightning_module, name):
            return None
        return self._call._call_lightning_module_hook(self._trainer, name, *args, **kwargs)

    def callbacks(self, name: str, *args: object, monitoring: bool | None = None) -> None:
        """`monitoring` chooses early stopping and checkpoints alone, or all others."""
        if self._trainer.callbacks:
            call = self._call._call_callback_hooks
            call(self._trainer, name, *args, monitoring_callbacks=monitoring)

    def both(self, name: str, *args: object) -> Any:
        self.callbacks(name, *args)
        return self.module(name, *args)

    def datamodule(self, name: str, *args: object) -> Any:
        return self._call._call_lightning_datamodule_hook(self._trainer, name, *args)

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Encloses a call of the module's method of that name."""
        attributes = vars(self._trainer.lightning_module)  # A module's setattr is slow.
        outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
        try:
            yield
        finally:
            attributes["_current_fx_name"] = outer

    def overrides(self, name: str, holder: object = None) -> bool:
        holder = self._trainer.lightning_module if holder is None else holder
        return bool(self._is_overridden(name, holder))

    def takes(self, name: str, parameter: str, **how: Any) -> bool:
        method = getattr(self._trainer.lightning_module, name)
        signatures = part_of(self._pl, "utilities.signature_utils")
        return bool(signatures.is_param_in_hook_signature(method, parameter, **how))

    def attach(self, module: Any, datamodule: Any, loaders: Mapping[str, Any]) -> None:
        """Connects the module and its data to the Trainer, and fires `configure_callbacks`."""
        trainer = self._trainer
        given = {f"{split}_dataloaders": loader for split, loader in loaders.items()}
        trainer._data_connector.attach_data(module, **given, datamodule=datamodule)
        part_of(self._pl, "utilities.parsing").clean_namespace(module.hparams)
        trainer.strategy.connect(module)
        trainer._callback_connector._attach_model_callbacks()
        trainer._callback_connector._attach_model_logging_functions()

    def set_up(self) -> None:
        self._call._call_setup_hook(self._trainer)

    def configure_model(self) -> None:
        self._call._call_configure_model(self._trainer)

    def log_hyperparameters(self) -> None:
        part_of(self._pl, "loggers.utilities")._log_hyperparams(self._trainer)

    def transfer(self, batch: Any, loader: int) -> Any:
        module, device = self._trainer.lightning_module, self._trainer.strategy.root_device
        holders = [each for each in (module, self._trainer.datamodule) if each is not None]
        if all(self._has_default(each, name) for each in holders for name in _TRANSFER_HOOKS):
            return module.transfer_batch_to_device(batch, device, loader)
        batch = module._on_before_batch_transfer(batch, loader)
        return module._apply_batch_transfer_handler(batch, device, loader)

    def tear_down(self) -> None:
        self._call._call_teardown_hook(self._trainer)

    def fail(self, error: BaseException) -> None:
        self._call._interrupt(self._trainer, error)

    def dump_checkpoint(self) -> dict[str, Any]:
        dump: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        return dump

    def load_callbacks(self, checkpoint: Mapping[str, Any]) -> None:
        # Lightning would ask for each callback that has state, even one whose job hookloop does.
        known = {callback.state_key for callback in self._trainer.callbacks}
        states = {k: v for k, v in checkpoint.get("callbacks", {}).items() if k in known}
        checkpoint = {**checkpoint, "callbacks": states}
        self._call._call_callbacks_on_load_checkpoint(self._trainer, checkpoint)
        self._call._call_callbacks_load_state_dict(self._trainer, checkpoint)

    def optimizer(self) -> Any:
        """The first optimizer, as `optimizer_step` gets it."""
        return self._trainer.strategy._lightning_optimizers[0]


class Data:
    """Asks for each split's loaders, and shows them to the Trainer."""

    def __init__(self, pl: ModuleType, trainer: Any) -> None:
        self._combined = pl.utilities.CombinedLoader
        self._trainer = trainer

    def _loops(self, split: str) -> list[Any]:
        trainer, fit = self._trainer, self._trainer.fit_loop
        validation = [fit.epoch_loop.val_loop, trainer.validate_loop]
        others = {"train": fit, "test": trainer.test_loop, "predict": trainer.predict_loop}
        return validation if split == "val" else [others[split]]

    def is_defined(self, split: str) -> bool:
        return bool(self._loops(split)[0]._data_source.is_defined())

    def request(self, split: str) -> list[Any]:
        """The loaders that are gone through one after the other. Training has only one."""
        given = self._loops(split)[0]._data_source.dataloader()
        mode = "max_size_cycle" if split == "train" else "sequential"
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's trees
            loader = given if isinstance(given, self._combined) else self._combined(given, mode)
        for loop in self._loops(split):
            loop._combined_loader = loader
        if split == "train":
            return [given if loader.flattened[0] is given else loader]
        return list(loader.flattened) if loader._mode == "sequential" else [loader]

    def note_lengths(self, split: str, lengths: Sequence[float]) -> None:
        for loop in self._loops(split):
            if split == "train":
                loop.max_batches = lengths[0]
            else:
                setattr(
                    loop, "max_batches" if split == "predict" else "_max_batches", list(lengths)
                )


class Progress:
    """Moves the Trainer's counters, from which `global_step` and `current_epoch` follow."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self.epochs = trainer.fit_loop.epoch_progress
        self.batches = self._loop.batch_progress

    def start_epoch(self) -> None:
        for counter in (self.batches, self._loop.scheduler_progress, self._optimizer_progress):
            counter.reset_on_run()

    @property
    def _optimizer_progress(self) -> Any:
        return self._loop.automatic_optimization.optim_progress

    def start_batch(self, *, is_last: bool) -> int:
        """Returns the batch's index. The data may have grown since its length was taken."""
        self.batches.increment_ready()
        self.batches.is_last_batch, ready = is_last, int(self.batches.current.ready)
        if not is_last and ready >= self._trainer.fit_loop.max_batches:
            self._trainer.fit_loop.max_batches = ready + 1
        return ready - 1

    @property
    def is_accumulating(self) -> bool:
        """Whether more batches follow the current one before the optimizer's step."""
        return bool(self._loop._should_accumulate())

    def count_update(self) -> None:
        is_automatic = self._trainer.lightning_module.automatic_optimization
        manual = self._loop.manual_optimization.optim_step_progress
        (self._optimizer_progress.optimizer.step if is_automatic else manual).increment_by(1)

    def count_steps(self, steps: int) -> None:
        """Loggers get this count as their step."""
        self._loop._batches_that_stepped += steps

    def step_schedulers(self, interval: str, *, plateau: bool) -> None:
        self._loop.update_lr_schedulers(interval, update_plateau_schedulers=plateau)

    def load(self, loops: Mapping[str, Any]) -> None:
        state = {**loops["fit_loop"], "state_dict": {}}  # That entry has the loaders' places.
        self._trainer.fit_loop.load_state_dict(state)
        for loop in (self._trainer.fit_loop, self._loop, self._loop.val_loop):
            loop.on_iteration_done()  # Lightning's own way to restart is not wanted.

    def seek(self, *, epoch: int, batches: int, steps: int) -> None:
        """Puts the counters between two batches, wherever a checkpoint of Lightning's was saved."""
        for tracker in (self.epochs.total, self.epochs.current):
            tracker.ready = tracker.started = epoch + (batches > 0)
            tracker.processed = tracker.completed = epoch
        self.batches.reset_on_run()
        self.batches.current.increment_by(batches)
        self.batches.total.completed = self.batches.total.processed
        self._loop._batches_that_stepped = steps


class Connector:
    """Drives what turns logged values into `callback_metrics` and into calls of the loggers."""

    def __init__(self, trainer: Any, training: object, evaluation: object, *, logs: bool) -> None:
        """`training` and `evaluation` keep what is logged. With `logs`, loggers are called."""
        self._connector = trainer._logger_connector
        self._logs = logs
        loop = trainer.fit_loop.epoch_loop
        loop._results = training
        loop.val_loop._results = trainer.validate_loop._results = evaluation
        trainer.test_loop._results = evaluation

    def start_batch(self, loader: int | None = None) -> None:
        self._connector.on_batch_start(None, loader)

    def end_batch(self, evaluated: int | None = None) -> None:
        """`evaluated` counts the earlier batches of an evaluation's loader."""
        self._connector.on_batch_end()
        if self._logs and evaluated is None:
            self._connector.update_train_step_metrics()
        elif self._logs:
            self._connector.update_eval_step_metrics(evaluated)

    def reach_epoch_end(self) -> None:
        self._connector.epoch_end_reached()

    def end_epoch(self) -> None:
        self._connector.on_epoch_end()

    def log_epoch(self) -> None:
        if self._logs:
            self._connector.log_metrics(self._connector.metrics["log"])

    def reset(self) -> None:
        self._connector.reset_results()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        in_epoch, self._connector._first_loop_iter = self._connector._first_loop_iter, None
        yield
        self._connector._first_loop_iter = in_epoch

    def forget_metrics(self) -> None:
        self._connector.reset_metrics()

    def state_dict(self) -> dict[str, Any]:
        latest: dict[str, Any] = self._connector._callback_metrics
        return {
            "in_epoch": self._connector._first_loop_iter,
            "metrics": {k: v for k, v in latest.items() if isinstance(v, Tensor | int | float)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._connector._first_loop_iter = state["in_epoch"]
        self._connector._callback_metrics.update(state["metrics"])
