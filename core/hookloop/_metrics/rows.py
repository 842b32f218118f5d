"""The row of the current step: the metrics that make up one line of metrics.jsonl."""

from collections.abc import Collection, Mapping
from typing import Any

from hookloop._metrics.metrics import two_sources
from hookloop._metrics.pooled import PooledLosses


class Rows:
    """Owns the current step's row, the scores that wait for it, and each metric's latest value."""

    def __init__(self) -> None:
        self.written: dict[str, float] = {}
        """What has been written for this step so far."""
        self.scores: dict[str, float] = {}
        """The results of evaluations that are in no row yet."""
        self.latest: dict[str, float] = {}
        self._pooled = PooledLosses()

    @property
    def taken(self) -> set[str]:
        """The names that cannot be written again for this step."""
        return {name for name in self.written if not self._pooled.yields(name)}

    def next_step(self) -> None:
        self.written = {}
        self._pooled.next_step()

    def add_scores(self, split: str, scores: Mapping[str, float]) -> None:
        join(scores, self.scores, f"the split '{split}'", "another split")
        self.scores = {**self.scores, **scores}
        self._pooled.note_supplied(scores.keys() - {f"{split}/loss"})

    def pool_loss(self, split: str, sums: tuple[float, float], sets: Collection[str]) -> None:
        self._pooled.add(split, sums, sets)

    def take_scores(self) -> dict[str, float]:
        scores, self.scores = self.scores, {}
        return scores | self._pooled.take()

    def extend(self, step: int, training: Mapping[str, float]) -> dict[str, float]:
        """Adds `training` and the waiting scores to the step's row, and returns what is new."""
        new = join(training, self.scores, "training", "an evaluation")
        earlier = dict.fromkeys([*self.taken, "step"], step)
        join(earlier, new, "an earlier metric", "the task or a plugin")
        self._pooled.note_supplied(training)
        new |= self._pooled.take()
        self.written, self.scores = self.written | new, {}
        self.note_latest(new)
        return new

    def note_latest(self, metrics: Mapping[str, float]) -> None:
        self.latest.update(metrics)

    def state_dict(self) -> dict[str, Any]:
        state = {"waiting": self.scores, "row": self.written, "latest": self.latest}
        return {**state, "pooled": self._pooled.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scores, self.written, self.latest = state["waiting"], state["row"], state["latest"]
        if state["pooled"] is None:
            self._pooled.infer_state([*self.latest, *self.scores])
        else:
            self._pooled.load_state_dict(state["pooled"])


def join(
    first: Mapping[str, float], second: Mapping[str, float], first_source: str, second_source: str
) -> dict[str, float]:
    if shared := first.keys() & second.keys():
        raise two_sources(min(shared), first_source, second_source)
    return {**first, **second}
