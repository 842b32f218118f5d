"""`hookloop verify-resume`: does the user's own job come out the same when it is interrupted?"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs

from hookloop import ConfigError
from hookloop.kit import printable

if TYPE_CHECKING:
    from hookloop_checkpoint._probe import Trace

# One launch is a new interpreter. Unlike a fork it hashes strings, and so orders a set, anew.
_FRESH_START = "spawn"

# Within one step, what is likelier to be a cause comes before what is likelier to be an effect.
_PARTS = {
    "rank.plugins.": "a plugin's state",
    "rank.": "the data position",
    "metrics.": "metrics.jsonl",
    "model.": "the model",
    "optimizers.": "the optimizer",
    "": "the loop's state",
}


def verify_resume(argv: list[str]) -> int:
    """Run a job straight through and with stops, and name the first thing that differs."""
    parser = argparse.ArgumentParser("hookloop verify-resume", description=verify_resume.__doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in eval.every=5"
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, default=20,
        help="compare the first N steps, on the whole job's schedule (default: 20)",
    )  # fmt: skip
    parser.add_argument(
        "--stop", metavar="STEP", type=int, action="append",
        help="stop after this step; may be repeated (default: the first, the middle one, "
        "the first epoch's last, and either side of the first validation)",
    )  # fmt: skip
    args = parser.parse_intermixed_args(argv)
    if args.steps < 2:
        parser.error("--steps must be 2 or more, to leave a step after a stop.")

    from hookloop_checkpoint._probe import LaunchError

    # Once here, and not in each fork. None of the user's modules is ever imported here.
    for module in ("torch._dynamo", "hookloop_checkpoint._plugin"):
        importlib.import_module(module)
    try:
        return _verify(_Job(args.config, args.overrides, args.steps), args.stop)
    except LaunchError as error:
        print(error, file=sys.stderr)
        return 1


@attrs.frozen
class _Job:
    """Owns what is run again and again: the user's config, and how many steps of it."""

    config: str
    overrides: list[str]
    steps: int

    def trace(self, stops: Iterable[int] = (), *, start: str = "fork") -> Trace:
        from hookloop_checkpoint._probe import trace

        stops = [stop for stop in stops if stop < self.steps]
        return trace(self.config, self.overrides, self.steps, stops, start=start)


def _verify(job: _Job, chosen: list[int] | None) -> int:
    print(f"Running up to {job.steps} steps straight through.", flush=True)
    straight = job.trace(start=_FRESH_START)
    last = max(straight.steps)
    if chosen and not all(1 <= stop < last for stop in chosen):
        raise ConfigError(f"--stop must be from 1 to {last - 1}, to leave a step after it.")
    usual = [1, last // 2, *straight.epoch_ends[:1]]
    for step in straight.validations[:1]:
        usual += [step, step + 1]  # a stop comes before its own step's validation
    stops = sorted({stop for stop in chosen or usual if 1 <= stop < last})
    if not stops:
        raise ConfigError("the job has one step, so there is nowhere to stop. Make it longer.")
    print(f"Running again, with a stop after step {', '.join(map(str, stops))}.", flush=True)
    stopped = job.trace(stops)

    ignored: set[str] = set()
    if _differences(straight, stopped):
        print("They differ. Running straight through once more, as a control.", flush=True)
        control = job.trace()
        unsteady = {path for found in _differences(straight, control).values() for path in found}
        if any(path.startswith(("model.", "optimizers.")) for path in unsteady):
            print("FAILED: two runs differ even without a stop.")
            _show(straight, control, (), "again")
            print(
                "Look for an unseeded generator, the order of a set, or a GPU kernel that varies."
            )
            return 1
        ignored = unsteady
        for path in sorted(ignored):
            print(f"Not compared, as it varies even without a stop: {_spell(path)}")
    if found := _differences(straight, stopped, ignored):
        print("FAILED: the resumed run differs.")
        _show(straight, stopped, ignored, "resumed")
        _blame(attrs.evolve(job, steps=min(found) + 1), straight.plugins, stops, ignored)
        return 1

    print(f"OK: weights, optimizers, metrics and plugin state match bit for bit in {last} steps.")
    if not straight.finished:
        for event, steps in (
            ("validation", straight.validations),
            ("epoch's end", straight.epoch_ends),
        ):
            if not steps or steps[0] >= stops[-1]:
                print(f"No {event} came before a stop. To cover one, raise --steps.")
    return 0


def _differences(
    first: Trace, second: Trace, ignored: Collection[str] = ()
) -> dict[int, dict[str, tuple[object, object]]]:
    """For each step at which the runs differ: the paths that do, with both values."""
    from hookloop.testing import differences

    found = {}
    for step in sorted({*first.steps, *second.steps}):
        at_step = differences(first.steps.get(step, {}), second.steps.get(step, {}))
        if kept := {path: values for path, values in at_step.items() if path not in ignored}:
            found[step] = kept
    return found


def _show(first: Trace, second: Trace, ignored: Collection[str], label: str) -> None:
    step, left = next(iter(_differences(first, second, ignored).items()))
    print(f"The first differences are at step {step}:")
    for prefix, part in _PARTS.items():
        inside = [(path, left.pop(path)) for path in list(left) if path.startswith(prefix)]
        if inside:
            path, values = inside[0]
            a, b = (printable(f"{value!s:.60}") for value in values)
            more = f" (and {len(inside) - 1} more)" if inside[1:] else ""
            name = _spell(path.removeprefix(prefix))
            print(f"  {part}: {name} is {a} straight, {b} {label}{more}")


def _spell(path: str) -> str:
    """Leaves out the keys with which a checkpoint marks a value's type."""
    return printable(".".join(key for key in path.split(".") if not key.startswith("$")))


def _blame(job: _Job, plugins: list[str], stops: list[int], ignored: Collection[str]) -> None:
    """State that was never saved cannot be compared, but its owner can be found by elimination."""
    from hookloop_checkpoint._probe import LaunchError

    fix = "See that its state_dict and load_state_dict cover all that it remembers."
    for name in plugins:
        if name != "checkpoint":
            without = attrs.evolve(job, overrides=[*job.overrides, f"plugins.{name}=false"])
            with suppress(LaunchError, ConfigError):  # the job may need this plugin
                if not _differences(without.trace(), without.trace(stops), ignored):
                    print(f"Without the plugin '{name}' they agree up to there. {fix}")
                    return
    print(f"No one plugin accounts for it. Look at the task, with its model and data. {fix}")
