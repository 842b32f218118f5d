"""Validation and test. They leave no trace on the training."""

import itertools
import logging
from collections.abc import Mapping
from types import MappingProxyType

import attrs
import torch
from torch import nn

from hookloop._data.feed import Feed
from hookloop._data.randomness import Randomness
from hookloop._loop.activity import Activity
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.batches import Batches
from hookloop._loop.events import Events
from hookloop._loop.footprint import Footprint
from hookloop._loop.forward import Forward
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows
from hookloop._metrics.sums import means
from hookloop._model.lazy import lazy_modules
from hookloop._model.modules import eval_mode
from hookloop._optim.modes import OptimizerModes

logger = logging.getLogger("hookloop")


@attrs.frozen(kw_only=True, eq=False)
class Evaluator:
    """Owns the order of the work in an evaluation. All state belongs to others."""

    _model: nn.Module
    _modes: OptimizerModes
    _feeds: Mapping[str, Feed]
    _batches: Batches
    _forward: Forward
    _events: Events
    _randomness: Randomness
    _position: Position
    _requests: Requests
    _activity: Activity
    _metrics: Metrics
    _rows: Rows
    _footprint: Footprint
    _auto_size: AutoSize | None

    def evaluate_all(self, kind: str) -> bool:
        """Scores the splits of "val" or "test" that this step lacks. False after a pause."""
        position, activity = self._position, self._activity
        for split in self._splits_of(kind):
            if split not in position.evaluated:
                if self._requests.pause is None:
                    activity.enter("evaluation")
                    self._footprint.mark_evaluation()
                    with self._randomness.preserved(), activity.evaluating(split):
                        self._fire_evaluate(split)
                    activity.enter("events")
                if split not in position.evaluated:
                    return False
        return True

    def evaluate_untrained(self) -> bool:
        """Validates before the first step. False if it could not, or after a pause."""
        if lazy := lazy_modules(self._model):
            logger.warning(
                "eval.at_start is passed over, because it would draw the weights of the lazy "
                "module '%s' and so change the training. Call the model on a dummy batch in "
                "build_model, or give the module its sizes.",
                next(iter(lazy)),
            )
            return False
        return self.evaluate_all("val")

    def _fire_evaluate(self, split: str) -> None:
        with self._modes.evaluating():  # It encloses the plugins that swap in other weights.
            self._events.hooks.evaluate(split=split)

    def evaluate(self, split: str) -> None:
        """The work of the `evaluate` hook."""
        hooks, metrics = self._events.hooks, self._metrics
        with eval_mode(self._forward.model, self._model), torch.no_grad():
            with metrics.evaluating(split):
                hooks.on_eval_start(split=split)
                if not self._score(self._feeds[split]):
                    return  # An exception would keep wrappers from putting back what they swapped.
                self._activity.enter("events")
                totals = metrics.take_split()
            scores = means(totals)
            self._events.seed("derive_metrics")
            hooks.derive_metrics(metrics=scores)
            self._rows.add_scores(split, scores)
            sets = self._splits_of(split.partition("/")[0])
            self._rows.pool_loss(split, totals.get(f"{split}/loss", (0.0, 0.0)), sets)
            self._position.note_evaluated(split)
            hooks.on_eval_end(split=split, metrics=MappingProxyType(scores))
            metrics.drop_collected()

    def _splits_of(self, kind: str) -> list[str]:
        return [split for split in self._feeds if split.partition("/")[0] == kind]

    def _score(self, feed: Feed) -> bool:
        """Goes through the split, a step at a time. False if a pause cut that short."""
        for number in itertools.count():
            if self._auto_size is None:
                self._score_step(feed, feed.first_number(number))
            else:
                self._auto_size.fit_evaluation(feed, number, self._score_step)
            self._metrics.commit()
            feed.finish_step()
            any_left = self._requests.agree(has_data=feed.has_data)
            if not any_left or self._requests.pause is not None:
                break
        feed.rewind()
        return not any_left

    def _score_step(self, feed: Feed, first_number: int) -> None:
        for batch in self._batches.of_step(feed, first_number):
            self._events.fire_for(batch, "on_eval_batch_start")
            self._forward(batch)
            self._events.fire_for(batch, "on_eval_batch_end")
