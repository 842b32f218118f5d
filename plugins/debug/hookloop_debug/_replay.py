"""`hookloop replay`: builds the run in a scratch folder, runs a kept step, and names the cause."""

import argparse
import itertools
import linecache
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import hookloop
from hookloop import ConfigError, Run, Sandbox, hookimpl
from hookloop.kit import printable
from hookloop_debug._data import Fields, Hooks, describe_samples, field_name, sample_summary
from hookloop_debug._incidents import Incident
from hookloop_debug._memory import is_out_of_memory
from hookloop_debug._nested import NoRowsError, batch_size, fields
from hookloop_debug._rerun import Batch, Failure, Rerun
from hookloop_debug._text import headline, some
from hookloop_debug._tracer import Origin, Phase, Place, Tracer, is_nonfinite, users_lines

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


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


class _HookOffer:
    """Offers the debug plugin's own hooks in a replay, where that plugin is switched off."""

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks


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
            _say("", f"Stopped after {_MOST_BATCHES} batches that failed.")
        elif not findings:
            _say(
                "",
                "The step did not fail again: every batch's loss and gradients are finite.",
                "If nothing has been changed since, the cause is outside what replay repeats: the",
                "optimizer, another hook, another rank, compiled code, state that is in no",
                "state_dict, a kernel that varies, or the hardware.",
            )
        return findings

    def _load_weights(self, run: Run) -> None:
        try:
            run.model.load_state_dict(self._incident.weights())
        except RuntimeError as error:
            raise ConfigError(f"the kept weights do not fit the model. {error}") from None

    def _introduce(self, run: Run) -> None:
        incident, first = self._incident, self._incident.ranks[0]
        _say(f"Replaying step {first['step']} from {incident.folder}")
        causes: dict[str, list[int]] = {}
        for facts in incident.ranks:
            where = f" ({facts['phase']})" if "phase" in facts else ""
            causes.setdefault(facts["summary"] + where, []).append(facts["rank"])
        for cause, ranks in causes.items():
            _say(f"  on rank {some(ranks)}: {cause}" if first["world_size"] > 1 else f"  {cause}")
        notes = [note for facts in incident.ranks for note in facts["notes"]]
        if missing := incident.missing_ranks():
            notes.append(f"rank {some(missing)} kept no batches")
        if absent := [name for name in first["steering"] if name not in run.plugins]:
            notes.append(f"the run had plugins that this replay lacks: {some(absent)}")
        if first["device"] != run.device.type:
            notes.append(f"the run was on {first['device']}, so draws and rounding differ here")
        if any(facts.get("phase") == "optimizer" for facts in incident.ranks):
            notes.append("the update had begun, so it may have changed the weights")
        for note in dict.fromkeys(notes):
            _say(f"  note: {note}")

    def _search(self, run: Run) -> Iterator[Finding]:
        for facts in self._incident.ranks:
            self._box.seek(step=facts["step"] - 1, epoch=facts["epoch"], rank=facts["rank"])
            step = self._incident.step_of(run.rank, run.device)
            rerun, batches = Rerun(self._box, step), [Batch(*each) for each in step["batches"]]
            for number, batch in enumerate(batches, 1):
                start = rerun.snapshot()
                if rerun.attempt(batch) is None:  # tracing is slow, and most batches are sound
                    continue
                rerun.restore(start)
                tracer = Tracer(run.model)
                if failure := rerun.attempt(batch, tracer):
                    _say("", f"Rank {run.rank}, batch {number} of {len(batches)}:")
                    place = _explain(run, tracer, failure)
                    _require_same_error(failure, facts["summary"])
                    rows = _find_rows(rerun, batch, start, failure, place)
                    names = Fields(ids=tuple(facts["ids"]))
                    samples = describe_samples(run, batch.data, batch.indices, rows, names)
                    for sample in samples:
                        _say(f"    {sample_summary(sample)}")
                    yield Finding(
                        rank=run.rank, phase=place.phase, module=place.module, samples=samples
                    )
                    if failure.error is not None:
                        break  # as the rank did
                rerun.restore(start)  # or this batch's NaNs would spoil the next one's buffers


