"""Checks that a plugin treats a loss alike as a tensor, as a `Mean` and in a mapping."""

import math
from collections.abc import Mapping

import attrs

from hookloop import Mean
from hookloop.testing._trial import EXTRA_ENTRY, LossReader, Probe, Trial, rows

_FIX = "compute_loss may return a tensor, a Mean or a mapping of these. Handle all three."


def check_loss_forms(trial: Trial, straight: Probe) -> None:
    """`straight` has watched a run of the trial whose loss was a tensor."""
    for form in ("Mean", "mapping"):
        config = trial.config | {"task": trial.config["task"] | {"loss_form": form}}
        reader = LossReader()
        try:
            probe = attrs.evolve(trial, config=config).launch(form, Probe(), reader)
        except Exception as error:
            raise AssertionError(
                f"it fails where the loss is a {form}: {error!r}. {_FIX}"
            ) from error
        for result in reader.results:
            _check_nothing_is_lost(result, form)
        _check_same_losses(straight, probe, form)


def _check_nothing_is_lost(result: object, form: str) -> None:
    entries = result if isinstance(result, Mapping) else {"loss": result}
    if form == "mapping" and EXTRA_ENTRY not in entries:
        raise AssertionError(
            "it drops the other entries where the loss is a mapping, and with them the task's "
            'metrics. Return the whole mapping, with a new "loss".'
        )
    if not isinstance(entries["loss"], Mean):
        raise AssertionError(
            f"it drops the weight where the loss is a {form}, so a mean over tokens would count as "
            "one over samples. Return Mean(new_value, loss.weight)."
        )


def _check_same_losses(straight: Probe, probe: Probe, form: str) -> None:
    """Up to rounding, since a plugin may do its sums in another order for another form."""
    written = rows(probe.run)
    for step, row in rows(straight.run).items():
        for name in ("train/loss", "val/loss"):
            one, other = (each.get(name, math.nan) for each in (row, written.get(step, {})))
            if math.isfinite(one) and not math.isclose(one, other, rel_tol=1e-3):
                raise AssertionError(
                    f"it trains differently where the loss is a {form}: {name} at step {step} is "
                    f"{other:.6g}, and {one:.6g} where it is a tensor. {_FIX}"
                )
