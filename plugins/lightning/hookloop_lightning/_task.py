"""The task: each of hookloop's hooks, passed on to the piece that fires Lightning's."""

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hookloop import ConfigError, Constructor, Mean, Run, hookimpl
from hookloop_lightning._backstage import Backstage
from hookloop_lightning._launch import Launch
from hookloop_lightning._steps import as_holder_of_parts


class LightningTask:
    """A task made of a LightningModule, from `lightning.pytorch` or `pytorch_lightning`.

    `train`, `val`, `test` and `predict` take what `Trainer.fit` and its like take as loaders.
    Otherwise the loaders come from the `datamodule`, or from the module itself. `ckpt_path` is a
    .ckpt file to carry on from, as long as the run has no checkpoint of its own.
    """

    # Core looks through a task's attributes for state to save. This one saves all its own.
    __slots__ = ("__dict__", "_given", "_launch")

    def __init__(
        self,
        module: Any,
        *,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        datamodule: Any = None,
        callbacks: Iterable[Any] = (),
        loggers: Iterable[Any] = (),
        ckpt_path: str | os.PathLike[str] | None = None,
    ) -> None:
        if hasattr(train, "train_dataloader") and datamodule is None:  # as `fit` allows
            train, datamodule = None, train
        loaders = {"train": train, "val": val, "test": test, "predict": predict}
        if datamodule is not None and any(each is not None for each in loaders.values()):
            raise ConfigError("give the task a datamodule or loaders, and not both.")
        self._given = module, datamodule, loaders, _listed(callbacks), _listed(loggers)
        self._launch: Launch | None = None
        if ckpt_path is not None:  # A wrapper makes a resume read all the state at once.
            self.load_checkpoint = hookimpl(wrapper=True)(self._starting_from(Path(ckpt_path)))

    @property
    def _current(self) -> Launch:
        if self._launch is None:
            raise RuntimeError("the LightningModule has not been set up.")
        return self._launch

    @property
    def manual_optimization(self) -> bool:
        return self._launch is not None and not self._launch.optimization.is_automatic

    # Building

    @hookimpl
    def build_dataset(self, run: Run, split: str) -> object:
        if split == "train":  # It is the first hook that runs under the run's seed.
            module, datamodule, loaders, callbacks, loggers = self._given
            backstage = Backstage(
                run,
                _built(module),
                datamodule=_built(datamodule),
                loaders={name: _built(loader) for name, loader in loaders.items()},
                callbacks=[_built(each) for each in callbacks],
                loggers=[_built(each) for each in loggers],
            )
            self._launch = Launch(backstage)
        return self._current.data(split)

    @hookimpl
    def build_model(self) -> nn.Module:
        self._current.backstage.hooks.configure_model()
        module: nn.Module = self._current.backstage.module
        return module

    @hookimpl(wrapper=True)
    def parallelize(self, run: Run, model: nn.Module) -> Generator[None, nn.Module, nn.Module]:
        shards = self.manual_optimization and run.config.train.strategy == "fsdp"
        with as_holder_of_parts(model) if shards else nullcontext():
            wrapped = yield
        self._current.backstage.steps.wrapped = wrapped
        self._current.late_weights.watch()
        return wrapped

    @hookimpl
    def build_optimizer(self) -> Any:
        return self._current.optimization.build()

    @hookimpl
    def build_scheduler(self) -> None:
        """The module's schedulers are stepped by Lightning's rules."""

    def _starting_from(self, path: Path) -> Any:
        def load_checkpoint() -> Generator[None, Any, Mapping[str, Any]]:
            own: Mapping[str, Any] | None = yield
            return self._current.start_from(path) if own is None else own

        return load_checkpoint

    def state_dict(self) -> dict[str, Any]:
        return self._current.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current.load_state_dict(state)

    # Batches

    @hookimpl(wrapper=True, trylast=True)  # Other wrappers get the batch itself.
    def fetch_batch(self) -> Generator[None, Any, Any]:
        batch = self._current.unpack((yield))
        return [] if batch is None else batch  # A wrapper may not turn a result into None.

    @hookimpl
    def on_batch_start(self) -> None:
        self._current.is_announced = True

    @hookimpl
    def compute_loss(self, run: Run, batch: Any) -> Mean | None:
        launch = self._current
        is_announced, launch.is_announced = launch.is_announced, False
        if run.split != "train":
            launch.evaluations[run.split].score(launch.fetched, batch)
            return None
        if is_announced:
            return launch.training.loss(launch.fetched, batch)
        return launch.training.loss_again(batch)

    @hookimpl
    def predict_batch(self, batch: Any) -> Any:
        return self._current.evaluations["predict"].predict(self._current.fetched, batch)

    # Training

    @hookimpl
    def on_train_start(self) -> None:
        self._current.start_training()

    @hookimpl
    def on_epoch_start(self) -> None:
        self._current.training.start_epoch()

    @hookimpl
    def on_step_start(self) -> None:
        self._current.training.start_step()

    @hookimpl
    def backward(self, loss: Tensor) -> None:
        self._current.optimization.backward(loss)

    @hookimpl
    def on_batch_end(self) -> None:
        self._current.training.after_backward()

    @hookimpl
    def on_gradients(self) -> None:
        self._current.training.before_update()

    @hookimpl
    def optimizer_step(self) -> None:
        self._current.optimization.step_now()

    @hookimpl
    def on_step_end(self) -> None:
        self._current.training.end_step()

    @hookimpl
    def on_epoch_end(self) -> None:
        self._current.training.end_epoch()

    @hookimpl
    def on_train_end(self) -> None:
        self._current.training.end()

    # Evaluation

    @hookimpl(wrapper=True)
    def evaluate(self, split: str) -> Generator[None, None, None]:
        with self._current.evaluating(split):
            yield

    @hookimpl
    def on_eval_start(self, split: str) -> None:
        self._current.evaluations[split].start()

    @hookimpl
    def derive_metrics(self, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        found = {} if run.split == "train" else self._current.evaluations[run.split].end()
        return {name: value for name, value in found.items() if name not in metrics}

    # The end

    @hookimpl
    def on_error(self, error: Exception) -> None:
        if self._launch is not None:
            self._launch.backstage.hooks.fail(error)

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        launch, self._launch = self._launch, None
        if launch is not None:
            launch.end(failed=run.ending == "failed")


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [] if given is None else [given]


def _built(given: Any) -> Any:
    return given.build() if isinstance(given, Constructor) else given
