"""Names what hookloop cannot honour, or does in a way of its own."""

import logging
import operator
from collections.abc import Sequence
from typing import Any

from hookloop import ConfigError, Run
from hookloop_lightning._internals import Hooks

logger = logging.getLogger("hookloop")

_INSTEAD = {
    "ModelCheckpoint": "declare `plugins: {checkpoint: }`, whose `best` takes the place of "
    "`monitor`. `hookloop export-lightning` writes a .ckpt file",
    "OnExceptionCheckpoint": "declare `plugins: {checkpoint: }`",
    "ProgressBar": "declare `plugins: {progress: }`",
    "ModelSummary": "run `hookloop train --smoke`, which prints a summary",
    "Timer": "set plugins.checkpoint.max_minutes",
    "StochasticWeightAveraging": "declare `plugins: {ema: }`, or use WeightAveraging",
    "SpikeDetection": "declare `plugins: {debug: }`",
    "TelemetryCallback": "declare `plugins: {telemetry: }`",
    "BasePredictionWriter": "run `hookloop predict RUN -o FILE`",
    "GradientAccumulationScheduler": "set train.accumulate, which holds for the whole run",
    "BatchSizeFinder": "give the DataLoader its batch_size",
    "LearningRateFinder": "find the rate with a Trainer of your own first",
}
"""Callbacks that steer Lightning's loop, or whose job hookloop does, each with what to do."""

_FIXED = {
    "accumulate_grad_batches": "Set train.accumulate",
    "max_epochs": "Set train.epochs",
    "max_steps": "Set train.steps",
    "min_epochs": "Set trainer.should_stop only once there have been enough",
    "min_steps": "Set trainer.should_stop only once there have been enough",
    "gradient_clip_val": "Set train.clip_norm, or clip in configure_gradient_clipping",
    "gradient_clip_algorithm": "Clip in configure_gradient_clipping",
    "val_check_interval": "Set eval.every",
    "check_val_every_n_epoch": "Set eval.every",
    "limit_train_batches": "Give the DataLoader a Subset",
    "limit_val_batches": "Set eval.max_samples",
    "limit_test_batches": "Set eval.max_test_samples",
    "reload_dataloaders_every_n_epochs": "Change the dataset in place, in on_train_epoch_start",
}
"""The Trainer's settings that only its own loop would read."""

_GONE = ("training_epoch_end", "validation_epoch_end", "test_epoch_end")


def _instead(callback: object) -> str | None:
    packages = ("lightning.", "pytorch_lightning.", "hookloop_lightning.")
    names = (cls.__name__ for cls in type(callback).__mro__ if cls.__module__.startswith(packages))
    advice = next((_INSTEAD[name] for name in names if name in _INSTEAD), None)
    return advice and f"{type(callback).__name__} cannot run under hookloop. Instead, {advice}."


def refuse_callbacks(callbacks: Sequence[object]) -> None:
    if reasons := list(filter(None, map(_instead, callbacks))):
        raise ConfigError("\n".join(reasons))


def without_foreign_callbacks(callbacks: Sequence[Any], *, speaks: bool) -> list[Any]:
    """For those that the module or an installed package adds, which the user cannot take out."""
    for reason in filter(None, map(_instead, callbacks)) if speaks else ():
        logger.warning("%s It is left out.", reason)
    return [callback for callback in callbacks if _instead(callback) is None]


def refuse_module(module: Any, hooks: Hooks, run: Run) -> None:
    name, options = type(module).__name__, run.config.train
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if getattr(module, step) is not None and hooks.takes(
            step, "dataloader_iter", explicit=True
        ):
            raise ConfigError(f"{name}.{step} takes dataloader_iter. Have it take the batch.")
    if hooks.takes("training_step", "optimizer_idx", explicit=True):
        raise ConfigError(
            f"{name}.training_step takes optimizer_idx, which Lightning 2 has dropped. Set "
            "automatic_optimization to False, and step each optimizer in training_step."
        )
    for hook in _GONE:
        if callable(getattr(module, hook, None)):
            new = f"on_{hook}".replace("training", "train")
            raise ConfigError(f"Lightning 2 does not call {name}.{hook}. Use {new}.")
    if options.accumulate > 1 and not module.automatic_optimization:
        raise ConfigError(
            f"{name} optimizes manually, so train.accumulate cannot apply. Leave it out, and step "
            "the optimizer every few batches in training_step."
        )
    clips = module.automatic_optimization and hooks.overrides("configure_gradient_clipping")
    if clips and options.clip_norm is not None:
        raise ConfigError(
            f"{name} clips in configure_gradient_clipping, and train.clip_norm would clip whatever "
            "that hook decides. Leave it out, and give the limit to clip_gradients in the hook."
        )
    if (options.micro_batch_size or run.config.eval.batch_size) and run.rank == 0:
        logger.warning(
            "train.micro_batch_size and eval.batch_size cannot resize a LightningModule's batches. "
            "Give its DataLoader a batch_size, and set train.accumulate to the batches of a step."
        )


class FixedSettings:
    """Owns the settings that the Trainer was made with, to refuse a change to them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._read = operator.attrgetter(*_FIXED)
        self._values = self._read(trainer)
        self._optimizers: list[object] | None = None
        self._schedulers: list[object] = []

    def fix_optimizers(self, optimizers: Sequence[object]) -> None:
        """Core guards and saves these optimizers, and a resume builds the present schedulers."""
        self._optimizers, self._schedulers = list(optimizers), self._present_schedulers()

    def _present_schedulers(self) -> list[object]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def check(self) -> None:
        present = self._trainer.optimizers, self._present_schedulers()
        if self._optimizers is not None and present != (self._optimizers, self._schedulers):
            raise ConfigError(
                "a hook has replaced the Trainer's optimizers or schedulers, which a resume could "
                "not follow. Return them all from configure_optimizers. Then change the "
                "param_groups, use SequentialLR, or choose among them in manual optimization."
            )
        if (values := self._read(self._trainer)) != self._values:
            changes = zip(_FIXED, values, self._values, strict=True)
            name = next(name for name, now, before in changes if now != before)
            raise ConfigError(
                f"a hook has set trainer.{name}, which hookloop's loop does not read. "
                f"{_FIXED[name]}."
            )
