"""A small run around the plugin under test, which can be paused, made to fail, and compared."""

import copy
import functools
import json
from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs
from torch import Tensor, nn

from hookloop import Mean, Run, hookimpl
from hookloop._launch.launch import Launch
from hookloop._launch.messages import messages_shown
from hookloop._launch.recipe import Recipe, load_recipe
from hookloop._launch.warning_log import warnings_kept
from hookloop.kit import read_metrics
from hookloop.testing._comparison import snapshot
from hookloop.testing._task import TinyTask

_Wrapper = Generator[None, Any, Any]

EXTRA_ENTRY = "extra"
"""The name of the entry beside "loss", where the loss is a mapping."""


class InjectedError(Exception):
    """The failure that `check_plugin` causes."""


class _LenientBatchNorm(nn.BatchNorm1d):
    """Owns running statistics as its base does, and also takes a batch of one sample."""

    def forward(self, input: Tensor) -> Tensor:
        return (
            super().forward(input.repeat(2, 1))[:1] if len(input) == 1 else super().forward(input)
        )


@attrs.define
class TouchyTask(TinyTask):
    """Owns the model, data and loss that a plugin is tried on.

    The model has batch norm, so that a stray forward pass shows in the weights.
    """

    loss_form: Literal["tensor", "Mean", "mapping"] = "tensor"
    """What `compute_loss` returns. All three forms train alike."""

    @hookimpl
    def build_model(self) -> nn.Module:
        return nn.Sequential(_LenientBatchNorm(4), super().build_model())

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: list[Tensor]) -> Any:
        loss = super().compute_loss(model, batch)
        if self.loss_form == "tensor":
            return loss
        mean = Mean(loss, len(batch[0]))
        return mean if self.loss_form == "Mean" else {"loss": mean, EXTRA_ENTRY: 0.0}


@attrs.define(eq=False)
class Probe:
    """Owns what the checks compare of one launch, and pauses or fails it where it is told to."""

    observer: ClassVar[bool] = True

    pause_at: Collection[int] = ()
    fail_in: str | None = None
    """A hook, or "a validation"."""
    fail_from: int = 0
    """The step."""

    run: Run = attrs.field(init=False)
    has_failed: bool = False
    clean_up_errors: Sequence[BaseException] = ()
    """What plugins raised in `on_error` and `on_run_end`."""
    state: dict[str, Any] = attrs.field(factory=dict)
    """The last state that was saved."""
    weights: dict[str, Any] = attrs.field(factory=dict)
    """As the last step left them."""
    weights_at_error: dict[str, Any] = attrs.field(factory=dict)

    def _pass(self, run: Run, place: str) -> _Wrapper:
        self.run = run
        if place == self.fail_in and run.step >= self.fail_from:
            self.has_failed = True
            raise InjectedError(f"check_plugin makes {place} fail")
        return (yield)

    # Innermost, so that the error passes through the plugin's own wrappers.

    @hookimpl(wrapper=True, trylast=True)
    def on_run_start(self, run: Run) -> _Wrapper:
        return (yield from self._pass(run, "on_run_start"))

    @hookimpl(wrapper=True, trylast=True)
    def build_model(self, run: Run) -> _Wrapper:
        return (yield from self._pass(run, "build_model"))

    @hookimpl(wrapper=True, trylast=True)
    def compute_loss(self, run: Run) -> _Wrapper:
        place = "compute_loss" if run.split == "train" else "a validation"
        return (yield from self._pass(run, place))

    @hookimpl(wrapper=True, trylast=True)
    def optimizer_step(self, run: Run) -> _Wrapper:
        return (yield from self._pass(run, "optimizer_step"))

    @hookimpl(wrapper=True, tryfirst=True)
    def on_step_end(self, run: Run) -> _Wrapper:
        yield
        self.weights = _weights(run)
        if run.step in self.pause_at:
            run.pause("check_plugin")

    @hookimpl(wrapper=True)
    def save_checkpoint(self, state: Mapping[str, Any]) -> _Wrapper:
        self.state = copy.deepcopy(dict(state))
        return (yield)

    @hookimpl
    def on_error(self, run: Run) -> None:
        if self.weights:
            self.weights_at_error = _weights(run)


@attrs.define(eq=False)
class LossReader:
    """Owns each result of `compute_loss` as core got it, after the plugins' wrappers."""

    observer: ClassVar[bool] = True

    results: list[Any] = attrs.field(factory=list)

    @hookimpl(wrapper=True, tryfirst=True)
    def compute_loss(self) -> _Wrapper:
        self.results.append((yield))
        return self.results[-1]


def _weights(run: Run) -> dict[str, Any]:
    return snapshot({"model": run.model.state_dict()})


@attrs.define(eq=False)
class Memory:
    """Owns the newest checkpoint of each run, where no plugin of the run stores one."""

    observer: ClassVar[bool] = True
    keeps_final_weights: ClassVar[bool] = True

    states: dict[Path, Mapping[str, Any]] = attrs.field(factory=dict)

    @hookimpl
    def save_checkpoint(self, run: Run, state: Mapping[str, Any]) -> None:
        if state.get("final"):
            state = {**self.states[run.dir], "final_model": state["model"]}
        self.states[run.dir] = copy.deepcopy(state)

    @hookimpl
    def load_checkpoint(self, run: Run) -> Mapping[str, Any] | None:
        return copy.deepcopy(self.states.get(run.dir))


@attrs.define(eq=False)
class Trial:
    """Owns the config that a plugin is tried with, and the folder that holds its runs."""

    name: str
    """The plugin's name in `config`."""
    config: dict[str, Any]
    overrides: Sequence[str]
    folder: Path
    _memory: Memory = attrs.field(init=False, factory=Memory)

    @functools.cached_property
    def recipe(self) -> Recipe:
        """Its instances are looked at, and never run."""
        return load_recipe(self.config, self.overrides)

    def launch(self, run: str, probe: Probe, *others: object) -> Probe:
        """One launch of the run of that name, with new instances of the task and the plugins."""
        stored = self.recipe.registry.replaces("save_checkpoint")
        folder = f"run.dir={json.dumps(str(self.folder / run), ensure_ascii=False)}"
        plugins = [probe, *others] if stored else [probe, *others, self._memory]
        recipe = load_recipe(self.config, [*self.overrides, folder], plugins=plugins)
        probe.clean_up_errors = recipe.registry.guards.clean_up_errors
        with messages_shown(), warnings_kept() as warnings:
            Launch(recipe).train(warnings, accept_changes=False)
        return probe

    def result(self, probe: Probe) -> dict[str, object]:
        """A snapshot of all that a finished run is compared by, with the most telling first."""
        state = probe.state
        return snapshot(
            {
                "state": state["rank"]["plugins"],
                "run": {"step": state["step"], "lr_scale": state["loop"]["lr_scale"]},
                "model": state["model"],
                "row": rows(probe.run) if probe.run.rank == 0 else {},
            }
        )


def rows(run: Run) -> dict[int, dict[str, float]]:
    """The metrics that a run has written, by step."""
    found: dict[int, dict[str, float]] = {}
    for row in read_metrics(run.dir):
        found.setdefault(int(row["step"]), {}).update(row)
    return found
