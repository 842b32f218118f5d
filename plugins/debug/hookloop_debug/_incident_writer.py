"""Keeps a step that failed. Each rank writes alone, as no collective may follow a failure."""

from __future__ import annotations

import shlex
import shutil
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import Run
from hookloop.kit import atomic_replace, is_replica, is_sharded, local_shard, printable
from hookloop_debug import _storage
from hookloop_debug._gradients import parameters_of
from hookloop_debug._incidents import HOME, folders
from hookloop_debug._nested import fields
from hookloop_debug._step_recorder import StepRecorder
from hookloop_debug._text import as_json, error_summary, join_first, logger, naming, step_name
from hookloop_debug._tracer import package_of

if TYPE_CHECKING:
    from hookloop_debug._plugin import Debug


class IncidentWriter:
    """Writes this rank's part of each incident, and owns their numbering in this launch."""

    def __init__(self, run: Run, recorder: StepRecorder, options: Debug) -> None:
        self._run, self._recorder, self._options = run, recorder, options
        # Every rank counts the earlier incidents before the first step, so that all ranks give a
        # new one the same folder.
        self._earlier = max((number for number, _ in folders(run.dir).values()), default=0)
        self._written, self._kept = 0, (-1, 0)
        self._nonfinite = (-1, 0), ""

    def note_nonfinite(self, summary: str) -> None:
        """Keeps a step whose loss or gradient is not finite. Every rank calls it in that step."""
        self._nonfinite = self._recorder.place, summary
        # A run that skips a thousand such steps must not write its weights a thousand times.
        if self._written < self._options.keep_incidents:
            self._keep({"summary": summary})
            # The ranks wait for each other, because the first to raise would have the others killed
            # while they are writing.
            self._run.all_gather(None)

    def note_error(self, error: Exception, phase: str) -> None:
        place, summary = self._nonfinite
        if not self._options.keep_incidents or self._kept == self._recorder.place:
            return
        if place == self._recorder.place and isinstance(error, FloatingPointError):
            self._keep({"summary": summary})
        # When another rank's failure ends this one, core raises the error. This rank then adds its
        # part, if the other rank has begun an incident.
        elif not _is_raised_by_core(error) or self._next_folder().exists():
            trace = "".join(traceback.format_exception(error))
            self._keep({"summary": error_summary(error), "phase": phase, "traceback": trace})

    def _next_folder(self) -> Path:
        name = f"{self._earlier + self._written + 1}-step-{self._run.step + 1}"
        return self._run.dir / HOME / name

    def _keep(self, cause: dict[str, str]) -> None:
        run, folder = self._run, self._next_folder()
        self._written, self._kept = self._written + 1, self._recorder.place
        step = step_name(run.step + 1, self._recorder.update)
        if not run.holds_dir():
            return
        try:
            self._write(folder, cause)
        except Exception as error:  # a full disk or a broken device must not hide the real cause
            logger.warning("%s cannot be kept: %s", step, printable(error_summary(error)))
        else:
            if run.rank == 0 or "phase" in cause:
                command = f"hookloop replay {shlex.quote(str(folder))}"
                logger.warning("%s is kept. To find the cause: %s", step, command)

    def _write(self, folder: Path, cause: dict[str, str]) -> None:
        run, recorder, declared = self._run, self._recorder, self._run.config.to_dict()
        folder.mkdir(parents=True, exist_ok=True)
        steering = {
            name: plugin
            for name, plugin in run.plugins.items()
            if plugin is not self._options
            and getattr(plugin, "observer", False) is not True
            and not declared["plugins"].get(name, {}).get("optional")
        }
        states = {n: p.state_dict() for n, p in steering.items() if hasattr(p, "state_dict")}
        not_kept = [
            n for n, state in states.items() if any(is_sharded(x) for _, x in fields(state))
        ]
        step = {
            "batches": recorder.batches,
            "buffers": recorder.buffers,
            "training": {name: module.training for name, module in run.model.named_modules()},
            "trainable": {name: p.requires_grad for name, p in run.model.named_parameters()},
            "states": {name: state for name, state in states.items() if name not in not_kept},
        }
        if recorder.update is not None:
            step |= naming(recorder.update)
            step["updated"] = parameters_of(run.model, recorder.optimizers)
        lost = _storage.save(folder / f"rank-{run.rank}.safetensors", step, run.device)

        weights = {
            name: recorder.buffers.get(name, x)
            for name, x in run.model.state_dict().items()
            if not is_lazy(x)
        }
        sharded = [name for name, value in weights.items() if is_sharded(value)]
        if first := _claim(folder / "config.yaml"):
            shutil.copyfile(run.dir / "config.yaml", folder / "config.yaml")
        if first or sharded:
            weights |= {name: _own_rows(weights[name]) for name in sharded}
            name = f"weights-{run.rank}" if sharded else "weights"
            lost += _storage.save(folder / f"{name}.safetensors", weights, run.device)

        notes = [f"these could not be stored, and are None: {join_first(lost)}"] if lost else []
        if not_kept:
            notes.append(
                f"sharded state is not kept, so these start afresh: {join_first(not_kept)}"
            )
        facts = {
            **cause,
            "step": run.step + 1,
            **naming(recorder.update),
            "epoch": run.epoch,
            "rank": run.rank,
            "world_size": run.world_size,
            "device": run.device.type,
            "task_declared": "task" in declared,
            "observers": [name for name in declared["plugins"] if name not in steering],
            "steering": list(steering),
            "sharded": sharded,
            "ids": self._options.fields.ids,
            "notes": notes + recorder.caveats(),
        }
        path = folder / f"rank-{run.rank}.json"
        with atomic_replace(path, fsync=False, sole_writer=True) as draft:
            draft.write_text(as_json(facts, indent=2))
        if first and run.holds_dir():
            for old in list(folders(run.dir))[: -self._options.keep_incidents]:
                shutil.rmtree(old, ignore_errors=True)


def _own_rows(weight: Tensor) -> Tensor:
    """The ranks' rows, joined in order, are the whole weight. So a replica has none."""
    return local_shard(weight)[:0] if is_replica(weight) else local_shard(weight)


def _is_raised_by_core(error: Exception) -> bool:
    """Whether core raised `error`, as for a loss of the wrong shape. A replay adds nothing then."""
    frames = list(traceback.walk_tb(error.__traceback__))
    return not frames or package_of(frames[-1][0]) == "hookloop"


def _claim(path: Path) -> bool:
    """Creates `path`, and returns True on the one rank that gets there first.

    The job cannot fall to rank 0, which may be stuck waiting for the rank that failed.
    """
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False
