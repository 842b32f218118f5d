"""`hookloop replay`: builds the run in a scratch folder, runs a kept step, and names the cause."""

import argparse
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.nn.parameter import is_lazy

import hookloop
from hookloop import ConfigError, Run, Sandbox, hookimpl
from hookloop.kit import is_out_of_memory
from hookloop_debug._data import DebugHookSpecs, describe_samples, sample_summary
from hookloop_debug._explanation import explain_failure, print_lines
from hookloop_debug._fields import Fields
from hookloop_debug._incidents import Incident
from hookloop_debug._nested import NoRowsError, batch_size, fields
from hookloop_debug._step_runner import Batch, Failure, StepRunner
from hookloop_debug._text import error_summary, join_first, step_name
from hookloop_debug._tracer import NonFiniteTracer, Phase, Place, is_nonfinite

_MOST_BATCHES = 4
_MOST_SAMPLES = 8


@attrs.frozen(kw_only=True)
class Finding:
    """A batch that failed again."""

    rank: int
    phase: Phase
    """Where the value arose: "forward", "backward", or already in the "batch" or the "weights"."""
    module: str | None
    """Its name in the model, which is "" for the model itself. None outside the model."""
    samples: list[dict[str, Any]]
    """The culprits, each with its "row", and any "index", "id" and "text" that it has."""


def command(argv: list[str]) -> int:
    """Run a step that failed again, and name its cause. Exits with 1 if it does not fail again."""
    parser = argparse.ArgumentParser("hookloop replay", description=command.__doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or one incident's")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in train.precision=fp32"
    )
    parser.add_argument("--step", type=int, help="default: the latest that was kept")
    args = parser.parse_intermixed_args(argv)
    return 0 if replay(args.run, step=args.step, overrides=args.overrides) else 1


def replay(
    run: str | os.PathLike[str],
    *,
    step: int | None = None,
    task: object | None = None,
    plugins: Iterable[object] | Mapping[str, object] = (),
    overrides: Sequence[str] = (),
) -> list[Finding]:
    """Prints what `hookloop replay` does, and returns the batches that failed again.

    `task` and `plugins` are for a run that passed them to `hookloop.train`.
    """
    incident = Incident.find(Path(run), step)
    facts = incident.ranks[0]
    incident.weight_files()  # a missing shard is reported before anything is built
    if task is None and not facts["task_declared"]:
        raise ConfigError(
            "this run's task was passed from Python, so the config cannot build it. "
            "Call hookloop_debug.replay(RUN, task=...)."
        )
    has_device = torch.get_device_module(facts["device"]).is_available()
    settings = [
        f"train.device={facts['device'] if has_device else 'cpu'}",
        "train.compile=false",
        *(f"plugins.{name}=false" for name in facts["observers"]),
        *overrides,
    ]
    offer = _HookOffer()
    others = {**plugins, "replay": offer} if isinstance(plugins, Mapping) else [*plugins, offer]
    config = incident.folder / "config.yaml"
    with hookloop.sandbox(config, task=task, plugins=others, overrides=settings) as box:
        return _Replayer(incident, box).replay()


class _HookOffer:
    """Offers the debug plugin's own hooks in a replay, where that plugin is switched off."""

    @hookimpl
    def add_hookspecs(self) -> object:
        return DebugHookSpecs


