"""Hands the state to the plugin that stores it, and follows each save to its end."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookloop._checkpoints.final_weights import FinalWeights
from hookloop._checkpoints.state import RunState
from hookloop._distributed.topology import Topology
from hookloop._loop.activity import Activity
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._metrics.rows import Rows
from hookloop._plugins.registry import Hooks, Registry

logger = logging.getLogger("hookloop")


class Saver:
    """Owns the save that is under way, and the knowledge of which state was saved last."""

    def __init__(
        self,
        state: RunState | None,
        hooks: Hooks,
        position: Position,
        requests: Requests,
        rows: Rows,
        activity: Activity,
        topology: Topology,
        *,
        registry: Registry,
        prepare_folder: Callable[[], None],
    ) -> None:
        """With no `state`, no plugin stores checkpoints."""
        self._state = state
        self._hooks = hooks
        self._position = position
        self._requests = requests
        self._rows = rows
        self._activity = activity
        self._topology = topology
        self._registry = registry
        self._prepare_folder = prepare_folder
        self._saved: object = None
        self._under_way: tuple[int, Future[Path | None]] | None = None
        self._failure: BaseException | None = None

    def start(self) -> None:
        """Takes the state that training starts from as saved, and tries gathering it.

        State that cannot be stored then fails now, and not after the first hour.
        """
        self._saved = self._moment()
        if self._state is not None:
            self._state.gather()

    def _moment(self) -> object:
        """A value that differs between any two points of a run that have different states."""
        position = self._position
        events = position.epoch_started, position.step_finished, len(position.evaluated)
        return position.step, self._requests.stop, events, len(self._rows.written)

    def save(self) -> None:
        """Saves, unless the last checkpoint holds this very state."""
        self._requests.note_saved()
        self.wait()  # The plugin may have only one buffer, which the last save is still using.
        self._prepare_folder()
        if self._state is None or not any(self._topology.maximum([self._moment() != self._saved])):
            return
        self._activity.enter("checkpoint")
        self._hand_over(self._state.gather())

    @contextmanager
    def keeping_final_weights(self) -> Iterator[None]:
        """Encloses `on_train_end`. If that changes the weights, they get a save of their own."""
        if self._state is None or not self._registry.may_steer("on_train_end"):
            yield
            return
        storable = any(
            getattr(plugin.instance, "keeps_final_weights", False) is True
            for plugin in self._registry.implementers("save_checkpoint")
        )
        weights = FinalWeights(self._state, self._topology, storable=storable)
        yield
        if (state := weights.state_to_save()) is not None:
            self._require_saved()  # Final weights need the checkpoint that they belong to.
            self._prepare_folder()
            self._activity.enter("checkpoint")
            self._hand_over(state)

    def _hand_over(self, state: Mapping[str, Any]) -> None:
        future: Future[Path | None] = Future()
        try:
            outcome = self._hooks.save_checkpoint(state=state)
        except OSError as error:
            future.set_exception(error)
        else:
            if isinstance(outcome, Future):
                future = outcome
            else:
                future.set_result(outcome)
        self._saved, self._under_way = self._moment(), (self._position.step, future)
        self.poll()

    def poll(self) -> None:
        if self._under_way is not None and self._under_way[1].done():
            self.wait()

    def wait(self) -> None:
        if self._under_way is None:
            return
        self._activity.enter("checkpoint")
        step, future = self._under_way
        self._failure = future.exception()
        self._under_way = None
        if self._failure is None:
            self._hooks.on_checkpoint_saved(step=step, path=future.result())
        else:
            self._saved = None
            logger.error("the checkpoint of step %d was not saved: %s", step, self._failure)
            self._hooks.on_checkpoint_failed(step=step, error=self._failure)

    def flush(self) -> None:
        """Waits for the save under way, and for what a plugin still has to do with it."""
        self.wait()
        if self._registry.order("finish_saving"):
            self._activity.enter("checkpoint")
            self._hooks.finish_saving()

    def finish(self) -> None:
        """Raises if the launch's last save has failed, since no later one can make up for it."""
        self.flush()
        self._require_saved()

    def _require_saved(self) -> None:
        self.wait()
        if self._failure is not None:
            raise self._failure
