"""The profiler and the checkpoint IO that a Trainer is given while it is being recorded.

These two plug-in points see what no callback does. Each stand-in passes everything on to the object
that the Trainer had, which gets its place back afterwards.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, SupportsIndex

from hookloop_lightning._telemetry.job import TrainerJob


class StandIn:
    """Passes for `inner`: to `isinstance`, to pickle, and in each attribute that it lacks."""

    _inner: Any

    def __init__(self, inner: Any, **own: object) -> None:
        vars(self).update(own, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._inner.__class__  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A dataset may refer to the Trainer, and is pickled for workers that are spawned."""
        return _itself, (self._inner,)


def _itself(inner: object) -> object:
    return inner


class Action(NamedTuple):
    """What a profiler is told of, such as `[Callback]Timer.on_train_start`."""

    kind: str
    owner: str
    hook: str


SAVE = Action("", "", "save_checkpoint")


@functools.lru_cache(maxsize=4096)
def _parse(name: str) -> Action:
    if not name.startswith("["):
        return Action("", "", name)
    kind, _, rest = name[1:].partition("]")
    owner, _, hook = rest.rpartition(".")
    return Action(kind, owner, hook)


class Listener(Protocol):
    """Is told what the stand-in for the profiler sees."""

    def connected(self) -> None: ...

    def started(self, action: Action) -> bool:
        """Returns whether `stopped` has to be called for this action."""

    def stopped(self, action: Action, error: BaseException | None) -> None: ...

    def finished(self) -> None: ...


class ProfilerStandIn(StandIn):
    """Tells a listener of each action that the Trainer profiles, and times the callbacks."""

    _listener: Listener
    _job: TrainerJob
    _spent_inside: list[float]
    """For each timed action under way, the seconds of the timed actions that it has caused."""

    def __init__(self, inner: Any, listener: Listener, job: TrainerJob) -> None:
        super().__init__(inner, _listener=listener, _job=job, _spent_inside=[0.0])

    def setup(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this once the ranks have met, before it prepares the data."""
        self._listener.connected()
        self._inner.setup(*args, **kwargs)

    def start(self, action_name: str) -> None:
        self._listener.started(_parse(action_name))
        self._inner.start(action_name)

    def stop(self, action_name: str) -> None:
        self._inner.stop(action_name)
        self._listener.stopped(_parse(action_name), None)

    def profile(self, action_name: str) -> Any:
        """A step has some 25 actions, most of which go straight to the Trainer's own profiler."""
        action = _parse(action_name)
        wants_end = self._listener.started(action)
        # A save is timed only to be taken off the cost of the callback that asks for it.
        timed = self._job.add_cost is not None and (action.kind == "Callback" or action == SAVE)
        if wants_end or timed:
            return self._watch(action_name, action, timed=timed)
        return self._inner.profile(action_name)

    @contextmanager
    def _watch(self, action_name: str, action: Action, *, timed: bool) -> Iterator[Any]:
        if timed:
            self._spent_inside.append(0.0)
            start = time.perf_counter()
        error = None
        try:
            with self._inner.profile(action_name) as result:
                yield result
        except BaseException as raised:
            error = raised
            raise
        finally:
            if timed:
                self._charge(action, time.perf_counter() - start)
            self._listener.stopped(action, error)
            del error  # Its traceback holds this frame, and so the model.

    def _charge(self, action: Action, seconds: float) -> None:
        own = seconds - self._spent_inside.pop()
        self._spent_inside[-1] += seconds
        if action.kind == "Callback" and self._job.add_cost is not None:
            self._job.add_cost(action.owner.partition("{")[0], action.hook, own)

    def describe(self) -> None:
        """The last thing that a Trainer does in a call that has gone well."""
        self._inner.describe()
        self._listener.finished()


class CheckpointIOStandIn(StandIn):
    """Runs the methods that are named through `around(method, *args, **kwargs)`."""

    def __init__(self, inner: Any, **arounds: Callable[..., Any]) -> None:
        methods = {
            name: functools.partial(around, getattr(inner, name))
            for name, around in arounds.items()
        }
        super().__init__(inner, **methods)
