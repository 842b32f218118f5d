"""Ranks modules by their mean gradient norm."""

from collections.abc import Iterator, Mapping

import attrs

from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._protos import Summary


@attrs.define
class Sensitivity:
    """Each module's sum of gradient norms over the first steps. Checkpoints store its fields."""

    steps: int = 0
    sums: dict[str, float] = attrs.field(factory=dict)

    def add(self, norms: Mapping[str, float]) -> None:
        """A module that had no gradient in a step counts as 0 there."""
        self.steps += 1
        for module, norm in norms.items():
            self.sums[module] = self.sums.get(module, 0.0) + norm

    def report(self) -> Iterator[Summary.Value]:
        lines = [f"Mean gradient norm over {self.steps} steps", "", "rank       score  module"]
        for rank, module in enumerate(sorted(self.sums, key=lambda m: (-self.sums[m], m)), 1):
            score = self.sums[module] / self.steps
            lines.append(f"{rank:4}  {score:10.4g}  {module}")
            yield summaries.scalar(f"sensitivity/{module}", score)
        yield summaries.text("sensitivity", "\n".join(lines))
