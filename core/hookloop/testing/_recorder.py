"""A plugin that writes down the events."""

from collections.abc import Callable

from hookloop import Run, hookimpl, hookspecs
from hookloop.kit import suggest

EVENTS = [name for name in vars(hookspecs) if name.startswith("on_")]


class EventRecorder:
    """Owns `events`: an `(event, run.step)` for each event named, or for all if none is."""

    observer = True

    def __init__(self, *names: str) -> None:
        self.events: list[tuple[str, int]] = []
        for name in names or EVENTS:
            if name not in EVENTS:
                raise ValueError(f"'{name}' is no event. {suggest(name, EVENTS)}")
            setattr(self, name, self._listener(name))

    def _listener(self, name: str) -> Callable[[Run], None]:
        @hookimpl
        def listen(run: Run) -> None:
            self.events.append((name, run.step))

        return listen
