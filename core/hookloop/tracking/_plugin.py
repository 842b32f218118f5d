"""The hooks and options that all trackers share."""

from __future__ import annotations

import abc
import logging
import os
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
from attrs.validators import gt, le

from hookloop._config.problems import ConfigError
from hookloop._plugins.markers import hookimpl
from hookloop.tracking._command import send
from hookloop.tracking._connection import Connection, TrackedRun
from hookloop.tracking._errors import explain
from hookloop.tracking._journal import Journal
from hookloop.tracking._process import SenderProcess
from hookloop.tracking._records import Ending, Record, read_records, was_sent
from hookloop.tracking._unseen import updated_records

if TYPE_CHECKING:
    from hookloop import Run

logger = logging.getLogger("hookloop.tracking")


@attrs.define
class _LaunchState:
    """All that the plugin holds during one launch. The next launch starts with a new one."""

    is_tracked: bool = False
    journal: Journal | None = None
    sender: SenderProcess | None = None
    early_media: list[tuple[str, str, bytes, str]] = attrs.field(factory=list)
    """What arrived before training started, when the step was not known yet."""
    failure: str | None = None
    is_refused: bool = False
    """Whether the failure is a `ConfigError`."""


@attrs.define(kw_only=True, slots=False, eq=False)
class Tracker(abc.ABC):
    """A plugin that sends a run to an experiment tracker.

    A subclass is an attrs class that adds its options, `folder_name` and `connect`.
    """

    observer: ClassVar[bool] = True
    folder_name: ClassVar[str]
    """Its folder in the run folder. Its command is `hookloop send-NAME`."""

    name: str | None = None
    """The tracker run's name. Default: that of the run folder, or of the sweep's trial."""
    checkpoints: Literal["none", "last", "kept", "all"] = "none"
    """Which to upload: a finished run's `last`, those that a finished run has `kept`, such as the
    best, or `all` as they are saved."""
    live: bool = True
    """Send while the job trains. With `false`, only the command sends."""
    timeout: float = attrs.field(default=30.0, validator=[gt(0), le(86400)])
    """The most seconds for which a launch waits at its end, while the rest is sent."""

    _launch: _LaunchState = attrs.field(factory=_LaunchState, init=False, repr=False)

    @abc.abstractmethod
    def connect(self, run: TrackedRun) -> Connection:
        """Opens the tracker's run for `run.key`, or creates it. Import the client only here."""

    def fit_name(self, name: str) -> str:
        """`name`, or the nearest that the tracker accepts, also with a number added to it."""
        return name

    def check_destination(self) -> None:  # noqa: B027
        """Raises `ConfigError` if it is plain, without a network, that nothing can be sent."""

    @classmethod
    def send_command(cls, argv: list[str]) -> int:
        """Runs `hookloop send-NAME`, and returns its exit code."""
        return send(cls, argv)

    @hookimpl
    def fetch_run(self, run: Run) -> None:
        """Only a launch that trains fires this, so an evaluation or a replay sends nothing."""
        is_rehearsal = "HOOKLOOP_SMOKE" in os.environ
        self._launch = _LaunchState(is_tracked=run.rank == 0 and not is_rehearsal)
        trackers = [each for each in run.plugins.values() if isinstance(each, Tracker)]
        if sum(each.folder_name == self.folder_name for each in trackers) > 1:
            raise ConfigError(
                f"plugins: two are {self.folder_name} trackers. Keep one. To reach a second "
                f"server, use `hookloop send-{self.folder_name}`."
            )
        if self.live and not is_rehearsal:
            self.check_destination()

    # It comes after the other plugins, since the checkpoint plugin learns the run's id here.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_train_start(self, run: Run) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # The run folder describes this launch already, even if it fails here.
            if self._launch.is_tracked:
                self._begin(run)

    def _begin(self, run: Run) -> None:
        launch = self._launch
        try:
            launch.journal = Journal(run, run.dir / self.folder_name, self._options())
        except (OSError, ConfigError) as error:
            self._give_up(error)
        else:
            while launch.early_media:
                launch.journal.add_media(run.step, *launch.early_media.pop(0))
            self._start_sender(run, launch.journal.record)

    def _options(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: field.init)

    def _start_sender(self, run: Run, record: Record) -> None:
        try:
            self._launch.sender = SenderProcess(self, run.dir, record) if self.live else None
        except OSError as error:
            logger.warning("%s: cannot start the process that sends: %s", self.folder_name, error)

    def _give_up(self, error: Exception) -> None:
        self._launch.is_tracked = False
        logger.warning("%s: this launch sends nothing: %s", self.folder_name, error)

    # This runs first: if another observer fails in this hook, the row is never announced again.
    @hookimpl(tryfirst=True)
    def on_metrics(self, run: Run) -> None:
        if self._launch.journal:
            self._launch.journal.add_event(run.step)
        if self._launch.sender:
            self._launch.sender.relay()

    @hookimpl
    def on_media(self, run: Run, name: str, kind: str, value: Any) -> None:
        if self._launch.is_tracked:
            from hookloop.tracking._media import encode

            media = str(name), kind, *encode(name, kind, value)
            if self._launch.journal:
                self._launch.journal.add_media(run.step, *media)
            else:
                self._launch.early_media.append(media)

    @hookimpl
    def on_checkpoint_saved(self, step: int) -> None:
        if self._launch.journal:
            self._launch.journal.note_saved(step)

    @hookimpl
    def on_checkpoint_uploaded(self, step: int) -> None:
        if self._launch.journal:
            self._launch.journal.note_uploaded(step)

    @hookimpl
    def on_error(self, error: Exception) -> None:
        self._launch.failure = f"{type(error).__name__}: {explain(error)}"
        self._launch.is_refused = isinstance(error, ConfigError)

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        launch = self._launch
        journal, launch.journal = launch.journal, None
        cause = run.stop_reason if run.ending == "stopped" else launch.failure
        ending = Ending(word=run.ending or "failed", time=time.time(), cause=cause)
        if journal:
            journal.end(ending)
            self._send_the_rest(run, journal.record)
        elif launch.is_tracked and not launch.is_refused and run.holds_dir():
            try:
                self._end_without_training(run, ending)
            except (OSError, ConfigError) as error:
                self._give_up(error)

    def _end_without_training(self, run: Run, ending: Ending) -> None:
        """A finished run may not be all sent yet, and a first launch that failed should show."""
        folder = run.dir / self.folder_name
        has_failed_first = ending.word == "failed" and not read_records(folder)
        if not has_failed_first and ending.word != "already_finished":
            return
        failure = ending if has_failed_first else None
        record = updated_records(run.dir, folder, self._options(), failure)[-1]
        if not was_sent(folder, record):
            self._send_the_rest(run, record)

    def _send_the_rest(self, run: Run, record: Record) -> None:
        assert record.ending is not None
        launch = self._launch
        if launch.sender and not launch.sender.is_alive():
            launch.sender.close()
            launch.sender = None
        if launch.sender is None and run.holds_dir():
            self._start_sender(run, record)
        if launch.sender:
            launch.sender.end(record.ending)

    # The wait comes last of all, so that a job that is killed in it has lost nothing.
    @hookimpl(wrapper=True, tryfirst=True)
    def store_run(self) -> Generator[None, object, object]:
        launch, self._launch = self._launch, _LaunchState()
        try:
            return (yield)
        finally:
            if launch.sender:
                launch.sender.wait()
