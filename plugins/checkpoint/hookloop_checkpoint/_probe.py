"""Runs a job in a temporary folder, with stops, and takes a snapshot of each step's state."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

import hookloop
from hookloop import ConfigError, Run, hookimpl
from hookloop.kit import read_metrics
from hookloop.testing import snapshot

# They declare the plugin where the config does not, and leave its `init_from` where it does.
_STORAGE = [
    f"plugins.checkpoint.{option}"
    for option in ("keep=1", "best=null", "max_minutes=null", "background=false")
]


class LaunchError(Exception):
    """A launch raised or died. The message has its output."""


@attrs.define
class Trace:
    """Owns the record of one run: a snapshot of each step, and the steps at which things fell."""

    steps: dict[int, dict[str, object]] = attrs.field(factory=dict)
    epoch_ends: list[int] = attrs.field(factory=list)
    validations: list[int] = attrs.field(factory=list)
    plugins: list[str] = attrs.field(factory=list)
    finished: bool = False

    def extend(self, later: "Trace") -> None:
        self.steps |= later.steps
        self.epoch_ends += later.epoch_ends
        self.validations += later.validations
        self.plugins, self.finished = later.plugins, later.finished


@attrs.define
class _Probe:
    """Owns the trace of one launch, which it has saved at every step and pauses at `stop`."""

    observer: ClassVar[bool] = True

    stop: int | None
    end: int
    trace: Trace = attrs.field(factory=Trace)

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        self.trace.plugins = list(run.config.to_dict()["plugins"])
        if run.step:  # the stop came before its step's validation, which follows now
            run.request_checkpoint()

    @hookimpl
    def on_step_end(self, run: Run) -> None:
        run.request_checkpoint()
        # The stretch ends in a pause too, since a shorter run would have another schedule.
        if run.step == self.stop or run.step == self.end != run.total_steps:
            run.pause("verify-resume")

    @hookimpl
    def on_eval_end(self, run: Run) -> None:
        self.trace.validations.append(run.step)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        self.trace.epoch_ends.append(run.step)

    @hookimpl(wrapper=True)
    def save_checkpoint(self, run: Run, state: Mapping[str, Any]) -> Generator[None, Any, Any]:
        # The config has the temporary folder in it, and the metrics are read from their file.
        compared = {key: item for key, item in state.items() if key not in ("config", "metrics")}
        self.trace.steps[run.step] = snapshot(compared)
        return (yield)


def trace(
    config: str, overrides: Sequence[str], end: int, stops: Collection[int] = (), *, start: str
) -> Trace:
    """Trains up to step `end`, in a process of its own after each of `stops`.

    `start` is how the last of them is made: by "fork", or by "spawn" as a new interpreter.
    """
    whole = Trace()
    with tempfile.TemporaryDirectory(prefix="hookloop-") as scratch:
        run_dir, log = Path(scratch, "run"), Path(scratch, "output")
        settings = [*_STORAGE, *overrides, f"run.dir={run_dir}", "plugins.checkpoint.remote=null"]
        for stop in [*sorted(stops), None]:
            context: Any = multiprocessing.get_context(start if stop is None else "fork")
            receiver, sender = context.Pipe(duplex=False)
            arguments = config, settings, _Probe(stop, end), log, sender
            process = context.Process(target=_launch, args=arguments)
            process.start()
            sender.close()
            try:
                outcome = receiver.recv()
            except EOFError:
                outcome = None
            finally:
                receiver.close()
                process.join()
            if isinstance(outcome, ConfigError) and not whole.steps:
                raise outcome
            if not isinstance(outcome, Trace):
                which = f"launch after step {max(whole.steps)}" if whole.steps else "first launch"
                output = log.read_text(errors="replace") if log.exists() else ""
                raise LaunchError(f"{output}The {which} failed (exit code {process.exitcode}).")
            whole.extend(outcome)
        for row in read_metrics(run_dir):
            step = int(row.pop("step"))
            whole.steps.setdefault(step, {}).update(snapshot({"metrics": row}))
    return whole


def _launch(config: str, overrides: list[str], probe: _Probe, log: Path, sender: Any) -> None:
    multiprocessing.set_start_method(None, force=True)  # for the job's workers, as in any launch
    os.environ["HOOKLOOP_SMOKE"] = str(log.parent)  # This is no real run, so nothing is sent.
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    try:
        run = hookloop.train(config, overrides=overrides, plugins={"verify-resume": probe})
    except ConfigError as error:
        traceback.print_exception(error, limit=0, chain=False)
        sender.send(ConfigError("\n".join([str(error), *getattr(error, "__notes__", ())])))
        sys.exit(2)
    probe.trace.finished = run.finished
    sender.send(probe.trace)
