"""`hookloop train --smoke`: a job from its first step to its test, cut down to seconds."""

import copy
import gc
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import attrs

import hookloop
from hookloop import Run, hookimpl
from hookloop._cli.model_summary import model_summary
from hookloop._config.schema import Config
from hookloop._launch.recipe import load_recipe
from hookloop._plugins.registry import Registry

logger = logging.getLogger("hookloop")

FOLDER_VARIABLE = "HOOKLOOP_SMOKE"
"""It tells the ranks where the run is, and tells users' code that this is only a smoke test."""

_PAUSE_STEP, _LAST_STEP = 2, 4
_MOST_STEPS = 20
"""The test goes on for so long while an optimizer, such as a GAN's generator, has had no turn."""
_LEAST_SAMPLES = 64
"""A metric such as AUROC fails on a handful of samples that happen to be of one class."""


@contextmanager
def smoke_environment() -> Iterator[None]:
    """Makes the temporary folder, and switches off the clients that obey a variable."""
    with tempfile.TemporaryDirectory(prefix="hookloop-smoke-") as folder:
        settings = {FOLDER_VARIABLE: folder, "OTEL_SDK_DISABLED": "true", "WANDB_MODE": "disabled"}
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)


@attrs.frozen(kw_only=True)
class SmokeTest:
    """Owns the cut-down config of a job, and launches it twice: to a pause, and to its end."""

    config: Config
    _source: str
    _overrides: Sequence[str]
    _left_out: Sequence[str]
    _saves: bool
    """Whether the real job saves checkpoints. If not, state that cannot be saved is no fault."""
    _keeps_storage: bool

    @classmethod
    def of(cls, source: str, overrides: Sequence[str]) -> "SmokeTest":
        folder = json.dumps(os.path.join(os.environ[FOLDER_VARIABLE], "run"), ensure_ascii=False)
        overrides = [*overrides, f"run.dir={folder}"]
        recipe = load_recipe(source, overrides)
        left_out = _may_send(recipe.registry)
        storing = {each.plugin_name for each in _storing(recipe.registry, "save_checkpoint")}
        return cls(
            config=recipe.config,
            source=source,
            overrides=[
                *overrides,
                *_shortened(recipe.config),
                *(f"plugins.{name}=false" for name in left_out),
            ],
            left_out=left_out,
            saves=bool(storing),
            keeps_storage=bool(storing - {*left_out}),
        )

    def run(self) -> None:
        driver = _Driver(pauses=self._saves)
        plugins: dict[str, object] = {"smoke": driver}
        if self._saves and not self._keeps_storage:
            plugins["smoke-storage"] = _MemoryStorage()
        if self._saves:
            hookloop.train(self._source, overrides=self._overrides, plugins=plugins)
            gc.collect()  # The device may have no room for two models.
        run = hookloop.train(self._source, overrides=self._overrides, plugins=plugins)
        if not run.finished:
            raise hookloop.ConfigError(
                f"the smoke test ended early, because a plugin paused it at step {run.step}. "
                "Switch that plugin's limit off with an override."
            )
        if run.rank == 0:
            print(*self._outcome(run, driver), sep="\n", flush=True)

    def _outcome(self, run: Run, driver: "_Driver") -> Iterator[str]:
        splits = driver.splits
        done = [f"{run.step} steps", *(["a save and a resume"] if self._saves else [])]
        scored = f"a little of {', '.join(splits)}" if splits else "no validation or test data"
        yield f"The smoke test passed: {', '.join(done)}, and {scored}."
        if untried := driver.untried():
            yield f"{untried} of the optimizers had no update in those steps, and so no test."
        if not self._saves:
            yield "No plugin saves checkpoints, so this job could not be resumed."
        if self._left_out:
            yield f"Left out, so that nothing is sent anywhere: {', '.join(self._left_out)}."


