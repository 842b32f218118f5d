"""One launch of a LightningModule: its set-up, its state, and its end."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from hookloop import ConfigError
from hookloop_lightning import _checkpoints, _internals, _refusals
from hookloop_lightning._backstage import Backstage
from hookloop_lightning._batches import TrainingBatches, length_of
from hookloop_lightning._evaluation import Evaluation
from hookloop_lightning._item import Item, Padding
from hookloop_lightning._late_weights import LateWeights
from hookloop_lightning._optimization import Optimization
from hookloop_lightning._training import Training
from hookloop_lightning._unstorable import Unstorable

logger = logging.getLogger("hookloop")


class Launch:
    """Owns the pieces that fire the module's hooks, and the state that waits to be restored."""

    def __init__(self, backstage: Backstage) -> None:
        self.backstage = backstage
        self.optimization = Optimization(
            backstage.run, backstage.trainer, backstage.hooks, backstage.progress
        )
        self.training = Training(backstage, self.optimization)
        self.evaluations = {
            each: Evaluation(backstage, each) for each in ("val", "test", "predict")
        }
        self.fetched = Item(None, None)
        self.is_announced = False
        """Whether the batch in hand has had its start event, which a pass of core's own has not."""
        self._trainer = backstage.trainer
        self._hooks = backstage.hooks
        self._batches: TrainingBatches | None = None
        self._is_fitting = False
        self._unstorable = Unstorable(backstage.module)
        self.late_weights = LateWeights(backstage.module)
        self._checkpoint: Mapping[str, Any] | None = None
        """Lightning's, until the training's state is taken from it."""
        self._own_state: Mapping[str, Any] | None = None
        """What hookloop has saved beside it. A .ckpt file has none."""
        backstage.trainer.strategy.optimization = self.optimization

    def data(self, split: str) -> object:
        backstage = self.backstage
        if split == "train":
            return self._training_data()
        if not backstage.data.is_defined(split):
            return None
        if split == "predict":
            backstage.enter("predict")
        elif not self._hooks.overrides(
            step := "test_step" if split == "test" else "validation_step"
        ):
            logger.warning("the module has no %s, so the '%s' data is not used.", step, split)
            return None
        if split != "test":  # Its `setup` may replace what training needs, so it comes afterwards.
            self.evaluations[split].load()
        return self.evaluations[split].batches

    def _training_data(self) -> TrainingBatches:
        backstage = self.backstage
        backstage.enter("fit")
        _refusals.refuse_module(backstage.module, self._hooks, backstage.run)
        if not backstage.data.is_defined("train"):
            raise ConfigError(
                "there is no training data. Give the task `train` or a `datamodule`, or give the "
                "module a train_dataloader."
            )
        # Batch norm refuses to train on a single sample.
        norms = (isinstance(m, nn.modules.batchnorm._BatchNorm) for m in backstage.module.modules())
        (loader,) = backstage.data.request("train")
        self._batches = TrainingBatches(loader, backstage.ranks, least=2 if any(norms) else 1)
        backstage.data.note_lengths("train", [length_of(self._batches)])
        return self._batches

    def unpack(self, item: Item | Padding) -> Any:
        self.fetched = item = item.item if isinstance(item, Padding) else item
        return None if item.data is None else self._hooks.transfer(item.data, item.loader)

    def start_training(self) -> None:
        backstage, self._is_fitting = self.backstage, True
        if not self._hooks.overrides("training_step"):
            raise ConfigError(f"{type(backstage.module).__name__} has no training_step.")
        if backstage.run.config.eval.every is None and self._trainer.num_val_batches:
            logger.info(
                "only the last step will be validated. For Lightning's default, set eval.every to "
                "epoch."
            )
        self._restore_callbacks()
        # Lightning restores the optimizers after this hook, and core has done so already.
        with nullcontext() if self._own_state is None else self.optimization.keeping_groups():
            self._hooks.both("on_fit_start")
        self._hooks.log_hyperparameters()
        self._restore_training()
        backstage.settings.fix_optimizers(self.optimization.built)
        self.training.start()
        _internals.index_metrics(backstage.module)
        self._restore_module()
        backstage.heed_trainer()

    @contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        self._restore_without_training()
        if split == "predict":
            yield
        else:
            with self.evaluations[split].running(in_fit=self._is_fitting and split == "val"):
                yield

    def end(self, *, failed: bool) -> None:
        self._trainer.strategy.optimization = None
        self.late_weights.stop_watching()
        if not failed:
            self._restore_without_training()  # A finished run's module can then be exported.
            self.evaluations["predict"].end_prediction()
            self.backstage.leave()

    def state_dict(self) -> dict[str, Any]:
        backstage = self.backstage
        return {
            "lightning": _checkpoints.stored_form(backstage, self._unstorable),
            "added_weights": self.late_weights.added(),
            "ranks": backstage.ranks.size,
            "is_step_open": self.training.is_step_open,
            "logged": backstage.in_training.state_dict(),
            "connector": backstage.connector.state_dict(),
            "attributes": backstage.attributes.state_dict(),
            "loggers": [each.state_dict() for each in self._stateful_loggers()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        late, stored = self.late_weights, state["lightning"]
        late.stop_watching()
        checkpoint = _checkpoints.whole_form(self.backstage, stored, late.waiting)
        offered = dict(checkpoint["state_dict"])
        self._hooks.module("on_load_checkpoint", checkpoint)
        weights = checkpoint["state_dict"]
        edited = {k: v for k, v in weights.items() if v is not offered.get(k)}
        late.load(edited | {k: weights[k] for k in stored["changed"].keys() & weights})
        late.left_out = {*stored["removed"], *(offered.keys() - weights.keys())}
        self._checkpoint, self._own_state = checkpoint, state

    def start_from(self, path: Path) -> dict[str, Any]:
        """Returns the state with which core carries on from a checkpoint of Lightning's."""
        self.late_weights.stop_watching()
        self._checkpoint = checkpoint = _checkpoints.read_ckpt(path)
        self._hooks.module("on_load_checkpoint", checkpoint)
        module, weights = self.backstage.module, checkpoint["state_dict"]
        if not module.strict_loading:
            weights = {name: weights.get(name, own) for name, own in module.state_dict().items()}
        place = _checkpoints.place_of(checkpoint, self.backstage)
        logger.info("carrying on from %s, at step %d", path, place["steps"])
        return {"model": weights, "start": {"step": place["steps"], "epoch": place["epoch"]}}

    def _restore_without_training(self) -> None:
        """Once the training has started, nothing is left for this to do."""
        if self._own_state is not None:  # No hook will add the parts that only training needs.
            self.late_weights.left_out.update(self._own_state["added_weights"])
        self._restore_callbacks()
        self._restore_training()
        self._restore_module()

    def _restore_callbacks(self) -> None:
        """And the data module. As in Lightning, both have their state by `on_fit_start`."""
        self.late_weights.stop_watching()
        if (checkpoint := self._checkpoint) is None:
            return
        datamodule = self._trainer.datamodule
        if datamodule is not None and (name := type(datamodule).__qualname__) in checkpoint:
            self._hooks.datamodule("load_state_dict", checkpoint[name])
            if self._batches is not None and self._is_fitting:  # Its loader may follow its state.
                self._batches.use(*self.backstage.data.request("train"))
        self._hooks.load_callbacks(checkpoint)

    def _restore_training(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        backstage, trainer = self.backstage, self._trainer
        backstage.progress.load(checkpoint["loops"])
        states = checkpoint.get("lr_schedulers", ())
        for config, state in zip(trainer.lr_scheduler_configs, states, strict=False):
            _checkpoints.load_scheduler(config.scheduler, state)
        if self._own_state is None:
            self._take_over(checkpoint)
        else:
            self._restore_own(self._own_state)

    def _take_over(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = self._trainer.optimizers, checkpoint["optimizer_states"]
        if len(states) != len(optimizers):
            raise ConfigError(
                f"ckpt_path: it has {len(states)} optimizers, and the module {len(optimizers)}."
            )
        for optimizer, state in zip(optimizers, states, strict=True):
            _checkpoints.load_optimizer(optimizer, state)
        self.optimization.unfreeze_additions()
        place = _checkpoints.place_of(checkpoint, self.backstage)
        self.backstage.progress.seek(**place)
        assert self._batches is not None
        self._batches.skip(place["batches"])

    def _restore_own(self, state: Mapping[str, Any]) -> None:
        self.training.is_step_open = state["is_step_open"]
        self.backstage.connector.load_state_dict(state["connector"])
        for each, own in zip(self._stateful_loggers(), state["loggers"], strict=False):
            each.load_state_dict(own)
        if state["ranks"] == self.backstage.ranks.size:
            self.backstage.in_training.load_state_dict(state["logged"])
        elif state["logged"] and self._is_fitting and self.backstage.ranks.rank == 0:
            logger.warning(
                "the number of ranks has changed, so what the module logs for this epoch covers "
                "only the rest of it."
            )

    def _restore_module(self) -> None:
        """This follows the start hooks, which may set up what a new run begins with."""
        self.late_weights.finish()
        attributes, state, self._own_state = self.backstage.attributes, self._own_state, None
        if state is not None:
            same_ranks = state["ranks"] == self.backstage.ranks.size
            attributes.load_state_dict(state["attributes"], metrics=same_ranks)

    def _stateful_loggers(self) -> list[Any]:
        return [each for each in self._trainer.loggers if hasattr(each, "load_state_dict")]