def _require_same_error(failure: Failure, summary: str) -> None:
    """Or an error of the replay's own would be given out as the cause."""
    if failure.error and not summary.startswith(f"{type(failure.error).__name__}:"):
        raise ConfigError(
            f"the step cannot be replayed: it raises {headline(failure.error)}, which the run did "
            "not. The code has changed since, or needs what a replay lacks, such as other ranks."
        )


def _explain(run: Run, tracer: Tracer, failure: Failure) -> Place:
    if error := failure.error:
        place = tracer.place_of(error, failure.phase)
        _say(f"  {headline(error)}", f"  It was raised {_where(run, place)}.")
        _show_lines(users_lines(traceback.walk_tb(error.__traceback__))[-3:] or [place.line])
        return place
    origin = tracer.origin_of(failure.tensors)
    if failure.phase == "forward":
        _say(f"  The loss is {failure.tensors['loss'].item()}.")
    elif failure.tensors:
        _say(f"  The loss is finite, but not the gradient of {some(list(failure.tensors))}.")
    else:
        peaks = {
            name: p.grad.to_dense().abs().max().item()
            for name, p in run.model.named_parameters()
            if p.grad is not None and p.numel()
        }
        name = max(peaks, key=peaks.__getitem__)
        _say(f"  Each gradient is finite, but their norm overflows: {name} has {peaks[name]:.3g}.")
        return Place("backward", name.rpartition(".")[0], name)
    if origin is None:
        _say("  No operation of PyTorch's made the value.")
        return Place(failure.phase, None, "")
    _show_origin(run, origin)
    return origin.place


def _show_origin(run: Run, origin: Origin) -> None:
    place, count = origin.place, origin.count
    if place.phase in ("batch", "weights"):
        _say(f"  The first non-finite value was {_where(run, place)} before the step began.")
    else:
        _say(f"  The first non-finite value was made {_where(run, place)}.")
    _show_lines([place.line])
    if origin.shape:
        more = f", and {count - 1} more," if count > 1 else ""
        _say(f"  It is {origin.value} at {origin.position}{more} in a tensor of {origin.shape}.")
    if origin.mask:
        _say(f"  Its input has a mask of -inf, which arose {_where(run, origin.mask.place)}.")
        _show_lines([origin.mask.place.line])


def _where(run: Run, place: Place) -> str:
    if place.phase == "batch":
        field = "" if place.what == "batch" else f", in its field {field_name(place.what)},"
        return f"in the batch{field}"
    if place.phase == "weights":
        return f"in the weights, in {place.what},"
    by = f", by {place.what}" if place.what else ""
    if place.module is None:
        return f"in the {place.phase} pass, outside the model's modules{by}"
    cls = type(run.model.get_submodule(place.module)).__name__
    return f"in the {place.phase} pass of {place.module or 'the model'} ({cls}){by}"


def _show_lines(places: Iterable[str | None]) -> None:
    for place in filter(None, places):
        file, _, number = place.rpartition(":")
        _say(f"    {place}: {linecache.getline(file, int(number)).strip()}")


def _find_rows(rerun: Rerun, batch: Batch, start: Any, failure: Failure, place: Place) -> list[int]:
    size = batch_size(batch.data, batch.indices)
    everyone = f" The batch has samples {some(batch.indices, 32)}." if batch.indices else ""
    if failure.error and is_out_of_memory(failure.error):
        return []
    field = dict(fields(batch.data))[place.what] if place.phase == "batch" else None
    try:
        if size is None:
            raise NoRowsError
        if field is not None and field.shape[:1] == (size,):
            rows = [row for row in range(size) if is_nonfinite(field[row])]
        else:
            found = rerun.culprits(batch, size, start, failure)
            rows = list(itertools.islice(found, _MOST_SAMPLES + 1))
    except NoRowsError:
        _say(f"  A sample is no row of this batch, so none can be singled out.{everyone}")
        return []
    if not rows:
        _say(f"  No sample fails without the others.{everyone}")
    elif field is None and size > 1 and rows == list(range(min(size, _MOST_SAMPLES + 1))):
        _say(f"  Every sample tried fails on its own, so none is to blame.{everyone}")
        return []
    else:
        more = f", of which these are the first {_MOST_SAMPLES}" * (len(rows) > _MOST_SAMPLES)
        _say(f"  The samples involved, out of {size}{more}:")
    return rows[:_MOST_SAMPLES]