def _shortened(config: Config) -> Iterator[str]:
    """The run's length stays, so that the schedule and all checks against it are the real ones."""
    train, evaluation = config.train, config.eval
    micro_size = None if train.micro_batch_size == "auto" else train.micro_batch_size
    samples = max(_LEAST_SAMPLES, evaluation.batch_size or micro_size or train.batch_size)
    yield f"eval.max_samples={min(samples, evaluation.max_samples or samples)}"
    yield f"eval.max_test_samples={min(samples, evaluation.max_test_samples or samples)}"
    yield "train.log_every=1"
    if evaluation.every is not None:
        yield "eval.every=1"


def _storing(registry: Registry, *hooks: str) -> list[Any]:
    return [impl for hook in hooks for impl in registry.order(hook) if not impl.wrapper]


def _may_send(registry: Registry) -> list[str]:
    """The observers and stores of checkpoints that do not say `joins_smoke_test`."""
    stores = {each.plugin_name for each in _storing(registry, "save_checkpoint", "load_checkpoint")}
    doubtful = [
        plugin
        for plugin in registry.plugins
        if plugin.name != "task"
        and (plugin.observes or plugin.name in stores)
        and getattr(plugin.instance, "joins_smoke_test", False) is not True
    ]
    required = tuple(
        cls
        for plugin in registry.plugins
        if plugin not in doubtful
        for cls in getattr(type(plugin.instance), "required_plugins", ())
    )
    return [plugin.name for plugin in doubtful if not isinstance(plugin.instance, required)]


@attrs.define(eq=False)
class _Driver:
    """Pauses and stops the run, and owns the record of what both launches have covered."""

    pauses: bool
    splits: list[str] = attrs.field(factory=list)
    _has_ended_epoch: bool = False
    _optimizers: Sequence[object] = ()
    _tried: set[int] = attrs.field(factory=set)
    """The places of the optimizers that have had an update on this rank."""

    def untried(self) -> int:
        return len(self._optimizers) - len(self._tried)

    @hookimpl
    def on_step_start(self, run: Run) -> None:
        self._optimizers = run.optimizers

    @hookimpl
    def on_batch_end(self, run: Run) -> None:
        self._tried.update(map(self._optimizers.index, run.optimizers))

    @hookimpl
    def on_run_end(self) -> None:
        """Only their number is kept, so that the next launch has their memory."""
        self._optimizers = [None] * len(self._optimizers)

    @hookimpl
    def on_step_end(self, run: Run) -> None:
        if run.step == 1 and run.rank == 0:  # Lazy modules and optimizer states exist by now.
            print(*model_summary(run.model, run.optimizers), sep="\n", flush=True)
        if run.step >= (_MOST_STEPS if self.untried() else _LAST_STEP):
            run.stop("the smoke test is over")
        elif self.pauses and run.step >= min(_PAUSE_STEP, (run.total_steps or _LAST_STEP) - 1):
            self.pauses = False
            run.pause("the smoke test resumes from here")

    @hookimpl
    def on_eval_end(self, split: str) -> None:
        if split not in self.splits:
            self.splits.append(split)

    @hookimpl
    def on_epoch_end(self) -> None:
        self._has_ended_epoch = True

    @hookimpl(tryfirst=True)
    def on_train_end(self, run: Run) -> None:
        """A real job first ends an epoch after hours, too."""
        if not self._has_ended_epoch:
            run.hook.on_epoch_end()


@attrs.define(eq=False)
class _MemoryStorage:
    """Owns the checkpoint, in the place of a storage plugin that has been left out."""

    observer: ClassVar[bool] = True
    keeps_final_weights: ClassVar[bool] = True

    _state: Mapping[str, Any] | None = None

    @hookimpl
    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        if self._state is None:  # Only the first is resumed from.
            self._state = copy.deepcopy(state)

    @hookimpl
    def load_checkpoint(self) -> Mapping[str, Any] | None:
        return self._state
