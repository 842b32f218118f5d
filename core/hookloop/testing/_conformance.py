"""`check_plugin`: what hookloop's promises ask of every plugin and task."""

import functools
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import attrs
import yaml
from torch.nn.modules.batchnorm import _BatchNorm

from hookloop import ConfigError
from hookloop._config.layers import load_tree
from hookloop._config.options import option_fields
from hookloop._config.problems import Problems
from hookloop._config.writer import to_yaml
from hookloop._launch.recipe import load_recipe
from hookloop._plugins.checks import TASK_HOOKS
from hookloop._plugins.locate import locate
from hookloop._plugins.markers import does_work
from hookloop._plugins.plugin import Plugin
from hookloop.testing._comparison import differences
from hookloop.testing._leftovers import held, left_since
from hookloop.testing._loss_forms import check_loss_forms
from hookloop.testing._processes import on_ranks
from hookloop.testing._stand_in.device import Like, stand_in_device
from hookloop.testing._stand_in.memory import NAME
from hookloop.testing._trial import InjectedError, Probe, TouchyTask, Trial

_FAILURES = ("on_run_start", "build_model", "compute_loss", "optimizer_step", "a validation")
_STAND_IN_SECONDS = 600.0
"""Each of its operations goes through Python, so a task can take many times as long."""


def check_plugin(
    use: type | str,
    options: Mapping[str, Any] | None = None,
    *,
    overrides: Sequence[str] = (),
    ranks: int = 1,
    varies: Collection[str] = (),
    stand_in: Like | None = None,
) -> None:
    """Tries a plugin or a task in small runs, and raises `AssertionError` at its first fault.

    `use` is the class, or what a config would call it. The runs have 12 steps, on the CPU, with a
    validation every 2 and an epoch of 3, so choose `options` that make it act within those.
    `overrides` change the runs, as on the command line. With more `ranks` than one, resuming and
    observing are tried on that many as well, with unequal numbers of batches. `varies` has patterns
    for what may differ after a resume, such as times, spelt as in the error. Metrics under `perf/`
    always may. With `stand_in`, resuming and observing are also tried on
    `stand_in_device(like=stand_in)`, which shows mistakes that the CPU lets pass.
    """
    if stand_in not in (None, *get_args(Like)):
        raise ValueError(f"stand_in must be 'cuda', 'mps' or None, not {stand_in!r}.")
    overrides, varies = ([x] if isinstance(x, str) else list(x) for x in (overrides, varies))
    with tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        try:
            name, declared = _declare(use, options or {})
            trial = Trial(name, _config(declared), overrides, Path(scratch, "one"))
            _check_options(trial)
        except ConfigError as error:
            raise AssertionError(f"it does not load:\n{error}") from error
        straight = _check_runs(trial, varies)
        _check_failures(trial, straight)
        if _has_our_task(trial):
            check_loss_forms(trial, straight)
        if ranks != 1:
            _check_ranks(trial, straight, ranks, varies)
        if stand_in is not None:
            _check_on_stand_in(trial, stand_in, ranks, varies)


