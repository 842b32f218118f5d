"""The `profiler` plugin: torch.profiler over a window of steps."""

import itertools
import logging
from contextlib import ExitStack
from typing import ClassVar

import attrs
import torch
from attrs.validators import deep_iterable, ge

from hookloop import ConfigError, Run, hookimpl

logger = logging.getLogger("hookloop.profiler")


@attrs.define(kw_only=True, eq=False)
class Profiler:
    """Runs torch.profiler over a window of steps, and writes a trace and a table in `profiler/`."""

    observer: ClassVar[bool] = True

    start: int = attrs.field(default=10, validator=ge(1))
    """The first step to profile. A run's first step is 1."""
    steps: int = attrs.field(default=3, validator=ge(1))
    """How many steps. Their events are held in memory, so keep it small."""
    ranks: tuple[int, ...] = attrs.field(default=(0,), validator=deep_iterable(ge(0)))
    """The ranks that profile."""
    shapes: bool = False
    """Record the shapes of each operator's inputs."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python's calls too, which is slow."""

    _profile: "torch.profiler.profile | None" = attrs.field(init=False, repr=False, default=None)
    _label: ExitStack = attrs.field(init=False, repr=False, factory=ExitStack)
    _window: list[int] = attrs.field(init=False, repr=False, factory=list)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if absent := [rank for rank in self.ranks if rank >= run.world_size]:
            raise ConfigError(
                f"profiler: there is no rank {absent[0]}. Choose from 0 to {run.world_size - 1}."
            )

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        if run.rank > 0:
            return
        last = self.start + self.steps - 1
        if run.total_steps is not None and self.start > run.total_steps:
            message = "nothing will be profiled: start is %d, and the run has %d steps"
            logger.warning(message, self.start, run.total_steps)
        elif last <= run.step and not any(run.dir.glob(f"profiler/steps-*-{last}-rank-*")):
            message = "nothing will be profiled: the window ends at step %d. Try start: %d"
            logger.warning(message, last, run.step + 1)

    @hookimpl(tryfirst=True)
    def on_step_start(self, run: Run) -> None:
        step = run.step + 1
        if not self.start <= step < self.start + self.steps or run.rank not in self.ranks:
            return
        if self._profile is None:
            kinds = torch.profiler.supported_activities()
            profile = torch.profiler.profile(
                activities=[k for k in kinds if k.name.lower() in ("cpu", run.device.type)],
                record_shapes=self.shapes,
                profile_memory=self.memory,
                with_stack=self.stacks,
                acc_events=True,  # there is one cycle, and without this torch warns about others
            )
            profile.start()
            self._profile, self._window = profile, []
        self._window.append(step)
        self._label.enter_context(torch.profiler.record_function(f"step {step}"))

    @hookimpl(trylast=True)
    def on_step_end(self, run: Run) -> None:
        if self._profile is not None:
            self._label.close()
            if run.step + 1 >= self.start + self.steps or run.step == run.total_steps:
                self._write(run)

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        self._label.close()
        self._write(run)

    def _write(self, run: Run) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        try:
            if run.holds_dir():
                self._export(run, profile)
        except (OSError, RuntimeError) as error:  # torch raises the second for a file's failure.
            logger.warning("the profile cannot be written, and training goes on: %s", error)

    def _export(self, run: Run, profile: "torch.profiler.profile") -> None:
        folder = run.dir / "profiler"
        folder.mkdir(exist_ok=True)
        # A resume may go through the window again.
        stem = f"steps-{self._window[0]}-{self._window[-1]}-rank-{run.rank}"
        stems = itertools.chain([stem], (f"{stem}-take-{take}" for take in itertools.count(2)))
        path = next(path for each in stems if not (path := folder / f"{each}.json").exists())
        profile.export_chrome_trace(str(path))
        order = "self_cpu_time_total" if run.device.type == "cpu" else "self_device_time_total"
        averages = profile.key_averages(group_by_input_shape=self.shapes)
        path.with_suffix(".txt").write_text(averages.table(order, row_limit=40), encoding="utf-8")
        if run.rank == min(self.ranks):
            logger.info("the profile is in %s, with a table beside it", path)
