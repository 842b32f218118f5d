"""What training, evaluation and checkpoints share in one launch."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from hookloop import ConfigError, Run
from hookloop_lightning import _internals, _refusals
from hookloop_lightning._attributes import DATAMODULE, Attributes
from hookloop_lightning._item import Item
from hookloop_lightning._logged import Logged
from hookloop_lightning._publishing import default_logger_class, publish
from hookloop_lightning._ranks import Ranks
from hookloop_lightning._steps import Steps
from hookloop_lightning._trainer import build_trainer

_STAGES = {"fit": "train", "validate": "validate", "test": "test", "predict": "predict"}


class Backstage:
    """Owns the module, the Trainer behind it, and the stage for which both are set up."""

    def __init__(
        self,
        run: Run,
        module: Any,
        *,
        datamodule: Any,
        loaders: Mapping[str, Any],
        callbacks: Sequence[Any],
        loggers: Sequence[Any],
    ) -> None:
        self.run, self.module = run, module
        self.pl = pl = _namespace(module, datamodule)
        self.ranks = Ranks(run.rank, run.world_size)
        _refusals.refuse_callbacks(callbacks)
        self.trainer = build_trainer(
            pl, run, self.ranks, callbacks, loggers or [default_logger_class(pl)(run)]
        )
        self.settings = _refusals.FixedSettings(self.trainer)
        self.hooks = _internals.Hooks(pl, self.trainer)
        self.data = _internals.Data(pl, self.trainer)
        self.progress = _internals.Progress(self.trainer)
        self.steps = Steps(module, self.hooks, compiling=run.config.train.compile)
        self.in_training, self.in_evaluation = (
            Logged(module, self.ranks, functools.partial(publish, run), training=trains)
            for trains in (True, False)
        )
        self.connector = _internals.Connector(
            self.trainer, self.in_training, self.in_evaluation, logs=bool(loggers)
        )
        self._states = _internals.part_of(pl, "trainer.states")
        self.stage: str | None = None
        """The stage that has been set up and not torn down."""
        self._show("fit")
        self.hooks.attach(module, datamodule, loaders)
        self.trainer.callbacks = _refusals.without_foreign_callbacks(
            self.trainer.callbacks, speaks=run.rank == 0
        )

    def enter(self, stage: str) -> None:
        """Does what `Trainer.fit`, `test` and `predict` each begin with."""
        self.leave()
        self._show(stage)
        for holder, call in (
            (self.trainer.datamodule, self.hooks.datamodule),
            (self.module, self.hooks.module),
        ):
            if holder is not None and self.hooks.overrides("prepare_data", holder):
                place = self.ranks.local_rank if holder.prepare_data_per_node else self.ranks.rank
                if place == 0:
                    with _internals.part_of(
                        self.pl, "utilities.seed"
                    ).isolate_rng():  # The other ranks must draw the same in `setup`.
                        call("prepare_data")
                self.trainer.strategy.barrier()
        self.stage = stage
        self.hooks.set_up()

    def leave(self) -> None:
        if self.stage is not None:
            self.stage = None
            self.hooks.tear_down()
            self.trainer.state.status = self._states.TrainerStatus.FINISHED
            self.trainer.state.stage = None

    def _show(self, stage: str) -> None:
        states, state = self._states, self.trainer.state
        state.fn, state.stage = states.TrainerFn(stage), states.RunningStage(_STAGES[stage])
        state.status = states.TrainerStatus.RUNNING

    @functools.cached_property
    def attributes(self) -> Attributes:
        """It records them as they are when it is first asked for."""
        holders = dict(self.module.named_modules(prefix="module"))
        for number, callback in enumerate(self.trainer.callbacks):
            if not callback.state_dict():
                holders[f"{type(callback).__name__}[{number}]"] = callback
        if (data := self.trainer.datamodule) is not None and not data.state_dict():
            holders[DATAMODULE] = data
        return Attributes(holders, besides=_internals.own_attributes(self.pl))

    def take(self, item: Item | None, logged: Logged) -> None:
        """Makes `item` the batch in hand."""
        logged.item = item
        self.trainer.strategy.has_padding = item is not None and item.is_padding

    @contextmanager
    def without_trace(self, logged: Logged) -> Iterator[None]:
        """Encloses a pass that core makes for reasons of its own."""
        logged.is_muted = True
        try:
            with self.attributes.undone() if "attributes" in vars(self) else nullcontext():
                yield
        finally:
            logged.is_muted = False

    def in_full_precision(self) -> AbstractContextManager[object]:
        """Lightning calls only the step itself under autocast."""
        if self.run.config.train.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.run.device.type, enabled=False)

    def heed_trainer(self) -> None:
        """Passes on what hooks have asked of the Trainer."""
        self.settings.check()
        if self.trainer.should_stop:
            self.run.stop("trainer.should_stop")


def _namespace(module: object, datamodule: object) -> Any:
    if (pl := _internals.namespace_of(module, "LightningModule")) is None:
        is_compiled = type(module).__name__ == "OptimizedModule"
        fix = " Pass it as it was before torch.compile, and set train.compile." * is_compiled
        raise ConfigError(f"the module is a {type(module).__name__}, not a LightningModule.{fix}")
    if datamodule is not None and not isinstance(datamodule, pl.LightningDataModule):
        raise ConfigError(
            f"the data module is a {type(datamodule).__name__}. It must be a LightningDataModule "
            f"from {pl.__name__}, where the module is from."
        )
    return pl