def _declare(use: type | str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name in the config, and the sections that declare it."""
    found = locate(load_tree({"use": use}, (), Problems()).child("use"))
    section = {"use": found.target if found.entry_point else use, **options}  # look it up once
    if all(does_work(found.target, hook) for hook in TASK_HOOKS):
        return "task", {"task": section}
    name = re.findall(r"[\w-]+", use if isinstance(use, str) else repr(use))[-1]
    return name, {"plugins": {name: section}}


def _config(declared: Mapping[str, Any]) -> dict[str, Any]:
    batches = {"batch_size": 8, "micro_batch_size": 4}
    return {
        "task": {"use": TouchyTask, "samples": 20, "test_samples": 3, "dropout": 0.1},
        # A hang among ranks ends with the watchdog's stacks, before `on_ranks` kills them.
        "train": {"steps": 12, "device": "cpu", "log_every": 1, "timeout": 60, **batches},
        "eval": {"every": 2},
        "optimizer": {"lr": 0.01},
        **declared,
    }


def _plugin(trial: Trial) -> Plugin:
    return next(each for each in trial.recipe.registry.plugins if each.name == trial.name)


def _check_options(trial: Trial) -> None:
    """A run's config.yaml must give the plugin the options that it had."""

    def section(config: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = (config if trial.name == "task" else config["plugins"])[trial.name]
        return found

    written = section(trial.recipe.config.to_dict())
    for name, field in option_fields(type(_plugin(trial).instance)).items():
        if field.name.startswith("_"):
            raise AssertionError(
                f"{field.name} is private, and yet the option '{name}'. Declare what the plugin "
                "remembers with attrs.field(init=False)."
            )
        if name not in written and field.converter is None:
            raise AssertionError(
                f"config.yaml cannot hold the option '{name}'. Options are numbers, text, flags, "
                "paths, choices, attrs classes, and lists and mappings of those."
            )
    again = yaml.safe_load(to_yaml(written)) | {"use": section(trial.config)["use"]}
    declared = {"task": again} if trial.name == "task" else {"plugins": {trial.name: again}}
    load_recipe(trial.config | declared, trial.overrides)


def _has_our_task(trial: Trial) -> bool:
    return any(isinstance(each.instance, TouchyTask) for each in trial.recipe.registry.plugins)


def _check_ranks(trial: Trial, straight: Probe, ranks: int, varies: Collection[str]) -> None:
    # One sample over an equal share gives rank 0 one batch more than the others, of that sample
    # alone. Batch norm would refuse it, so a user's model that has some gets equal shares.
    has_batch_norm = any(isinstance(each, _BatchNorm) for each in straight.run.model.modules())
    unequal = _has_our_task(trial) or not has_batch_norm
    batch_size = 8 * ranks + (1 if unequal else 0)
    config = trial.config | {"train": trial.config["train"] | {"batch_size": batch_size}}
    if trial.name != "task":  # only rank 0 has a batch in an epoch's last step, and in the test
        sizes = {"samples": 2 * batch_size + 1, "val_samples": 4 * ranks + 1, "test_samples": 1}
        config["task"] = config["task"] | sizes
    trial = Trial(trial.name, config, trial.overrides, trial.folder.with_name("several"))
    try:
        on_ranks(ranks, functools.partial(_check_on_a_rank, trial, varies))
    except AssertionError as error:
        if not unequal:
            raise
        raise AssertionError(
            f"{error}\nIt passes on one rank, and fails on {ranks}. These have unequal numbers of "
            "batches, and a rank may have none in a step or an evaluation. Communicate only in "
            "hooks that fire once a step or once an evaluation, and allow for no batch."
        ) from None


def _check_on_a_rank(trial: Trial, varies: Collection[str], like: Like | None = None) -> None:
    if like is not None:
        stand_in_device(like)
    _check_runs(trial, varies)  # whose result would not pickle


def _check_on_stand_in(trial: Trial, like: Like, ranks: int, varies: Collection[str]) -> None:
    """torch cannot forget a device, so even a single rank gets a process of its own."""
    overrides = [*trial.overrides, f"train.device={NAME}"]
    for count in dict.fromkeys([1, ranks]):
        moved = Trial(trial.name, trial.config, overrides, trial.folder.with_name(f"{like}{count}"))
        check = functools.partial(_check_on_a_rank, moved, varies, like)
        try:
            on_ranks(count, check, timeout=_STAND_IN_SECONDS)
        except AssertionError as error:
            wide = " Ask kit.widest_float(run.device) for a wide type." if like == "mps" else ""
            raise AssertionError(
                f"{error}\nIt passes on the CPU, and fails on a device that is like '{like}'. Make "
                "tensors on run.device, move there what load_state_dict is given, and call .cpu() "
                f"before NumPy gets one.{wide}"
            ) from None


def _check_runs(trial: Trial, varies: Collection[str]) -> Probe:
    """Returns the probe of the run that went straight through."""
    # What a library starts on its first use stays, so this launch is not searched for leftovers.
    straight = trial.launch("straight", Probe())
    if trial.name != "task" and _plugin(trial).observes:
        off = attrs.evolve(trial, overrides=[*trial.overrides, f"plugins.{trial.name}=false"])
        without = off.launch("without", Probe())
        if found := _difference(without.weights, straight.weights, "without it", "with it"):
            raise AssertionError(
                f"it is an observer, and yet changes the weights: {found}. Leave the model, its "
                "gradients, the batch and the random generators alone, or remove `observer`."
            )

    steps = straight.run.step
    pauses = sorted({1, steps // 3, steps // 2, steps * 3 // 4} & set(range(1, steps)))
    for _ in range(len(pauses) + 1):
        with _leaving_nothing("a launch", alone=straight.run.world_size == 1):
            resumed = trial.launch("resumed", Probe(pause_at=pauses))
        if resumed.run.finished:
            break
    expected = trial.result(straight)
    if found := _difference(expected, trial.result(resumed), "straight", "resumed", varies):
        hint = "If that is a time, or counts launches, add it to `varies`."
        if straight.run.world_size == 1:  # the other ranks may have found no difference
            control = trial.result(trial.launch("control", Probe()))
            if unsteady := _difference(expected, control, "in one", "in the other", varies):
                raise AssertionError(
                    f"two runs of one config differ: {unsteady}. Keep nothing in a class or a "
                    f"module, and seed any generator of its own from run.config.run.seed. {hint}"
                )
        raise AssertionError(
            f"a run that is resumed after the steps {pauses} differs: {found}. See that "
            f"state_dict and load_state_dict cover all that it remembers, and that on_train_start, "
            f"which follows the load, resets none of it. {hint}"
        )
    return straight


def _check_failures(trial: Trial, straight: Probe) -> None:
    for index, place in enumerate(_FAILURES):
        probe = Probe(fail_in=place, fail_from=straight.run.step // 2 if index > 1 else 0)
        event = f"a failure in {place}"
        with _leaving_nothing(event):
            try:
                trial.launch(f"failed-{index}", probe)
            except InjectedError:
                pass
            except Exception as error:
                raise AssertionError(f"it turns {event} into {error!r}. Let it pass.") from error
            else:
                if probe.has_failed:
                    raise AssertionError(f"it swallows {event}. Let it pass.")
        for failure in probe.clean_up_errors:
            raise AssertionError(
                f"its clean-up raises {failure!r} after {event}. on_error and on_run_end come "
                "even where on_run_start has not."
            ) from failure
        if place == "a validation" and probe.has_failed and probe.weights_at_error != probe.weights:
            raise AssertionError(f"{event} leaves other weights in the model. Use try and finally.")
        if place == "compute_loss":
            relaunched = trial.launch(f"failed-{index}", Probe())
            if found := _difference(straight.weights, relaunched.weights, "straight", "resumed"):
                raise AssertionError(f"a run that is resumed after {event} differs: {found}.")


@contextmanager
def _leaving_nothing(event: str, *, alone: bool = True) -> Iterator[None]:
    before = held()
    yield
    if alone and (left := left_since(before)):  # among ranks, connections come and go
        raise AssertionError(f"{event} leaves {' and '.join(left)}. Clean up in on_run_end.")


def _difference(
    one: Mapping[str, Any],
    other: Mapping[str, Any],
    in_one: str,
    in_other: str,
    ignored: Collection[str] = (),
) -> str | None:
    """The first difference between two snapshots, in words."""
    for path, (first, second) in differences(one, other, ignored).items():
        return f"{path} is {first!s:.60} {in_one}, and {second!s:.60} {in_other}"
    return None
