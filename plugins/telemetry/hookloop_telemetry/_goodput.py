"""Adds up a run's launches: where the wall time went, and which rank holds the others up."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from hookloop_telemetry._files import (
    RankFiles,
    Record,
    launch_folder,
    launch_numbers,
    ranks_of,
    read,
    saves_log,
)

PARTS = {
    "steps": "Steps kept (goodput)",
    "startup": "Start-up and exit",
    "data_wait": "Data wait",
    "validation": "Validation and test",
    "checkpoint": "Checkpointing",
    "redone": "Redone after a crash",
    "between": "Between launches",
}
IN_A_LAUNCH = [part for part in PARTS if part != "between"]
OF_STEPS = ("steps", "data_wait")


def read_launches(run_dir: Path) -> list[Record]:
    """Rank 0's summary of each launch, with its `number` and its `saves` by step."""
    launches: list[Record] = []
    for number in launch_numbers(run_dir):
        folder = launch_folder(run_dir, number)
        summary = RankFiles(folder, 0).summary()
        if summary is None:
            continue
        # Running a finished run's command again, a week later, has not made the run take a week.
        evaluated = summary["parts_ns"]["validation"]
        if launches and _is_afterwards(launches[-1], summary) and not evaluated:
            continue
        saves = {save["step"]: save["parts_ns"] for save in read(saves_log(folder))}
        launches.append(summary | {"number": number, "saves": saves})
    return launches


def _is_afterwards(before: Record, launch: Record) -> bool:
    """Whether `launch` came after the run had ended well, and did not train."""
    return launch["first_step"] is None and before["outcome"] == "ok"


def _is_fresh_start(before: Record, launch: Record) -> bool:
    """Whether `launch` trains another model, as a library may do in the same folder."""
    return bool(launch["first_step"] == 0 and before["outcome"] == "ok")


def goodput(launches: Sequence[Record]) -> dict[str, int]:
    """The nanoseconds of each of `PARTS`."""
    parts = dict.fromkeys(PARTS, 0)
    for before, after in itertools.pairwise(launches):
        if not (_is_afterwards(before, after) or _is_fresh_start(before, after)):
            # Two hosts' clocks may disagree by more than the gap.
            parts["between"] += max(0, after["start_ns"] - before["end_ns"])
    kept: dict[int, dict[str, int]] = {}
    for trained in _by_model(launches):
        kept |= _kept(trained)
    for launch in launches:
        for part, spent in launch["parts_ns"].items():
            stays = min(spent, kept.get(launch["number"], {}).get(part, 0))
            lost = spent - stays if part in OF_STEPS else 0
            parts[part] += spent - lost
            parts["redone"] += lost
    return parts


def _by_model(launches: Sequence[Record]) -> list[list[Record]]:
    """The launches that trained, divided at each fresh start."""
    models: list[list[Record]] = []
    for launch in launches:
        if launch["first_step"] is not None:
            if not models or _is_fresh_start(models[-1][-1], launch):
                models.append([])
            models[-1].append(launch)
    return models


def _kept(trained: Sequence[Record]) -> dict[int, dict[str, int]]:
    """How much of each launch's step time is in the final weights.

    This goes back from the last launch, each time to the launch that saved the checkpoint which the
    later one resumed from.
    """
    kept = {launch["number"]: launch["parts_ns"] for launch in trained[-1:]}
    step = trained[-1]["first_step"]
    while step and (trained := [launch for launch in trained if launch["first_step"] < step]):
        savers = [launch for launch in trained if step in launch["saves"]]
        source = (savers or trained)[-1]
        first, last, spent = source["first_step"], source["last_step"], source["parts_ns"]
        if savers:
            kept[source["number"]] = source["saves"][step]
        else:  # a launch without this plugin wrote the checkpoint, so go by the steps' numbers
            share = (step - first) / (max(last, step) - first)
            kept[source["number"]] = {part: round(share * spent[part]) for part in OF_STEPS}
        trained, step = trained[: trained.index(source)], first
    return kept


def slowest_rank(run_dir: Path, launch: Record) -> tuple[Record, float] | None:
    """The summary of the rank with the most work of its own, and the median of the others' work."""
    summaries = (files.summary() for files in ranks_of(launch_folder(run_dir, launch["number"])))
    ranks = [each for each in summaries if each and each["own_work_ns"] is not None]
    if len(ranks) < 2:
        return None
    *others, slowest = sorted(ranks, key=lambda summary: summary["own_work_ns"])
    return slowest, statistics.median(summary["own_work_ns"] for summary in others)
