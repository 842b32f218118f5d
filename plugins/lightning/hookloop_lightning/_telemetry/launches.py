"""Decides when a launch begins and ends.

A launch is one call of a Trainer, with what came before it since the callback was made. A marked
span around the call keeps the launch going until that span ends.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hookloop import ConfigError
from hookloop.kit import lock_run_folder
from hookloop_lightning._telemetry.call import TrainerCall, is_pause
from hookloop_lightning._telemetry.imports import LaunchTracker, process_rank
from hookloop_lightning._telemetry.job import Progress, TrainerJob
from hookloop_lightning._telemetry.marks import Marks

logger = logging.getLogger("hookloop.telemetry")

_MOST_LONE_SPANS = 20
"""Each span between two calls is a launch with a folder, so one in a loop must not go on."""


class Launch:
    """Owns the tracker of one launch, the lock on its folder, and its latest call of a Trainer."""

    def __init__(self, job: TrainerJob, options: Mapping[str, Any], start: int) -> None:
        self.job = job
        options = dict(options)
        self._otlp = options.pop("otlp")
        self.tracker = LaunchTracker(job, start=start, **options)
        self.call: TrainerCall | None = None
        self.has_fitted = False
        self.thread = os.getpid(), threading.get_ident()
        self._has_tried_folder = False
        self._lock = ExitStack()

    def open_folder(self) -> str | None:
        """Every rank calls this. It returns the reason if the folder cannot be had."""
        if self._has_tried_folder:
            return None
        self._has_tried_folder = True
        problem = self._take_lock() if self.job.rank == 0 else None
        if (trainer := self.job.trainer) is not None:
            trainer.strategy.barrier()  # so that no rank is still ending the launch before
            problem = trainer.strategy.broadcast(problem)
        if problem is None:
            self.tracker.open_folder(otlp=self._otlp)
        return problem

    def _take_lock(self) -> str | None:
        folder = self.job.dir / "telemetry"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(lock_run_folder(folder))
        except ConfigError:
            return f"another Trainer is recording in {self.job.dir}. Give each its own folder."
        except OSError as error:
            return f"cannot write in {self.job.dir}: {error.strerror}. Choose another folder."
        return None

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            if self.call is not None:
                self.call.close()
            if not self._has_tried_folder and process_rank() == 0:
                self.job.trainer = None  # The ranks have not met, so rank 0 writes alone.
                if problem := self.open_folder():
                    logger.warning("telemetry leaves out a launch: %s", problem)
            self.tracker.end(None if is_pause(error) else error, paused=is_pause(error))


class Launches:
    """Owns the launch under way, and what the next one will begin with."""

    def __init__(self, dir: Path, options: Mapping[str, Any], *, needs_folder: bool) -> None:
        self.dir = dir
        self.progress = Progress()
        self._options, self._needs_folder = options, needs_folder
        self._launch: Launch | None = None
        self._marks = Marks()
        self._trainer: weakref.ref[Any] | None = None
        self._start: int | None = time.perf_counter_ns()
        """When the next launch began, if it has."""
        self._has_launched = False
        self._in_folder = self._count_launches()
        self._lone_spans = 0
        self._pid = os.getpid()
        self._is_muted = self._has_warned = False

    def __getstate__(self) -> dict[str, object]:
        """Libraries copy their callbacks, and `ddp_spawn` and a loader's workers pickle them."""
        live = {"_launch": None, "_trainer": None, "_marks": self._marks.for_a_copy()}
        return vars(self) | live | {"_is_muted": self._launch is not None}

    @property
    def call(self) -> TrainerCall | None:
        """The call of a Trainer that is under way."""
        call = self._launch.call if self._launch else None
        return None if call is None or call.is_over else call

    def has_followed(self, trainer: object) -> bool:
        return self._trainer is not None and self._trainer() is trainer

    def _count_launches(self) -> int:
        return len(list(self.dir.glob("telemetry/launch-*")))

    def _notice_other_launches(self) -> None:
        """A copy of this object may have launched, as in `ddp_spawn`, and taken what waited."""
        if self._launch is None and (count := self._count_launches()) != self._in_folder:
            self._in_folder, self._has_launched = count, True
            self._marks.start_over()
            self._start = time.perf_counter_ns() if self._marks.open else None

    # Calls of a Trainer

    def begin_call(self, trainer: Any, callback: object) -> None:
        if self._pid != os.getpid():  # forked, as by `ddp_notebook`
            self._pid, self._launch, self._marks = os.getpid(), None, self._marks.for_a_copy()
        self._is_muted, self._lone_spans, fits = False, 0, trainer.state.fn == "fit"
        if (launch := self._launch) is not None:
            if self.call or launch.job.trainer is not trainer or (fits and launch.has_fitted):
                self._end(None)
            elif launch.call is not None:
                launch.call.close()
        if not self.has_followed(trainer):
            self._trainer, self.progress = weakref.ref(trainer), Progress()
        self._notice_other_launches()
        launch = self._launch or self._begin(trainer)
        launch.has_fitted |= fits
        launch.call = TrainerCall(
            launch.tracker,
            launch.job,
            self.progress,
            callback,
            on_connected=self._open_folder,
            on_ended=self._end_call,
        )

    def _begin(self, trainer: Any | None) -> Launch:
        start = time.perf_counter_ns() if self._start is None else self._start
        self._launch = Launch(TrainerJob(self.dir, self.progress, trainer), self._options, start)
        self._marks.record_in(self._launch.tracker, start)
        return self._launch

    def _open_folder(self) -> None:
        assert self._launch is not None
        if problem := self._launch.open_folder():
            if self._needs_folder:
                raise ConfigError(f"TelemetryCallback: {problem}")
            if self._launch.job.rank == 0:
                logger.warning("this Trainer runs without telemetry: %s", problem)

    def _end_call(self, error: BaseException | None) -> None:
        if error is not None or not self._marks.open:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        launch, self._launch = self._launch, None
        try:
            if launch is not None:
                launch.end(error)
        finally:
            self._marks.start_over()
            self._start = time.perf_counter_ns() if self._marks.open else None
            self._in_folder, self._has_launched = self._count_launches(), True

    # Marked spans

    @contextmanager
    def marking(self, name: str, attributes: Mapping[str, object]) -> Iterator[None]:
        if not self._can_mark(name):
            yield
            return
        self._notice_other_launches()
        mark = self._marks.begin(name, attributes)
        if self._start is None:
            self._start = mark.start
        if self._launch is not None and self.call is None:
            self._launch.tracker.flush()  # No step will, so a kill would leave no trace of it.
        try:
            yield
        except BaseException as error:
            self._marks.end(mark, error)
            self._after_mark(error)
            raise
        self._marks.end(mark, None)
        self._after_mark(None)

    def _can_mark(self, name: str) -> bool:
        here = os.getpid(), threading.get_ident()
        if not self._is_muted and (self._launch is None or self._launch.thread == here):
            return True
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the span %r is left out, as it is in another thread or process than the Trainer. "
                "Mark the place where the Trainer's thread waits for that work.",
                name,
            )
        return False

    def _has_room_for_a_lone_span(self) -> bool:
        self._lone_spans += 1
        if self._lone_spans == _MOST_LONE_SPANS + 1:
            logger.warning(
                "%d spans were marked since the Trainer's last call, and later ones are left out. "
                "Put one span around the loop that marks them.",
                _MOST_LONE_SPANS,
            )
        return self._lone_spans <= _MOST_LONE_SPANS

    def _after_mark(self, error: BaseException | None) -> None:
        if self._marks.open or self.call is not None:
            return
        if self._launch is None:
            in_folder = self._in_folder
            self._notice_other_launches()
            if in_folder != self._in_folder:  # The span was around a launch of other processes.
                return
            if error is None and not self._has_launched:  # It waits for the first call.
                return
            if error is None and not self._has_room_for_a_lone_span():
                self._marks.start_over()
                self._start = None
                return
            self._begin(None)
        self._end(error)
