"""`run`: what every hook can see of the training, and ask of it."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo as never_compiled  # The public one is slow to import.
from torch.optim import Optimizer

from hookloop._config.problems import ConfigError
from hookloop._config.schema import Config
from hookloop._loop.activity import Ending
from hookloop._loop.collectives import Collectives
from hookloop._loop.owners import Owners
from hookloop._loop.train_step import TrainStep
from hookloop._metrics.mean import Mean, as_mean, check_scalar
from hookloop._plugins.registry import Hooks, Registry

T = TypeVar("T")
Number = TypeVar("Number", Tensor, int, float)


class ReadOnlyError(ConfigError, AttributeError):
    """Code has tried to set an attribute of `run`."""


class Run:
    """A read-only view of the training, with the requests that a plugin can make of it.

    Core makes it, every hook is offered it, and `hookloop.train` returns it. Setting any attribute
    but `lr_scale` raises.
    """

    def __init__(self, config: Config, registry: Registry, owners: Owners) -> None:
        self._config = config
        self._registry = registry
        self._guards = registry.guards
        self._topology = owners.topology
        self._position = owners.position
        self._requests = owners.requests
        self._activity = owners.activity
        self._metrics = owners.metrics
        self._rows = owners.rows
        self._setup = owners.setup
        self._plugins = MappingProxyType(registry.instances)
        self._collectives = Collectives(
            owners.topology, registry.guards, owners.activity, owners.setup.device
        )
        # The hooks refer to the run, so a strong reference back would keep the model alive.
        self._hooks: weakref.WeakValueDictionary[str, Hooks] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return f"<Run at step {self.step} in {self.dir}>"

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __setattr__(self, name: str, value: object) -> None:
            if name != "lr_scale" and "_hooks" in vars(self):
                self._refuse_write(name)
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            self._refuse_write(name)

    def _refuse_write(self, name: str) -> NoReturn:
        message = f"run.{name} cannot be set: run is read-only, except for run.lr_scale."
        message += " Keep the value on your plugin, or use hookloop.sandbox to repeat a step."
        plugin = self._guards.current
        package = type(plugin.instance).__module__.partition(".")[0] if plugin else "__main__"
        if not package.startswith("_"):
            message += f" If you have installed {package}, upgrade it."
        raise ReadOnlyError(message)

    # The launch

    @property
    def config(self) -> Config:
        """The validated `run`, `train` and `eval` sections. `config.to_dict()` has all the YAML."""
        return self._config

    @property
    def maths(self) -> Mapping[str, Any]:
        """What a resume refuses to change, by dotted key: the options that shape the weights and
        are not at their defaults, and the size of the data. The run's length is not among them. It
        is whole from `on_train_start` on, and empty if no plugin stores checkpoints."""
        return MappingProxyType(self._setup.maths)

    @property
    def dir(self) -> Path:
        """The run folder. A plugin writes in a subfolder of its own."""
        return self._setup.dir

    def holds_dir(self) -> bool:
        """False once `dir` has been moved, deleted or taken by another job: write nothing then.

        It reads one small file, and any thread may call it. Core ends the launch at its next row.
        """
        return self._setup.holds_dir()

    @property
    def device(self) -> torch.device:
        """Where the model and the batches are."""
        return self._setup.device

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._topology.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._topology.size

    @property
    def plugins(self) -> Mapping[str, object]:
        """The instances by name, in the order of their events. The task's name is "task"."""
        return self._plugins

    @property
    def hook(self) -> Hooks:
        """Fires a hook, filling in `run`: `run.hook.on_media(name=..., kind=..., value=...)`."""
        if (hooks := self._hooks.get("bound")) is None:
            hooks = self._hooks["bound"] = self._registry.bind(self)
        return hooks

    @property
    def model(self) -> nn.Module:
        """The module that `build_model` returned, with no wrapper around it."""
        if self._setup.model is None:
            raise AttributeError("run.model is not built yet. Use it from on_train_start on.")
        return self._setup.model

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The optimizers, once they are built. During a named update, only that update's."""
        name = self._activity.update
        return self._setup.named.get(name, ()) if name else self._setup.optimizers

    @property
    def ending(self) -> Ending | None:
        """Why the launch has ended, for `on_run_end`, and None before: "finished", "stopped" (by
        `stop`), "paused" (by `pause`), "signalled", "failed", "already_finished" (so that there
        was nothing to train) or "evaluated" (it was not meant to train)."""
        return self._activity.ending

    @property
    def finished(self) -> bool:
        """Whether `ending` is "finished", "stopped" or "already_finished"."""
        return self.ending in ("finished", "stopped", "already_finished")

    # The position

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._position.step

    @property
    def total_steps(self) -> int | None:
        """The steps that the run will have, or None if the data's length is needed and unknown.

        With `train.tokens` it is an estimate from the steps so far, so there is none before the
        first. It is exact at the last step's `on_step_end`.
        """
        return self._position.total_steps

    @property
    def epoch(self) -> int:
        """The number of epochs done, which is also the number of the current one, from 0."""
        return self._position.epoch

    @property
    def split(self) -> str:
        """The split being evaluated, else "train"."""
        return self._activity.split

    @property
    def batch_indices(self) -> Sequence[int] | None:
        """The dataset indices of the current batch, or None for a stream or a loader."""
        return self._activity.batch_indices

    @property
    def batch_seed(self) -> int:
        """The seed of Python, NumPy (its low 32 bits) and torch in that batch's `compute_loss`."""
        return self._activity.batch_seed

    @property
    def data_wait(self) -> float:
        """The seconds that this rank has waited for training batches, in this launch."""
        return self._activity.data_wait

    # Updates

    def update(self, name: str | None = None) -> float | None:
        """From `train_step`: trains the optimizer of that name on the step's batches.

        It does for that optimizer all that a step does by default, from the forward passes to
        `optimizer_step`, and drops any gradient that lands on another's parameters. With no name,
        all optimizers step together. Every rank must make the same calls. It returns the mean
        loss, which is the same on all ranks, or None if no sample had any weight.
        """
        self._refuse_observer("call run.update")
        return self._train_step("update").update(name)

    def recompute(self) -> float:
        """From `optimizer_step`: replaces the gradient by that at the current weights.

        It uses the same batches and draws, fires no event, and changes no buffer or metric. The
        gradient is reduced, unscaled and clipped. It returns the loss. Every rank must call it.
        """
        self._refuse_observer("call run.recompute")
        return self._train_step("recompute").recompute()

    def backward(self, loss: Tensor | Mean) -> None:
        """From `compute_loss`, in manual optimization: adds the gradient of `loss` to `.grad`.

        It is the gradient of the weighted mean over all ranks, with no fp16 scale left in it. Every
        rank must make the same calls. The task clears the gradients.
        """
        self._refuse_observer("call run.backward")
        self._train_step("backward").backward(loss)

    def apply_gradients(self, name: str | None = None) -> bool:
        """From `compute_loss`, in manual optimization: steps the optimizer of that name, or all.

        `on_gradients`, the non-finite check, clipping and `optimizer_step` follow, as in any
        update. It returns False if the update was skipped. It leaves the gradients in place.
        """
        self._refuse_observer("call run.apply_gradients")
        return self._train_step("apply_gradients").apply_gradients(name)

    def _train_step(self, call: str) -> TrainStep:
        if self._setup.train_step is None:
            raise RuntimeError(f"run.{call} can be called only in a training step.")
        return self._setup.train_step

    @property
    def loss(self) -> float | None:
        """The latest update's mean loss over all ranks, from `on_gradients` on. It is None for a
        weight of zero."""
        return self._setup.update.loss

    @property
    def loss_scale(self) -> float:
        """What fp16 multiplied that loss by. Above 1, a non-finite gradient is only an overflow."""
        return self._setup.update.loss_scale

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest gradient, before clipping."""
        return self._setup.update.grad_norm

    @property
    def updated(self) -> bool:
        """Whether the latest update was applied. From `on_step_end` on: whether any of the step's
        updates was."""
        return self._setup.update.applied

    # Metrics

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each metric that has been logged."""
        return dict(self._rows.latest)

    @property
    def counters(self) -> Mapping[str, float]:
        """The totals of `count`, and core's `samples` and `skipped_steps`.

        On one rank they are up to date, so looking reads any counted tensors from the device. On
        several, they are the whole job's as of the last row.
        """
        return self._metrics.counted()

    @property
    def collected(self) -> Mapping[str, Any]:
        """What `collect` gathered, on the CPU. For `derive_metrics` and `on_eval_end`."""
        return self._metrics.collected

    @never_compiled
    def log(self, name: str, value: Tensor | Mean | float) -> None:
        """Adds to the next row, averaged since the last one. It reads nothing from the device.

        A value that is not a `Mean` has the weight 1. In an evaluation it joins the split's
        metrics, as `val/NAME`.
        """
        plugin = self._guards.current
        source = "run.log" if plugin is None else f"run.log in '{plugin.name}'"
        if not self._guards.serves_observer():
            self._metrics.log(name, as_mean(name, value, 1.0), source)

    @never_compiled
    def count(self, name: str, n: Tensor | float) -> None:
        """Adds to a counter, logged as `count/NAME`. It is ignored in evaluation.

        Counters are summed over ranks and survive restarts. `tokens` and `flops` feed throughput.
        A step's updates go over the same samples, so a counter counts only in the first of them
        that adds to it. The exception is `flops`, which counts in all.
        """
        check_scalar(name, n)
        if name in ("samples", "skipped_steps"):
            raise ValueError(f"core counts '{name}' itself. Use another name.")
        if not self._guards.serves_observer():
            self._metrics.count(name, n)

    @never_compiled
    def collect(self, name: str, tensor: Tensor | Sequence[Any]) -> None:
        """Gathers `tensor` along its first dimension over an evaluation split and all ranks.

        Use it for a metric that is not a mean, such as AUROC. `derive_metrics` finds the result in
        `run.collected[name]`. It is ignored in training.

        It also takes a list with one item a sample, such as texts. The result is then one list in
        the data's order, as it is for tensors whose rows differ in shape from batch to batch.
        """
        if not self._guards.serves_observer():
            self._metrics.collect(name, tensor)

    # Requests

    @property
    def stop_reason(self) -> str | None:
        """What `stop` was given, if it has been called."""
        return self._requests.stop_asked

    @property
    def lr_scale(self) -> float:
        """A multiplier on the schedule, for plateau rules. It is saved with the run."""
        return self._requests.lr_scale

    @lr_scale.setter
    def lr_scale(self, value: float) -> None:
        self._refuse_observer("set run.lr_scale")
        self._requests.scale_rates(value)

    def stop(self, reason: str) -> None:
        """Every rank finishes this step, and training ends for good, with validation and test."""
        self._refuse_observer("call run.stop")
        self._requests.ask_stop(str(reason))

    def pause(self, reason: str) -> None:
        """Every rank finishes this step and saves, and the launch ends, as on a signal.

        The next launch carries on. An evaluation under way is dropped, and repeated then.
        """
        self._requests.ask_pause(str(reason))

    def request_checkpoint(self) -> None:
        """Every rank saves once this step's events have fired, if a plugin stores checkpoints."""
        self._requests.ask_save()

    def skip_update(self, reason: str) -> None:
        """From `on_gradients`: no rank applies this update. Step and schedule still advance."""
        self._refuse_observer("call run.skip_update")
        self._requests.ask_skip(str(reason))

    def _refuse_observer(self, action: str) -> None:
        plugin = self._guards.current
        if plugin is not None and plugin.observes:
            raise RuntimeError(f"'{plugin.name}' may only observe, so it cannot {action}.")

    # Other plugins and other ranks

    def find_plugin(self, cls: type[T]) -> T | None:
        """Returns the first plugin that is a `cls`, whatever the YAML calls it, or None.

        A plugin that cannot do without it also says `required_plugins: ClassVar = (cls,)`, and a
        config that lacks it is then refused when it is loaded.
        """
        if not isinstance(cls, type):
            raise TypeError("run.find_plugin takes a class. For a name, use run.plugins.get(name).")
        return next((each for each in self._plugins.values() if isinstance(each, cls)), None)

    def all_reduce(self, value: Number, op: Literal["sum", "min", "max"] = "sum") -> Number:
        """Returns a number or a tensor combined over all ranks, element by element.

        Every rank must make the call, as with `all_gather` and `broadcast`. To prevent a hang, all
        three raise wherever some rank might not make it, even in a job with one rank: in a batch's
        hooks, `on_media` and the events that report on a save or an upload, after a failure, and
        in another thread.
        """
        result: Number = self._collectives.all_reduce(value, op)
        return result

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's `value`, in the order of the ranks. It must pickle."""
        return self._collectives.all_gather(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        """Returns the `value` of the rank `source`. It must pickle."""
        result: T = self._collectives.broadcast(value, source)
        return result
