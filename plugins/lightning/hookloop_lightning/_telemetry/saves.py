"""Follows a Trainer's saves into its checkpoint IO, and into the thread that writes them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hookloop_lightning._internals import swap_wrapped_checkpoint_io
from hookloop_lightning._telemetry.imports import ASYNC_IO, LaunchTracker
from hookloop_lightning._telemetry.stand_ins import CheckpointIOStandIn

if TYPE_CHECKING:
    from hookloop_telemetry import BackgroundWrite, Span

Method = Callable[..., Any]


class SaveFollower:
    """Owns the span of the save under way, and the writes that wait for the background thread."""

    def __init__(self, tracker: LaunchTracker, strategy: Any) -> None:
        self._tracker, self._strategy = tracker, strategy
        self._io = strategy.checkpoint_io
        self._saves: list[tuple[Span, ExitStack]] = []
        self._queued: list[tuple[object, BackgroundWrite]] = []
        self._has_written = False

    @contextmanager
    def installed(self, load: Method, after_teardown: Callable[[], None]) -> Iterator[None]:
        """Puts the stand-in in place. Each checkpoint is read by `load(method, path, ...)`."""

        def teardown(method: Method) -> None:
            try:
                self._wait(method)
            finally:
                after_teardown()

        stand_in = CheckpointIOStandIn(
            self._io, save_checkpoint=self._save, load_checkpoint=load, teardown=teardown
        )
        with ExitStack() as undo:
            if isinstance(self._io, ASYNC_IO):
                inner = self._io.checkpoint_io
                timed = CheckpointIOStandIn(inner, save_checkpoint=self._write)
                swap_wrapped_checkpoint_io(self._io, timed)
                undo.callback(swap_wrapped_checkpoint_io, self._io, inner)
            self._strategy.checkpoint_io = stand_in
            try:
                yield
            finally:
                if self._strategy.checkpoint_io is stand_in:
                    self._strategy.checkpoint_io = self._io

    def begin_save(self) -> None:
        self._tracker.mark()
        block = ExitStack()
        self._saves.append((block.enter_context(self._tracker.saving(always_store=True)), block))

    def end_save(self, error: BaseException | None) -> None:
        stall, block = self._saves.pop()
        with block:
            self._tracker.close(stall, error)

    def _save(self, method: Method, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        for stall, _ in self._saves[-1:]:
            stall.attributes["path"] = str(path)
            if isinstance(self._io, ASYNC_IO):
                self._has_written = True
                self._queued.append((path, self._tracker.begin_write(stall)))
                self._tracker.flush()  # so that a kill in mid-write leaves a span
        method(checkpoint, path, *args, **kwargs)

    def _write(self, method: Method, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Runs in the background thread."""
        entry = next((entry for entry in self._queued if entry[0] == path), None)
        if entry is None:  # Someone has called the checkpoint IO, and not the Trainer.
            method(checkpoint, path, *args, **kwargs)
            return
        self._queued.remove(entry)
        write = entry[1]
        write.begin()
        try:
            method(checkpoint, path, *args, **kwargs)
        except BaseException as error:
            write.end(error)
            raise
        write.end()

    def _wait(self, teardown: Method) -> None:
        self._tracker.mark()
        try:
            teardown()
        finally:
            self._has_written = False
            self._tracker.end_writes()

    def wait_for_writes(self) -> None:
        """After a failure the Trainer is about to wait for them, and then raises their error."""
        if self._has_written:
            with suppress(Exception):
                self._wait(self._io.teardown)
