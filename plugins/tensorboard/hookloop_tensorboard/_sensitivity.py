"""Ranks modules by their mean gradient norm."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._protos import Summary


@attrs.define
class Sensitivity:
    """Each module's sum of gradient norms over the first steps. Checkpoints store its fields."""

    steps: int = 0
    sums: dict[str, float] = attrs.field(factory=dict)
    updates: dict[str, int] = attrs.field(factory=dict)
    """For a module of a named or repeated update: how many of them have given it a gradient."""

    def add(self, updates: Sequence[Mapping[str, float]], *, ordinary: bool) -> None:
        """Adds one step. A module that had no gradient in an ordinary step counts as 0 there."""
        self.steps += 1
        for norms in updates:
            for module, norm in norms.items():
                self.sums[module] = self.sums.get(module, 0.0) + norm
                if not ordinary:
                    self.updates[module] = self.updates.get(module, 0) + 1

    def state_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, value: field.name != "updates" or value)

    def report(self) -> Iterator[Summary.Value]:
        lines = [f"Mean gradient norm over {self.steps} steps", "", "rank       score  module"]
        scores = {m: total / self.updates.get(m, self.steps) for m, total in self.sums.items()}
        for rank, module in enumerate(sorted(scores, key=lambda m: (-scores[m], m)), 1):
            score = scores[module]
            lines.append(f"{rank:4}  {score:10.4g}  {module}")
            yield summaries.scalar(f"sensitivity/{module}", score)
        yield summaries.text("sensitivity", "\n".join(lines))
