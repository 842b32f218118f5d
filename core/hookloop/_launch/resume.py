"""Carries a run on from a checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

from hookloop._checkpoints.outside import OutsideParameters
from hookloop._checkpoints.state import RunState, has_progress, settings_of
from hookloop._data.feed import Feed
from hookloop._launch.changes import review_changes
from hookloop._launch.recipe import Recipe
from hookloop._loop.owners import Owners

logger = logging.getLogger("hookloop")

_BATCHING = (
    "train.batch_size",
    "train.drop_last",
    "train.accumulate",
    "train.start_batch_size",
    "train.ramp_steps",
)


def resume(
    saved: Mapping[str, Any],
    state: RunState,
    recipe: Recipe,
    owners: Owners,
    feed: Feed,
    *,
    accept_changes: bool,
) -> None:
    """Restores `saved`, unless the config has changed its maths, and says what follows."""
    if not has_progress(saved):
        restore(saved, state, owners, feed)
        if start := saved.get("start"):
            _start_at(start["step"], start["epoch"], state, owners)
        return
    earlier = settings_of(saved)
    _recognise_data(saved, state, owners, feed)
    review_changes(earlier, recipe, state.maths, accept=accept_changes)
    restore(saved, state, owners, feed)
    state.load_training_weights(saved)
    logger.info("resumed at step %d", owners.position.step)
    lengths = owners.position.total_steps, earlier["total_steps"]
    if lengths[0] != lengths[1] and owners.requests.stop is None:
        logger.info(
            "the run now has %s steps, not %s. The schedule is laid out as if it had always "
            "had them, which gives the next update a rate of %.3g",
            *(total or "an unknown number of" for total in lengths),
            (owners.setup.optimizers[0].param_groups[0].get("lr") or 0.0)
            * owners.requests.lr_scale,
        )


def _start_at(step: int, epoch: int, state: RunState, owners: Owners) -> None:
    """Carries on from where another trainer has left the weights."""
    owners.position.seek(step, epoch)
    for optimizer in state.optimizers:
        optimizer.restore(None, changed=False)  # This takes its schedule to that step.


def _recognise_data(saved: Mapping[str, Any], state: RunState, owners: Owners, feed: Feed) -> None:
    """A dataset whose length follows the epoch may be passed in again, as the save left it.

    The user has not changed it then, so it counts as having the length that it was built with.
    """
    facts, earlier = feed.source.fixed_facts(), settings_of(saved)["maths"]
    as_built = {key: earlier.get(key) for key in facts}
    if facts != as_built and facts == saved["rank"]["data"].get("facts"):
        state.maths.update(as_built)
        if all(earlier.get(key) == state.maths.get(key) for key in _BATCHING):
            owners.position.count_steps([saved["loop"]["length"]["epoch_steps"]])


def restore(saved: Mapping[str, Any], state: RunState, owners: Owners, feed: Feed) -> None:
    is_whole, position = has_progress(saved), owners.position
    saved = state.forms.put_back(saved)
    if is_whole and "training_weights" in saved:  # Not every optimizer stores its mode.
        state.modes.train()
    state.load_weights(saved)
    if not is_whole:
        return
    state.load_progress(saved)
    _count_steps(saved, state, owners, feed)
    earlier = settings_of(saved)
    changed = earlier["maths"] != state.maths or earlier["total_steps"] != position.total_steps
    state.load_plugins_and_optimizers(saved, changed=changed)
    # This comes after the plugins' states, on which the data's length may depend.
    if feed.end_epoch_if_data_shrank(position.epoch):
        position.reopen_step()
    position.note_data(any_left=owners.requests.agree(has_data=feed.has_data))


def restore_without_training(
    saved: Mapping[str, Any], state: RunState, recipe: Recipe, owners: Owners, feed: Feed
) -> None:
    """Takes from the checkpoint what a launch with no training data or optimizer would lack."""
    restore(saved, state, owners, feed)
    if not has_progress(saved):
        return
    state.keep_scored_weights(saved)
    if not owners.position.total_steps or feed.source.steps_left({}) == 0:
        owners.position.keep_total(settings_of(saved)["total_steps"])
    if not state.optimizers:
        outside = OutsideParameters(recipe.registry.instances)
        for optimizer in state.forms.put_back(saved)["optimizers"]:
            outside.load_by_path(optimizer.get("outside"))


def _count_steps(saved: Mapping[str, Any], state: RunState, owners: Owners, feed: Feed) -> None:
    """Unless the data or its batching has changed, the run is as long as an unbroken one."""
    position, earlier = owners.position, settings_of(saved)
    keys = (*_BATCHING, *feed.source.fixed_facts())
    same_data = all(earlier["maths"].get(key) == state.maths.get(key) for key in keys)
    if not (same_data and position.keep_count(saved["loop"].get("length") or _length_of(earlier))):
        position.recount_steps(owners.topology.gather(feed.steps_left(position.epoch)))
    counted = owners.metrics.counted().get("tokens", 0)  # This serves a run that had no budget.
    position.note_tokens(saved["loop"].get("length", {}).get("tokens", counted))


def _length_of(earlier: Mapping[str, Any]) -> dict[str, Any] | None:
    """An early checkpoint has only the run's total, which may show the steps of an epoch."""
    total, epochs = earlier["total_steps"], earlier["config"]["train"].get("epochs")
    if not total or not epochs or total % epochs:
        return None
    return {"epoch_steps": total // epochs, "extra_steps": 0}
