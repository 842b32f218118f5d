"""Fires the hooks of Lightning's validation, test and prediction loops."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from hookloop_lightning._backstage import Backstage
from hookloop_lightning._batches import EvaluationBatches
from hookloop_lightning._item import Item
from hookloop_lightning._publishing import metric_name

_WORDS = {"val": "validation", "test": "test", "predict": "predict"}
_RETURNED = "hookloop:returned loss"


class Evaluation:
    """Owns one of those three splits: its loaders, and the count of their batches."""

    def __init__(self, backstage: Backstage, split: str) -> None:
        options = backstage.run.config.eval
        caps = {"val": options.max_samples, "test": options.max_test_samples}
        self.batches = EvaluationBatches(backstage.ranks, caps.get(split))
        self._backstage = backstage
        self._hooks = backstage.hooks
        self._logged = backstage.in_evaluation
        self._split = split
        self._word = _WORDS[split]
        self._has_several = False
        self._is_empty = False
        """Lightning fires no hook for a stage whose loaders have no batch."""
        self._seen: Counter[int] = Counter()
        self._has_started = False

    def load(self) -> None:
        loaders = self._backstage.data.request(self._split)
        self._has_several = len(loaders) > 1
        self.batches.use(loaders)
        self._backstage.data.note_lengths(self._split, lengths := self.batches.lengths())
        self._is_empty = not any(self._backstage.ranks.gather(any(lengths)))

    @contextmanager
    def running(self, *, in_fit: bool) -> Iterator[None]:
        """Encloses core's evaluation. One that a pause cuts short leaves nothing behind."""
        backstage, hooks, trainer = self._backstage, self._hooks, self._backstage.trainer
        is_sanity_check = in_fit and backstage.run.step == 0
        if self._split == "test":
            backstage.enter("test")
            backstage.connector.forget_metrics()
            self.load()
        if self._is_empty:
            yield
            return
        if is_sanity_check:
            trainer.sanity_checking = True
            hooks.callbacks("on_sanity_check_start")
        elif self._split == "val":
            trainer.validating = True
            if in_fit:
                hooks.module("on_validation_model_zero_grad")
        before = backstage.attributes.snapshot()
        with backstage.connector.evaluating():
            yield
        if self._has_started:
            self._has_started = False
            self._logged.forget()
            backstage.attributes.undo(before)
        elif hooks.overrides(f"on_{self._word}_model_train"):
            hooks.module(f"on_{self._word}_model_train")
        if is_sanity_check:
            hooks.callbacks("on_sanity_check_end")
            backstage.connector.forget_metrics()
        if in_fit:
            trainer.training = True
            backstage.heed_trainer()

    def start(self) -> None:
        if self._is_empty:
            return
        self._has_started = True
        self._hooks.module(f"on_{self._word}_model_eval")
        self._hooks.both(f"on_{self._word}_start")
        self._hooks.both(f"on_{self._word}_epoch_start")

    def score(self, item: Item, batch: Any) -> None:
        if item.data is None:
            return
        backstage = self._backstage
        backstage.take(item, self._logged)
        backstage.connector.start_batch(item.loader if self._has_several else None)
        outputs = self._run_step(item, batch)
        self._note_loss(outputs)
        self._seen[item.loader] += 1
        backstage.connector.end_batch(evaluated=self._seen[item.loader] - 1)
        backstage.take(None, self._logged)

    def _run_step(self, item: Item, batch: Any) -> Any:
        backstage, word = self._backstage, self._word
        place = (item.index, item.loader) if self._has_several else (item.index,)
        with backstage.attributes.undone() if item.is_padding else nullcontext():
            with backstage.in_full_precision():
                self._hooks.both(f"on_{word}_batch_start", batch, *place)
            outputs = backstage.steps(f"{word}_step", batch, *place)
            with backstage.in_full_precision():
                self._hooks.both(f"on_{word}_batch_end", outputs, batch, *place)
        return outputs

    def _note_loss(self, outputs: object) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point():
            self._logged.add_mean(_RETURNED, loss)

    def end(self) -> dict[str, float]:
        """Returns the split's metrics, under hookloop's names."""
        if self._is_empty:
            return {}
        connector, split = self._backstage.connector, self._split
        connector.reach_epoch_end()
        self._logged.dataloader_idx = None
        self._logged.settle()
        returned = self._logged.take(_RETURNED)
        self._hooks.both(f"on_{self._word}_epoch_end")
        self._logged.settle()
        connector.end_epoch()
        if not self._backstage.trainer.sanity_checking:
            connector.log_epoch()
        logged = self._logged.metrics(on_step=False)["callback"]
        metrics = {metric_name(name, split): float(value) for name, value in logged.items()}
        if (loss := logged.get(f"{split}_loss", returned)) is not None:
            metrics.setdefault(f"{split}/loss", float(loss))
        self._hooks.both(f"on_{self._word}_end")
        connector.reset()
        self._has_started = False
        return metrics

    def predict(self, item: Item, batch: Any) -> Any:
        if not self._has_started:
            self.start()
        elif self._hooks.overrides("on_predict_model_eval"):  # Core sets the modes for each round.
            self._hooks.module("on_predict_model_eval")
        if item.data is None:
            return []
        self._backstage.take(item, self._logged)
        outputs = self._run_step(item, batch)
        if isinstance(outputs, tuple):
            outputs = dict(enumerate(outputs))
        return [] if item.is_padding or outputs is None else outputs

    def end_prediction(self) -> None:
        if self._has_started:
            self._hooks.both("on_predict_epoch_end")
            self._hooks.both("on_predict_end")