@attrs.frozen
class _Replayer:
    """Owns the search through one incident's batches."""

    _incident: Incident
    _box: Sandbox

    def replay(self) -> list[Finding]:
        run = self._box.run
        self._introduce(run)
        self._load_weights(run)
        findings = list(itertools.islice(self._search(run), _MOST_BATCHES))
        if len(findings) == _MOST_BATCHES:
            print_lines("", f"Stopped after {_MOST_BATCHES} batches that failed.")
        elif not findings:
            print_lines(
                "",
                "The step did not fail again: every batch's loss and gradients are finite.",
                "If nothing has been changed since, the cause is outside what replay repeats: the",
                "optimizer, another hook, another rank, compiled code, state that is in no",
                "state_dict, a kernel that varies, or the hardware.",
            )
        return findings

    def _load_weights(self, run: Run) -> None:
        # An incident has no weights for a lazy module that had not run yet.
        unshaped = {name: x for name, x in run.model.state_dict().items() if is_lazy(x)}
        try:
            run.model.load_state_dict(unshaped | self._incident.weights())
        except RuntimeError as error:
            raise ConfigError(f"the kept weights do not fit the model. {error}") from None

    def _introduce(self, run: Run) -> None:
        incident, first = self._incident, self._incident.ranks[0]
        step = step_name(first["step"], first.get("update"))
        print_lines(f"Replaying {step} from {incident.folder}")
        causes: dict[str, list[int]] = {}
        for facts in incident.ranks:
            where = f" ({facts['phase']})" if "phase" in facts else ""
            causes.setdefault(facts["summary"] + where, []).append(facts["rank"])
        for cause, ranks in causes.items():
            print_lines(
                f"  on rank {join_first(ranks)}: {cause}"
                if first["world_size"] > 1
                else f"  {cause}"
            )
        notes = [note for facts in incident.ranks for note in facts["notes"]]
        if missing := incident.missing_ranks():
            notes.append(f"rank {join_first(missing)} kept no batches")
        if absent := [name for name in first["steering"] if name not in run.plugins]:
            notes.append(f"the run had plugins that this replay lacks: {join_first(absent)}")
        if first["device"] != run.device.type:
            notes.append(f"the run was on {first['device']}, so draws and rounding differ here")
        if any(facts.get("phase") == "optimizer" for facts in incident.ranks):
            notes.append("the update had begun, so it may have changed the weights")
        for note in dict.fromkeys(notes):
            print_lines(f"  note: {note}")

    def _search(self, run: Run) -> Iterator[Finding]:
        for facts in self._incident.ranks:
            self._box.seek(step=facts["step"] - 1, epoch=facts["epoch"], rank=facts["rank"])
            step = self._incident.step_of(run.rank, run.device)
            runner, batches = (
                StepRunner(self._box, step),
                [Batch(*each) for each in step["batches"]],
            )
            for number, batch in enumerate(batches, 1):
                start = runner.snapshot()
                if runner.attempt(batch) is None:  # tracing is slow, and most batches are sound
                    continue
                runner.restore(start)
                tracer = NonFiniteTracer(run.model)
                if failure := runner.attempt(batch, tracer):
                    print_lines("", f"Rank {run.rank}, batch {number} of {len(batches)}:")
                    place = explain_failure(run, tracer, failure)
                    _require_same_error(failure, facts["summary"])
                    rows = _find_rows(runner, batch, start, failure, place)
                    names = Fields(ids=tuple(facts["ids"]))
                    samples = describe_samples(run, batch.data, batch.indices, rows, names)
                    for sample in samples:
                        print_lines(f"    {sample_summary(sample)}")
                    yield Finding(
                        rank=run.rank, phase=place.phase, module=place.module, samples=samples
                    )
                    if failure.error is not None:
                        break  # as the rank did
                runner.restore(start)  # or this batch's NaNs would spoil the next one's buffers


def _require_same_error(failure: Failure, summary: str) -> None:
    """Refuses an error that the run did not have, which would else be reported as the cause."""
    if failure.error and not summary.startswith(f"{type(failure.error).__name__}:"):
        raise ConfigError(
            f"the step cannot be replayed: it raises {error_summary(failure.error)}, which the "
            "run did not. The code has changed since, or needs what a replay lacks, such as other "
            "ranks."
        )


def _find_rows(
    runner: StepRunner, batch: Batch, start: Any, failure: Failure, place: Place
) -> list[int]:
    size = batch_size(batch.data, batch.indices)
    everyone = f" The batch has samples {join_first(batch.indices, 32)}." if batch.indices else ""
    if failure.error and is_out_of_memory(failure.error):
        return []
    field = dict(fields(batch.data))[place.what] if place.phase == "batch" else None
    try:
        if size is None:
            raise NoRowsError
        if field is not None and field.shape[:1] == (size,):
            rows = [row for row in range(size) if is_nonfinite(field[row])]
        else:
            found = runner.failing_rows(batch, size, start, failure)
            rows = list(itertools.islice(found, _MOST_SAMPLES + 1))
    except NoRowsError:
        print_lines(f"  A sample is no row of this batch, so none can be singled out.{everyone}")
        return []
    if not rows:
        print_lines(f"  No sample fails without the others.{everyone}")
    elif field is None and size > 1 and rows == list(range(min(size, _MOST_SAMPLES + 1))):
        print_lines(f"  Every sample tried fails on its own, so none is to blame.{everyone}")
        return []
    else:
        more = f", of which these are the first {_MOST_SAMPLES}" * (len(rows) > _MOST_SAMPLES)
        print_lines(f"  The samples involved, out of {size}{more}:")
    return rows[:_MOST_SAMPLES]
