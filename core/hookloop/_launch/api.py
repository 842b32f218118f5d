"""The entry points for Python programs."""

import atexit
import json
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from hookloop._distributed.siblings import join_siblings
from hookloop._launch.launch import Launch
from hookloop._launch.messages import messages_shown
from hookloop._launch.purpose import EVALUATE, PREDICT
from hookloop._launch.recipe import load_recipe
from hookloop._launch.sandbox import Sandbox
from hookloop._launch.warning_log import warnings_kept
from hookloop._loop.run import Run


def train(
    config: str | PathLike[str] | Mapping[str, Any],
    *,
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    overrides: Sequence[str] = (),
    accept_changes: bool = False,
) -> Run:
    """Trains as `hookloop train` does, and returns the finished run.

    `config` is the path of a YAML file or of a run folder, or a mapping like the file. `overrides`
    are as on the command line. `task` is an instance that takes the place of the config's task.
    `plugins` are instances that run after the config's, each named by its key in a mapping or else
    after its class. `accept_changes` resumes even if a setting that affects the weights has
    changed.

    A mistake in the config raises `ConfigError`. After a signal has paused the run, Ctrl-C raises
    `KeyboardInterrupt` and the others `SystemExit`.
    """
    with messages_shown(), warnings_kept() as warnings:
        recipe = load_recipe(config, overrides, task, plugins)
        join_siblings(recipe.config.run.dir)
        return Launch(recipe).train(warnings, accept_changes=accept_changes)


def evaluate(
    config: str | PathLike[str] | Mapping[str, Any],
    state: Mapping[str, Any],
    *,
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    overrides: Sequence[str] = (),
) -> dict[str, float]:
    """Returns the validation and test metrics of `state`, and trains nothing.

    `state` is a checkpoint, as its storage plugin loads it, or `{"model": state_dict}`. Plugins get
    a temporary `run.dir`, so the run itself may still be going. It needs no run length.
    The task is still asked for training data and an optimizer, on which its state may depend, but
    it may have neither. The rest is as for `train`.
    """
    with messages_shown(), _temporary_run_dir() as folder:
        recipe = load_recipe(config, [*overrides, folder], task, plugins, EVALUATE)
        return Launch(recipe).evaluate(state)


def predict(
    config: str | PathLike[str] | Mapping[str, Any],
    state: Mapping[str, Any],
    *,
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    overrides: Sequence[str] = (),
) -> Generator[Any, None, None]:
    """Yields what `predict_batch` makes of each sample of the "predict" split, in its order.

    The work is done as the items are read, a few batches at a time. Tensors are on the CPU, and
    where `predict_batch` returns a mapping, each item is a dict. Every rank gets every item, and
    must read as many as the others. Closing or dropping the iterator ends the launch. The
    arguments are as for `evaluate`.
    """
    with _temporary_run_dir() as folder:
        with messages_shown():
            recipe = load_recipe(config, [*overrides, folder], task, plugins, PREDICT)
            rounds = Launch(recipe).predict(state)
            items = next(rounds, None)
        # An iterator that outlives the program must end while threads and the process group live.
        atexit.register(rounds.close)
        try:
            while items is not None:
                yield from items
                with messages_shown():
                    items = next(rounds, None)
        finally:
            atexit.unregister(rounds.close)
            rounds.close()


@contextmanager
def sandbox(
    config: str | PathLike[str] | Mapping[str, Any],
    *,
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    overrides: Sequence[str] = (),
) -> Iterator[Sandbox]:
    """Builds a run in a temporary folder, and lets the caller repeat forward passes in it.

    It is for tools such as `hookloop replay`: `with hookloop.sandbox(config) as box`. Hooks fire
    up to `on_train_start` on entering, with no checkpoint loaded, and `on_run_end` on leaving.
    It runs in one process. The arguments are as for `train`.
    """
    with messages_shown(), _temporary_run_dir() as folder:
        recipe = load_recipe(config, [*overrides, folder], task, plugins)
        with Launch(recipe).sandbox() as box:
            yield box


@contextmanager
def _temporary_run_dir() -> Iterator[str]:
    """Yields the override that puts a run in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        yield f"run.dir={json.dumps(scratch, ensure_ascii=False)}"
