"""The training loop: epochs, steps, and what happens between two steps."""

import attrs

from hookloop._checkpoints.attributes import EpochAttributes
from hookloop._checkpoints.held import HeldObjects
from hookloop._config.schema import Config
from hookloop._data.feed import Feed
from hookloop._loop.evaluation import Evaluator
from hookloop._loop.events import Events
from hookloop._loop.length_check import LengthCheck
from hookloop._loop.position import Position
from hookloop._loop.quiet_steps import QuietSteps
from hookloop._loop.requests import Requests
from hookloop._loop.row_writer import RowWriter
from hookloop._loop.sampling import Sampling
from hookloop._loop.saver import Saver
from hookloop._loop.train_step import TrainStep
from hookloop._loop.transaction import Transaction
from hookloop._optim.modes import OptimizerModes
from hookloop._optim.rates import Rates


@attrs.frozen(kw_only=True, eq=False)
class Loop:
    """Owns the order of steps, validations, rows and saves. All state belongs to others."""

    _config: Config
    _position: Position
    _requests: Requests
    _quiet_steps: QuietSteps | None
    _feed: Feed
    _events: Events
    _transaction: Transaction
    _sampling: Sampling | None
    _train_step: TrainStep
    _rates: Rates
    _modes: OptimizerModes
    _evaluator: Evaluator
    _row_writer: RowWriter
    _length_check: LengthCheck
    _saver: Saver
    _attributes: EpochAttributes
    _held: HeldObjects

    def train(self) -> bool:
        """Runs to the end and returns True, or to a pause and returns False."""
        events, position, requests = self._events, self._position, self._requests
        self._modes.train()
        events.fire("on_train_start")
        self._attributes.finish_resuming(epoch_started=position.epoch_started)
        self._held.finish_resuming()
        self._saver.start()
        self._agree()
        if not position.step_finished:  # The last launch paused in a validation.
            self._finish_step()
        if position.step == 0 and self._config.eval.at_start:
            self._validate_at_start()

        while not self.done() and requests.pause is None:
            if not position.epoch_started:
                self._start_epoch()
            with self._transaction:
                events.fire("on_step_start")
                self._train_step()  # By default this is one update: see step.py.
            events.fire("on_step_end")
            self._agree_after_step()
            self._finish_step()

        finished = self._finish_training()
        self._saver.finish()
        return finished

    def done(self) -> bool:
        return self._requests.stop is not None or self._position.at_end

    def _finish_training(self) -> bool:
        """Saves, and unless the run is only pausing, fires `on_train_end` and scores the test."""
        # A request to stop may have come too late for its step's own validation.
        validated = self.done() and self._validate_and_log()
        self._saver.save()
        if not validated or self._requests.pause is not None:
            return False
        self._position.end_training()
        self._modes.eval()
        with self._saver.keeping_final_weights():
            self._events.fire("on_train_end")
        tested = self._evaluator.evaluate_all("test")
        self._row_writer.write()
        return tested

    def _finish_step(self) -> None:
        """Validates, writes the row, ends the epoch and saves, each where it is due."""
        if not self._validate_and_log():
            self._agree()  # The validations before the pause may have made requests.
            return
        if self._position.epoch_over:
            self._end_epoch()
        if self._row_writer.has_written:  # More events have fired, and may have made requests.
            self._agree()
        self._position.finish_step()
        self._saver.poll()
        if self._requests.save and not self.done():
            self._saver.save()

    def _validate_at_start(self) -> None:
        if self._evaluator.evaluate_untrained():
            self._row_writer.write_scores()
        self._agree()

    def _validate_and_log(self) -> bool:
        """Returns False if a pause has interrupted the validation."""
        step, epoch_over = self._position.step, self._position.epoch_over
        every = self._config.eval.every
        due = epoch_over if every == "epoch" else every is not None and step % every == 0
        due = due or self.done()
        if due and not self._evaluator.evaluate_all("val"):
            return False
        if due or epoch_over or step % self._config.train.log_every == 0:
            self._row_writer.write()
        return True

    def _start_epoch(self) -> None:
        with self._attributes.watching():
            self._events.fire("on_epoch_start")
        if self._sampling is not None:
            self._sampling.start_epoch(self._rates)
        self._position.start_epoch()

    def _end_epoch(self) -> None:
        with self._attributes.watching():
            self._events.fire("on_epoch_end")
        self._row_writer.write()  # What that event has logged belongs to this step.
        self._length_check.after_epoch()
        self._rates.end_epoch()
        self._position.next_epoch()
        self._feed.next_epoch()

    def _agree_after_step(self) -> None:
        if self._quiet_steps is not None and self._quiet_steps.was_quiet():
            self._position.note_data(any_left=True)
        else:
            self._agree()

    def _agree(self) -> None:
        """Afterwards all ranks have the same requests, and know whether the epoch is over."""
        self._position.note_data(any_left=self._requests.agree(has_data=self._feed.has_data))
