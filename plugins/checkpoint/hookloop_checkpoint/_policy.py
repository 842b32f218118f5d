"""Which checkpoints are the best, which are kept, and which answer to a name, in any place."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from hookloop import ConfigError
from hookloop_checkpoint._format import Manifest

logger = logging.getLogger("hookloop.checkpoint")

Manifests = Mapping[int, Manifest]
"""By step, newest first."""


@attrs.frozen
class Retention:
    """How many checkpoints a place keeps."""

    newest: int | None
    """None keeps all."""
    best: int


def steps_by_score(metrics: Mapping[int, Mapping[str, float]], metric: str, mode: str) -> list[int]:
    """The steps that have a score, best first. Of two equals, the earlier wins.

    The score of step 0 is a baseline of untrained weights, and does not compete.
    """
    sign = 1 if mode == "min" else -1
    scores = [(sign * row[metric], step) for step, row in metrics.items() if step and metric in row]
    return [step for _, step in sorted(scores)]


def by_score(manifests: Manifests) -> list[int]:
    """The steps that have a score, best first, by the newest checkpoint's `best` option.

    If no checkpoint has that metric, its name may be misspelt, so the option of the checkpoint
    before it is used.
    """
    metrics = {step: each.metrics for step, each in manifests.items() if not each.nonfinite}
    rules = itertools.takewhile(bool, (manifest.best for manifest in manifests.values()))
    return next(filter(None, (steps_by_score(metrics, **rule) for rule in rules if rule)), [])


def steps_to_keep(
    manifests: Manifests,
    newest: int,
    best: int,
    *,
    steps: Sequence[int] = (),
    ours: Sequence[int] = (),
) -> set[int]:
    """Only regular checkpoints count. Any other stays until a later one is as sound as it.

    A folder passes all its `steps`, also those with no manifest, and those that its run wrote.
    """
    steps, ours = steps or list(manifests), ours or list(manifests)
    irregular = {step for step, manifest in manifests.items() if not manifest.is_regular}
    scored = by_score(manifests) if best else []

    def regular(steps: Iterable[int]) -> list[int]:
        return [step for step in steps if step not in irregular]

    finite = [step for step in ours if not manifests[step].nonfinite]
    kept = {*regular(steps)[:newest], *regular(scored)[:best], *scored[:best]}
    return kept | {*ours[:1], *finite[:1], *regular(ours)[:1]}


def steps_named(
    which: int | str, names: Mapping[int, object], manifests: Callable[[], Manifests], place: object
) -> list[int]:
    """The steps that answer to "last", "best" or a step, in order of preference.

    `names` has what to call each checkpoint that is in `place`, by its step.
    """
    if which == "last":
        broken = {step for step, manifest in manifests().items() if manifest.nonfinite}
        if broken >= names.keys():
            raise ConfigError(
                f"no checkpoint in {place} has finite weights. To open one all the same, "
                f"choose its step: {max(broken)}."
            )
        for step in itertools.takewhile(broken.__contains__, names):
            logger.warning("passing over %s, whose weights are not finite", names[step])
        return [step for step in names if step not in broken]
    if which == "best":
        if steps := by_score(manifests()):
            return [step for step in steps if step in names]
        raise ConfigError(
            f"no checkpoint in {place} has a score. Train with plugins.checkpoint.best, "
            "or choose a step."
        )
    if isinstance(which, int) and which in names:
        return [which]
    steps_there = ", ".join(map(str, sorted(names)))
    raise ConfigError(f"{place} has no step {which!r}. Choose from: {steps_there}.")
