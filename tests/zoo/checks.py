"""Checks on one case that the YAML fixes the maths, and that the same command carries on."""

import functools
import itertools
import re
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import attrs

from hookloop.testing import on_ranks
from zoo.jobs import PlantedError, Recorder, ending, launch, stopper
from zoo.reference import BrokenPromiseError, PlainLoop, require, unequal


def check(case):
    """Raises `BrokenPromiseError` at the first thing that is wrong."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        records, endings, resumed = zip(*on_its_ranks(case, train_twice, folder), strict=True)
        check_samples(case, records, folder)
        check_against_plain_loop(case, records)
        if wrong := first_unequal(endings, resumed):
            # A third run tells which of the second's two differences is to blame.
            unbroken = on_its_ranks(case, train_with_extras, folder)
            moved = first_unequal(endings, unbroken)
            require(not moved, "recomputation, workers, validation or an observer matters", moved)
            raise BrokenPromiseError("the resumed run ends elsewhere", wrong)


def first_unequal(first, second):
    return next(filter(None, map(unequal, first, second)), None)


def on_its_ranks(case, function, folder):
    call = functools.partial(_attempt, function, case, folder)
    results = [call()] if case.ranks == 1 else on_ranks(case.ranks, call)
    for result in results:
        if isinstance(result, BrokenPromiseError):
            raise result
    return results


def _attempt(function, case, folder):
    """Returns a failure, with numbers and paths taken out of its symptom, so that it groups."""
    try:
        return function(case, folder)
    except Exception as error:
        headline = re.sub(r"'[^']*'|/\S+|\d+", "_", str(error).partition("\n")[0])
        symptom = f"{type(error).__name__}: {headline[:100]}"
        return BrokenPromiseError(symptom, "".join(traceback.format_exception(error)))


def train_twice(case, folder):
    """Once bare and recorded, and once with the extras, a stop and a resume."""
    recorder = Recorder()
    bare = ending(launch(case, folder / "bare", recorder, extras=False))
    with suppress(PlantedError):
        launch(case, folder / "stopped", stopper(case), extras=True)
    return recorder, bare, ending(launch(case, folder / "stopped", extras=True))


def train_with_extras(case, folder):
    return ending(launch(case, folder / "unbroken", extras=True))


def train_in_one_piece(case, folder):
    recorder = Recorder()
    case = attrs.evolve(case, micro_batch_size=None, ranks=1)
    launch(case, folder / "one-piece", recorder, extras=False)
    return recorder


def samples_by_step(records):
    return [
        sorted(int(id) for step in steps for batch, _ in step.batches for id in batch["id"])
        for steps in zip(*(record.steps for record in records), strict=True)
    ]


def check_samples(case, records, folder):
    """Each sample comes once an epoch, and in the same step whatever the layout."""
    steps = samples_by_step(records)
    numbered = zip((step.epoch for step in records[0].steps), steps, strict=True)
    for epoch, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
        seen = sorted(number for _, numbers in group for number in numbers)
        is_last = epoch == records[0].steps[-1].epoch
        expected = sorted(set(seen)) if is_last else list(range(case.samples))
        require(seen == expected, "an epoch lacks or repeats samples", f"epoch {epoch}: {seen}")

    # A stream or a loader shares itself out, so its steps depend on the number of ranks.
    comparable = case.data == "dataset" or case.ranks == 1
    if comparable and (case.micro_batch_size or case.ranks > 1):
        alone = attrs.evolve(case, ranks=1)
        expected = samples_by_step(on_its_ranks(alone, train_in_one_piece, folder))
        require(steps == expected, "the layout moves samples", f"{steps} against {expected}")


def check_against_plain_loop(case, records):
    loop = PlainLoop(case, records[0])
    for number, steps in enumerate(zip(*(record.steps for record in records), strict=True), 1):
        apart = [name for step in steps[1:] for name in unequal(steps[0].after, step.after)]
        require(not apart, "the ranks have different weights", f"step {number}: {apart}")
        loop.follow(number, steps)
