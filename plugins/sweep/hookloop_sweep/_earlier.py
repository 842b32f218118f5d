"""Takes over the trials that earlier commands have left in the sweep's folder."""

import itertools
import json
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from hookloop import ConfigError
from hookloop.kit import lock_run_folder
from hookloop_sweep._configs import LENGTHS, Variant
from hookloop_sweep._record import Record, Trial

logger = logging.getLogger("hookloop.sweep")


def take_over(record: Record, variants: Mapping[Trial, Variant], *, accept_changes: bool) -> None:
    """Gives each trial the state from which this command goes on, or refuses a changed config."""
    for trial in record.trials:
        if trial.state == "running":
            _settle(record, trial)
    for trial in variants:
        if trial.state in ("failed", "skipped") or not record.run_dir(trial).exists():
            trial.state, trial.cause = "waiting", ""
    if not accept_changes:
        _refuse_changes({t: variant for t, variant in variants.items() if t.state != "waiting"})
    for trial, variant in variants.items():
        changes = _changes(trial.maths, variant.maths)
        if trial.state == "waiting" and changes:
            set_aside(record, trial)  # The config has been mended since the trial failed.
        elif trial.state == "finished" and any(_is_longer(k, *each) for k, each in changes.items()):
            trial.state = "paused"
        elif trial.state in ("finished", "pruned") and (accept_changes or not changes):
            trial.maths, trial.digest = variant.maths, variant.digest


def set_aside(record: Record, trial: Trial) -> None:
    """Moves the trial's folder to `earlier/`, so that it starts again and nothing is lost."""
    if record.run_dir(trial).exists():
        places = (record.folder / "earlier" / str(n) / trial.name for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        record.run_dir(trial).rename(place)
    trial.seconds = 0.0


def _settle(record: Record, trial: Trial) -> None:
    """The sweep was killed while this trial ran, which may still be saving, or have finished."""
    for attempt in itertools.count():
        try:
            lock_run_folder(record.run_dir(trial)).close()
            break
        except FileNotFoundError:
            break
        except ConfigError:
            if attempt == 0:
                logger.info("waiting for the job in %s to end", record.run_dir(trial))
            time.sleep(0.2)
    status = record.status(trial)
    # One that can resume is launched again, which also completes an upload that was cut short.
    is_over = status.get("finished_at") is not None and not status["resumable"]
    trial.state = "finished" if is_over else "paused"


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (old.get(key, ...), new.get(key, ...)) for key in {**old, **new}}
    return {key: pair for key, pair in pairs.items() if _shown(pair[0]) != _shown(pair[1])}


def _shown(value: object) -> str:
    return "(default)" if value is ... else json.dumps(value, ensure_ascii=False)


def _is_longer(key: str, old: Any, new: Any) -> bool:
    return key in LENGTHS and bool((new or math.inf) > (old or math.inf))


def _refuse_changes(variants: Mapping[Trial, Variant]) -> None:
    lines: dict[str, str] = {}
    for trial, variant in variants.items():
        # Under a schedule that decays, a lengthened run differs from one that was long at first.
        may_grow = variant.maths.get("schedule.use") == "constant"
        for key, (old, new) in _changes(trial.maths, variant.maths).items():
            if not (may_grow and _is_longer(key, old, new)):
                lines.setdefault(key, f"  {key}: {_shown(old)} -> {_shown(new)}")
    if lines:
        raise ConfigError(
            "the config differs from the one that this sweep's trials have run with:",
            *lines.values(),
            "Their scores would not compare with new ones. Undo the changes, choose another "
            "run.dir, or go on with those trials by --accept-changes.",
        )
