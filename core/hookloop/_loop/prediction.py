"""Prediction: one item for each sample, in the data's order, on every rank."""

import itertools
import logging
import time
from collections.abc import Generator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookloop._data.feed import Feed
from hookloop._distributed.topology import Topology
from hookloop._loop.activity import Activity
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.batches import Batch, Batches
from hookloop._loop.forward import Forward
from hookloop._metrics.collected import detached
from hookloop._metrics.metrics import Metrics
from hookloop._model.modules import eval_mode
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")

_MAX_BATCHES_A_ROUND = 8
_SECONDS_PER_LINE = 10.0


class Predictor:
    """Owns the items of the round under way, and the count of all that have been made.

    A round is one call of the `evaluate` hook, whose wrappers may swap other weights in. Between
    rounds the model is as its owner left it. The first round has one batch a rank, and later ones
    have more, so that the swap is paid for less often.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        feed: Feed,
        batches: Batches,
        forward: Forward,
        hooks: Hooks,
        activity: Activity,
        metrics: Metrics,
        topology: Topology,
        auto_size: AutoSize | None,
    ) -> None:
        self._model = model
        self._feed = feed
        self._batches = batches
        self._forward = forward
        self._hooks = hooks
        self._activity = activity
        self._metrics = metrics
        self._topology = topology
        self._auto_size = auto_size
        self._items: list[Any] = []
        self._steps = self._samples = 0
        self._any_left = True
        data = feed.source.data
        is_known = isinstance(data, Sized) and not feed.source.shards_itself
        self._total = len(data) if is_known else None
        self._line_due = time.monotonic() + _SECONDS_PER_LINE

    def rounds(self) -> Generator[list[Any], None, None]:
        """Yields each round's items. It ends without an error when every rank has closed it."""
        while self._any_left:
            if any(self._topology.maximum([False])):
                raise RuntimeError(
                    "another rank has stopped reading the predictions. Every rank must read as "
                    "many as the others, even if only one of them uses the items."
                )
            with self._activity.evaluating("predict"):
                self._hooks.evaluate(split="predict")
            items, self._items = self._items, []
            self._report(len(items))
            try:
                yield items
            except GeneratorExit:
                if self._any_left:
                    self._topology.maximum([True])
                raise

    def evaluate(self, split: str) -> None:
        """The work of the `evaluate` hook in one round."""
        length = min(self._steps + 1, _MAX_BATCHES_A_ROUND)
        with eval_mode(self._forward.model, self._model), torch.no_grad(), self._metrics.muted():
            for _ in range(length):
                self._step()
                if not self._any_left:
                    break

    def _step(self) -> None:
        feed = self._feed
        if self._auto_size is None:
            mine = self._items_of_step(feed, feed.first_number(self._steps))
        else:
            mine = self._auto_size.fit_evaluation(feed, self._steps, self._items_of_step)
        feed.finish_step()
        items, has_data = zip(*self._topology.gather((mine, feed.has_data)), strict=True)
        self._items += itertools.chain.from_iterable(items)
        self._steps, self._any_left = self._steps + 1, any(has_data)

    def _items_of_step(self, feed: Feed, first_number: int) -> list[Any]:
        items = []
        for batch in self._batches.of_step(feed, first_number):
            result = self._forward.predict(batch)
            if not batch.is_padding:
                items += self._checked(items_of(result), batch)
        return items

    def _checked(self, items: list[Any], batch: Batch) -> list[Any]:
        """A loader's batch may have more rows than samples, so its count proves nothing."""
        is_sure = self._total is not None and not (batch.size and batch.size.is_blank)
        if is_sure and len(items) != batch.samples:
            raise ValueError(
                f"predict_batch returned {len(items)} items for a batch of {batch.samples} "
                "samples. Return one item a sample, and several outputs as a dict."
            )
        return items

    def _report(self, new: int) -> None:
        self._samples += new
        if self._topology.rank > 0 or (self._any_left and time.monotonic() < self._line_due):
            return
        self._line_due = time.monotonic() + _SECONDS_PER_LINE
        of_total = "" if self._total is None else f" of {self._total:,}"
        logger.info("predicted %s%s samples", f"{self._samples:,}", of_total)
        if not self._any_left and self._total not in (None, self._samples):
            logger.warning(
                "some samples were dropped on their way into a batch, so the items do not line up "
                "with the dataset. Have predict_batch return each sample's id beside its result."
            )


def items_of(result: object, where: str = "what predict_batch returned") -> list[Any]:
    """Cuts a batch's result into one item a sample. Each tensor is a copy on the CPU."""
    if isinstance(result, Mapping):
        columns = {key: items_of(value, f"its entry {key!r}") for key, value in result.items()}
        lengths = {key: len(column) for key, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"predict_batch returned entries of unequal lengths: {lengths}. Give each one "
                "item a sample."
            )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(result, Tensor) and result.ndim:
        return [row.clone() for row in result.detach().cpu().unbind()]
    if isinstance(result, list) or (isinstance(result, np.ndarray) and result.ndim):
        return [detached(item) for item in result]
    kind = "scalar" if isinstance(result, Tensor | np.ndarray) else type(result).__name__
    raise TypeError(
        f"predict_batch must return a tensor, a list or a dict of these, with one item a sample, "
        f"but {where} is a {kind}."
    )
