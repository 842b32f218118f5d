"""Sees to it that a launch ends cleanly, and that `on_error` and `on_run_end` reach everyone."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from hookloop._data.randomness import Randomness
from hookloop._distributed.stalls import StallReporter, Status
from hookloop._distributed.watchdog import Watchdog
from hookloop._launch.signals import Signals
from hookloop._launch.threads import warning_of_other_threads
from hookloop._loop.owners import Owners
from hookloop._loop.rescue import Rescue
from hookloop._plugins.guards import Guards
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")


class Lifetime:
    """Owns what lasts as long as a launch: the signal handlers, the watchdog and the clean-ups."""

    def __init__(
        self, owners: Owners, hooks: Hooks, guards: Guards, randomness: Randomness, timeout: float
    ) -> None:
        self._owners = owners
        self._hooks = hooks
        self._guards = guards
        self._randomness = randomness
        self._timeout = timeout
        self._signals = Signals()
        self._clean_ups = ExitStack()
        self._rescue: Rescue | None = None
        self._waits = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            self._signals.installed(self._status, self._can_save, self._timeout),
            warning_of_other_threads(),
            self._randomness.preserved(),
            torch.enable_grad(),
            self.watched(),
        ):
            yield

    @contextmanager
    def watched(self) -> Iterator[None]:
        """The part of `running` that leaves the process's signals, seeds and modes alone."""
        topology, watchdog = self._owners.topology, None
        with ExitStack() as stack:
            if topology.size > 1:
                setup = self._owners.setup
                watchdog = Watchdog(
                    setup.dir, setup.holds_dir, topology, self._timeout, self._status
                )
                stack.enter_context(closing(watchdog))
            else:
                stack.enter_context(closing(StallReporter(self._timeout, self._status)))
            stack.callback(self._end)
            stack.enter_context(self._clean_ups)
            try:
                yield
                topology.barrier()  # No rank leaves while another may yet fail.
            except Exception as error:
                explained = self._explain(error, watchdog)
                self._fail(explained)
                if explained is error:
                    raise
                raise explained from None
            except BaseException as error:
                interrupted = self._signals.received or isinstance(error, KeyboardInterrupt)
                self._owners.activity.end("signalled" if interrupted else "failed")
                if self._signals.interrupted:
                    if watchdog:
                        watchdog.report_signal(str(self._signals.received))
                    self._finish_saving(save=self._can_save())
                raise
            if watchdog:
                watchdog.close()
        if errors := self._guards.clean_up_errors:
            raise errors[0]

    @contextmanager
    def waiting_for_caller(self) -> Iterator[None]:
        """The time that a caller spends between two predictions is no stall."""
        self._waits = True
        try:
            yield
        finally:
            self._waits = False

    def at_end(self, clean_up: Callable[[], object]) -> None:
        """Has `clean_up` run before `on_run_end`, however the launch ends."""
        self._clean_ups.callback(clean_up)

    def protect(self, rescue: Rescue) -> None:
        """From here on there is something to save, after a signal and after an exception."""
        self._rescue = rescue
        self._signals.pause_from_now_on(self._owners.requests.ask_pause)

    def _status(self) -> Status:
        activity, position = self._owners.activity, self._owners.position
        heartbeats = time.monotonic_ns() if self._waits else activity.heartbeats
        return Status(heartbeats, position.step + position.in_step, activity.phase)

    def _explain(self, error: Exception, watchdog: Watchdog | None) -> Exception:
        """A lost folder first shows as any plugin's missing file, or as a rank that has left."""
        if (claim := self._owners.setup.claim) is not None and not claim.holds():
            return claim.loss()
        return watchdog.explain(error) if watchdog else error

    def _can_save(self) -> bool:
        rescue = self._rescue
        return rescue is not None and self._owners.setup.holds_dir() and rescue.is_possible()

    def _fail(self, error: Exception) -> None:
        activity = self._owners.activity
        activity.end("failed")
        can_save = self._can_save()
        self._hooks.on_error(error=error, phase=activity.phase, batch=activity.batch)
        self._finish_saving(save=can_save)

    def _finish_saving(self, *, save: bool) -> None:
        try:
            if self._rescue is not None:
                self._rescue.finish(save=save)
        except Exception:  # It must not hide the error that ended the run.
            logger.exception("the last checkpoint failed too")

    def _end(self) -> None:
        self._owners.activity.enter("events")
        self._hooks.on_run_end()
        for failure in self._guards.clean_up_errors:
            logger.error("a plugin failed while cleaning up: %r", failure, exc_info=failure)
