"""Core's own implementation of each work hook."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hookloop._data import nested
from hookloop._data.feed import Feed
from hookloop._distributed.rendezvous import start_process_group
from hookloop._distributed.topology import Topology
from hookloop._distributed.wrapping import parallelize
from hookloop._launch.task import output_function
from hookloop._loop.activity import Activity
from hookloop._loop.evaluation import Evaluator
from hookloop._loop.events import Events
from hookloop._loop.position import Position
from hookloop._loop.prediction import Predictor
from hookloop._loop.run import Run
from hookloop._optim.optimizers import OptimizerRecipe
from hookloop._optim.schedules import ScheduleRecipe
from hookloop._optim.stepping import ClosureStepper
from hookloop._plugins.markers import does_work, hookimpl


@attrs.frozen(eq=False)
class SetupDefaults:
    """Owns the defaults that need only the config, and so serve from the launch's start."""

    _optimizer: OptimizerRecipe
    _schedule: ScheduleRecipe
    _topology: Topology
    _position: Position

    @hookimpl
    def init_distributed(self, run: Run) -> None:
        start_process_group(run.rank, run.world_size, run.device, run.config.train.timeout)

    @hookimpl
    def build_collate(self) -> Callable[[list[Any]], Any]:
        return nested.collate

    @hookimpl
    def parallelize(self, run: Run, model: nn.Module) -> nn.Module:
        return parallelize(model, run.config.train, self._topology, run.device)

    @hookimpl
    def build_optimizer(self, model: nn.Module) -> Optimizer | list[Optimizer]:
        return self._optimizer.build(model)

    @hookimpl
    def build_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return self._schedule.build(optimizer, self._schedule.clock(self._position))

    @hookimpl
    def predict_batch(self, run: Run, model: nn.Module, batch: Any) -> Any:
        return output_function(run.plugins["task"])(model, batch)

    @hookimpl
    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)


@attrs.frozen(kw_only=True, eq=False)
class LoopDefaults:
    """Owns the defaults that need the data, the model and the optimizers to be built."""

    _feeds: Mapping[str, Feed]
    _evaluator: Evaluator | Predictor
    _with_closure: Mapping[Optimizer, ClosureStepper]
    _events: Events
    _activity: Activity
    _topology: Topology

    @hookimpl
    def fetch_batch(self, split: str) -> Any:
        batch, indices = self._feeds[split].fetch()
        self._activity.note_indices(indices)
        # Loading has drawn from the generators only if it had no workers.
        self._events.seed("fetch_batch", self._topology.data_rank, self._activity.batch_number)
        return batch

    @hookimpl
    def evaluate(self, split: str) -> None:
        self._evaluator.evaluate(split)

    @hookimpl
    def train_step(self, run: Run) -> None:
        run.update()

    @hookimpl
    def optimizer_step(self, run: Run) -> None:
        for optimizer in run.optimizers:
            if stepper := self._with_closure.get(optimizer):
                stepper.step(run.loss or 0.0, run.recompute)
            else:
                optimizer.step()


DEFAULT_HOOKS = {
    name for cls in (SetupDefaults, LoopDefaults) for name in dir(cls) if does_work(cls, name)
}
