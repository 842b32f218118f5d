"""The callback: its options, and the hooks that tell the launch what is happening."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from hookloop import ConfigError, kit
from hookloop_lightning._telemetry.imports import Callback, Telemetry
from hookloop_lightning._telemetry.launches import Launches


class TelemetryCallback(Callback):
    """Records the spans and the goodput of Lightning's own Trainer, in `dir/telemetry/`.

    `count_samples` gives the number of samples in a training batch, or None if it has none. The
    other options are those of the plugin `telemetry`.
    """

    _needs_folder: ClassVar[bool] = True

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        count_samples: Callable[[Any], int | None] | None = None,
        sample_every: int = 101,
        keep: int = 100,
        synchronize: bool = False,
        flush_seconds: float = 5.0,
        otlp: bool | None = None,
    ) -> None:
        if "://" in os.fspath(dir):
            raise ConfigError(f"telemetry cannot write to the URL {dir}. Name a local folder.")
        options: dict[str, Any] = {
            "sample_every": sample_every,
            "keep": keep,
            "synchronize": synchronize,
            "flush_seconds": flush_seconds,
            "otlp": otlp,
        }
        Telemetry(**options)  # which validates them
        folder = Path(dir).expanduser().absolute()
        self._launches = Launches(folder, options, needs_folder=self._needs_folder)
        self._count_samples = count_samples or kit.count_samples

    def span(self, name: str, /, **attributes: object) -> AbstractContextManager[None]:
        """Marks a block or a function as a span, before, during or after a call of the Trainer."""
        return self._launches.marking(name, attributes)

    # The start of a call

    @property
    def log(self) -> Callable[..., None]:
        """The module's `log`, which the Trainer hands to each callback as a call begins."""
        return self._log

    @log.setter
    def log(self, log: Callable[..., None]) -> None:
        # Only this comes before the ranks meet and the data module is set up. `setup` is later.
        self._log = log
        if (module := getattr(log, "__self__", None)) is not None:
            self._begin_call(module.trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._launches.call is None:  # The module's `log` is no method, and has told us nothing.
            self._begin_call(trainer)
        if call := self._launches.call:
            call.connected()

    def _begin_call(self, trainer: Any) -> None:
        homes = (base.__module__ for base in type(trainer.strategy).__mro__)
        if any(home.startswith("hookloop_lightning.") for home in homes):
            return  # hookloop is running the module, and has the plugin for this.
        ours = [each for each in trainer.callbacks if isinstance(each, TelemetryCallback)]
        asked_for = [each for each in ours if not isinstance(each, EnvironmentCallback)]
        if len(asked_for) > 1:
            raise ConfigError("the Trainer has more than one TelemetryCallback. Give it one.")
        if self is (asked_for or ours)[0]:
            self._launches.begin_call(trainer, self)

    # Checkpoints

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._launches.has_followed(trainer):
            self._launches.progress.save(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if call := self._launches.call:
            call.restore(checkpoint)

    # Training

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if call := self._launches.call:
            call.begin_training()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if call := self._launches.call:
            call.add_samples(self._count_samples(batch))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if call := self._launches.call:
            call.end_training()

    # Validation, test and prediction

    def _begin_evaluation(self, name: str) -> None:
        if call := self._launches.call:
            call.begin_evaluation(name)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation("validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation("predict")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if call := self._launches.call:
            call.begin_eval_batch(dataloader_idx)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if call := self._launches.call:
            call.end_eval_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if call := self._launches.call:
            call.end_evaluation()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end


class EnvironmentCallback(TelemetryCallback):
    """The callback that the environment variable adds, to a Trainer whose author never asked.

    It gives way to any other TelemetryCallback, and trains on if it cannot have its folder.
    """

    _needs_folder = False

    @property
    def state_key(self) -> str:
        """Unique, as Lightning adds one to a list of callbacks each time that the list is used."""
        return f"TelemetryCallback{{{id(self)}}}"
