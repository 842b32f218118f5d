"""How metrics, durations and other people's text are formatted."""

import math
from collections.abc import Mapping

from hookloop.kit import printable

SEPARATOR = " | "


def display_line(line: str) -> str:
    """`line` with its tabs expanded, and with escapes for whatever else a terminal would obey."""
    return printable(line.expandtabs(4))


def encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def number(value: float) -> str:
    return f"{value:.4f}" if 0.1 <= abs(value) < 1000 else f"{value:.4g}"


def amount(value: float) -> str:
    """Three digits and a suffix: 1.23M."""
    # Rounding comes first, or 999,999 would be shown as 1000k.
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= rounded < math.inf:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def named(metrics: Mapping[str, float]) -> list[str]:
    return [
        f"{name} {value:.0f}" if name == "micro_batch_size" else f"{name} {number(value)}"
        for name, value in metrics.items()
    ]


def headline(row: Mapping[str, float]) -> list[str]:
    """The main metrics of a training log line. Any of them may be missing."""
    fields = []
    if "epoch" in row:
        fields.append(f"epoch {row['epoch']:.0f}")
    if "train/loss" in row:
        fields.append(f"loss {number(row['train/loss'])}")
    fields += [f"{name} loss {number(row[f'train/{name}/loss'])}" for name in _updates(row)]
    if "train/lr" in row:
        fields.append(f"lr {row['train/lr']:.3g}")
    fields += main_counters(row)
    if "perf/tokens_per_sec" in row:
        fields.append(f"{amount(row['perf/tokens_per_sec'])} tokens/s")
    elif rate := row.get("perf/steps_per_sec"):
        fields.append(f"{amount(rate)} steps/s" if rate >= 1 else f"{amount(1 / rate)} s/step")
    if "perf/mfu" in row:
        fields.append(f"MFU {100 * row['perf/mfu']:.3g}%")
    return fields


def details(row: Mapping[str, float]) -> list[str]:
    """The training metrics that `headline` lacks, such as the loss of each data source."""
    shown = {"train/loss", "train/lr", *(f"train/{name}/loss" for name in _updates(row))}
    metrics = {
        name.removeprefix("train/"): value
        for name, value in row.items()
        if name.startswith("train/") and name not in shown
    }
    counters = [f"{amount(n)} {name}" for name, n in _counters(row).items() if _is_detail(name)]
    skipped = row.get("count/skipped_steps")
    return named(metrics) + counters + ([f"{skipped:.0f} skipped"] if skipped else [])


def main_counters(row: Mapping[str, float]) -> list[str]:
    return [f"{amount(n)} {name}" for name, n in _counters(row).items() if not _is_detail(name)]


def _updates(row: Mapping[str, float]) -> list[str]:
    """The named updates that have a loss. Unlike a task's own loss terms, they have a rate."""
    losses = (name for name in row if name.startswith("train/") and name.endswith("/loss"))
    names = (name.removeprefix("train/").removesuffix("/loss") for name in losses)
    return [n for n in names if f"train/{n}/lr" in row or f"train/{n}/grad_norm" in row]


def _counters(row: Mapping[str, float]) -> dict[str, float]:
    names = (name for name in row if name.startswith("count/") and name != "count/skipped_steps")
    return {name.removeprefix("count/"): row[name] for name in names}


def _is_detail(counter: str) -> bool:
    """The bar has no room for core's count, throughput's aid, or those by source."""
    return counter in ("samples", "skipped_flops") or "/" in counter
