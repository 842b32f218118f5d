"""Wraps each plugin method, to name it in errors, enforce an observer's limits and time it."""

import logging
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from hookloop._plugins.plugin import Plugin

logger = logging.getLogger("hookloop")

_NOTE = "Raised by plugin"
_CLEAN_UP = ("on_error", "on_run_end")


class Call(NamedTuple):
    """One plugin's implementation of one hook."""

    plugin: Plugin
    hook: str


class Guards:
    """Owns the record of which plugins' code is running, and of which has raised."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        """The implementations that are running, outermost first. A wrapper that has yielded is
        not running."""
        self.culprit: Call | None = None
        """The implementation that raised last."""
        self.clean_up_errors: list[BaseException] = []
        """Errors from a hook that must reach every plugin. They are held back until it has."""
        self.timers: list[Callable[[str, str, float], object]] = []
        """The callbacks that get each call's own time. While there are none, no clock is read."""
        self._nested = 0.0
        """The seconds that the call being timed has spent in other implementations."""

    @property
    def current(self) -> Plugin | None:
        """The plugin whose code is running."""
        return self.calls[-1].plugin if self.calls else None

    def serves_observer(self) -> bool:
        """Whether the running code is a loss that an observer has asked for, outside the loop."""
        if len(self.calls) < 2:
            return False
        hooks = [call.hook for call in self.calls]
        first = hooks.index("compute_loss", 1) if "compute_loss" in hooks[1:] else 0
        return any(call.plugin.observes for call in self.calls[:first])

    def plain(self, plugin: Plugin, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
        call, calls = Call(plugin, hook), self.calls

        def guarded(*args: object) -> object:
            if plugin.failed and hook != "on_run_end":
                return None
            calls.append(call)
            try:
                if self.timers:
                    return self._timed(plugin, hook, function, *args)
                return function(*args)
            except BaseException as error:
                if not self._absorb(plugin, hook, error):
                    raise
                return None
            finally:
                calls.pop()

        return guarded

    def wrapper(
        self, plugin: Plugin, hook: str, function: Callable[..., Any], *, has_result: bool
    ) -> Callable[..., Any]:
        call, calls, observes = Call(plugin, hook), self.calls, plugin.observes

        def timed(resume: Callable[[Any], object], value: object) -> object:
            return self._timed(plugin, hook, advance, resume, value)

        def guarded(*args: object) -> Generator[None, object, object]:
            if plugin.failed and hook != "on_run_end":
                return (yield)
            wrapper = function(*args)
            calls.append(call)
            try:
                if (timed if self.timers else advance)(wrapper.send, None) is not _YIELDED:
                    raise RuntimeError("the wrapper ended without a yield. It must yield once.")
            except BaseException as error:
                if not self._absorb(plugin, hook, error):
                    raise
                wrapper = None
            finally:
                calls.pop()
            if wrapper is None:
                return (yield)

            result = inner_error = None
            try:
                result = yield
            except BaseException as error:
                inner_error = error

            calls.append(call)
            proceed = timed if self.timers else advance
            try:
                if inner_error is None:
                    answer = proceed(wrapper.send, result)
                else:
                    answer = proceed(wrapper.throw, inner_error)
                if answer is _YIELDED:
                    raise RuntimeError("the wrapper yielded twice. It must yield once.")
                if has_result and answer is None and result is not None:
                    raise RuntimeError("the wrapper dropped the result. Write `return (yield)`.")
                if not observes:
                    return answer
                if has_result and answer is not result:
                    raise RuntimeError("the wrapper changed the result, but may only observe.")
            except BaseException as error:
                if error is inner_error or not self._absorb(plugin, hook, error):
                    raise
            finally:
                calls.pop()
            if inner_error is not None:
                raise inner_error  # an observer cannot swallow a failure
            return result

        return guarded

    def for_core(self, work: Callable[..., Any], *args: object) -> Any:
        """Runs work of core's that a plugin has asked for, and leaves it out of that one's time."""
        outer, start = self._nested, time.perf_counter()
        try:
            return work(*args)
        finally:
            self._nested = outer + time.perf_counter() - start

    def _timed(self, plugin: Plugin, hook: str, call: Callable[..., Any], *args: object) -> object:
        outer, self._nested = self._nested, 0.0
        start = time.perf_counter()
        try:
            return call(*args)
        finally:
            own = time.perf_counter() - start - self._nested
            for timer in self.timers:
                timer(plugin.name, hook, own)
            self._nested = outer + time.perf_counter() - start  # the timers' time is left out

    def _absorb(self, plugin: Plugin, hook: str, error: BaseException) -> bool:
        """Notes on `error` which plugin raised it, and returns whether the call goes on."""
        notes = getattr(error, "__notes__", ())
        if not any(note.startswith(_NOTE) for note in notes):  # or else an inner call raised it
            if plugin.optional and isinstance(error, Exception):
                plugin.failed = True
                message = "optional plugin '%s' failed in %s and is switched off"
                logger.warning(message, plugin.name, hook, exc_info=error)
                return True
            if isinstance(error, Exception):
                self.culprit = Call(plugin, hook)
                error.add_note(f"{_NOTE} '{plugin.name}' in {hook}.")
        if hook in _CLEAN_UP:
            self.clean_up_errors.append(error)
            return True
        return False


_YIELDED = object()


def advance(resume: Callable[[Any], object], value: object) -> object:
    """Resumes a wrapper with its `send` or `throw`. If it then ends, this returns its result."""
    try:
        resume(value)
    except StopIteration as stop:
        return stop.value
    except RuntimeError as error:
        # A generator turns a StopIteration that merely passes through it into this.
        if isinstance(value, StopIteration) and error.__cause__ is value:
            raise value from value.__cause__
        raise
    return _YIELDED
