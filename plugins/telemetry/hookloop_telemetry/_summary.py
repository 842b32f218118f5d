"""What the report says of one run, read from its folder, as text that is not yet escaped."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs
from yaml.representer import SafeRepresenter

from hookloop.kit import leaves, read_config, read_metrics, read_warnings
from hookloop_telemetry._chart import Curve
from hookloop_telemetry._files import RankFiles, launch_folder, launch_numbers
from hookloop_telemetry._goodput import PARTS, goodput, read_launches, slowest_rank

RATES = {f"perf/{unit}_per_sec": unit for unit in ("tokens", "samples", "steps")}

_MOST_WARNINGS = 50


@attrs.frozen
class Table:
    """A table's cells as text, for the terminal and for the page."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    labels: int = 1
    """How many columns, from the left, hold words and not numbers."""


def duration(ns: float) -> str:
    for unit, size in (("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6)):
        if ns >= size:
            return f"{ns / size:.{2 if ns < 10 * size else 1}f} {unit}"
    return f"{ns / 1e3:.1f} µs" if ns else "0"


class RunSummary:
    """Owns what was read from one run folder, and turns it into sentences, tables and curves."""

    def __init__(self, run_dir: Path, name: str | None = None) -> None:
        self.dir = run_dir
        self.name = name or str(run_dir)
        """What the user has called the run, which is a URL if the folder is only a copy."""
        # Another training loop leaves only telemetry/.
        is_foreign = launch_numbers(run_dir) and not (run_dir / "config.yaml").exists()
        self.config = {} if is_foreign else _config_as_text(run_dir)
        self.curves, self._unread_lines = _read_curves(run_dir)
        self.warnings = read_warnings(run_dir)
        self.launches = read_launches(run_dir)
        self.parts = goodput(self.launches)
        self.whole = sum(self.parts.values())
        firsts = [each["first_step"] for each in self.launches if each["first_step"] is not None]
        self.restarts: list[int] = []
        for first in firsts[1:]:  # the curves have nothing of what a rollback has withdrawn
            self.restarts = [*(step for step in self.restarts if step < first), first]
        self._stepped = [launch for launch in self.launches if "step" in launch["durations"]]

    def headline(self) -> str:
        if not self.whole:
            return "No telemetry. Declare the plugin 'telemetry' to see where the time goes."
        count = len(self.launches)
        trained = [launch for launch in self.launches if launch["first_step"] is not None]
        step = (trained or self.launches)[-1]["last_step"]
        return (
            f"Goodput {self.parts['steps'] / self.whole:.1%} of {duration(self.whole)}, "
            f"to step {step:,} in {count} launch{'es' * (count > 1)}."
        )

    def remarks(self) -> Iterator[str]:
        if self._stepped and (found := slowest_rank(self.dir, self._stepped[-1])):
            rank, others = found
            yield (
                f"Slowest: rank {rank['rank']} on {rank['host']}, with "
                f"{duration(rank['own_work_ns'])} of its own work in a step. "
                f"The others' median is {duration(others)}."
            )
        if count := len(self._unread_lines):
            numbers = ", ".join(map(str, self._unread_lines[:5])) + ", ..." * (count > 5)
            lines = f"{count:,} line{'s' * (count > 1)}"
            yield f"Left out: {lines} of metrics.jsonl that cannot be read ({numbers})."
        for number in launch_numbers(self.dir):
            if RankFiles(launch_folder(self.dir, number), 0).summary() is None:
                yield f"Left out: launch {number}, whose rank-0.json is missing or damaged."

    def warnings_table(self) -> Table:
        """Each warning and error once, with its first time and step. Of many, the latest."""
        alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for entry in self.warnings:
            alike.setdefault((entry["level"], entry["message"]), []).append(entry)
        rows = []
        for (level, message), entries in list(alike.items())[-_MOST_WARNINGS:]:
            first, ranks = entries[0], sorted({entry["rank"] for entry in entries})
            when = first["time"][:19].replace("T", " ")
            step = "" if first["step"] is None else f"{first['step']:,}"
            where = ", ".join(map(str, ranks[:4])) + ", ..." * (len(ranks) > 4)
            rows.append((when, step, where, f"{len(entries):,}", f"{level}: {message}"))
        if left_out := len(alike) - len(rows):
            rows.insert(0, ("", "", "", "", f"{left_out:,} earlier ones are in warnings*.jsonl."))
        return Table(("First at (UTC)", "Step", "Ranks", "Times", "Message"), [*rows], labels=5)

    def goodput_table(self) -> Table:
        spent = [(PARTS[part], ns) for part, ns in self.parts.items()] + [("Wall time", self.whole)]
        rows = [(label, duration(ns), f"{ns / self.whole:.1%}") for label, ns in spent]
        return Table(("Part", "Time", "Share"), [*rows])

    def costs_table(self, hooks: int | None = None) -> Table:
        """Each plugin's total, then its costliest `hooks`."""
        plugins: dict[str, Counter[str]] = {}
        for cost in (cost for launch in self.launches for cost in launch["costs"]):
            plugins.setdefault(cost["plugin"], Counter())[cost["hook"]] += cost["ns"]
        steps = sum(launch["durations"]["step"]["count"] for launch in self._stepped)
        running = self.whole - self.parts["between"]
        rows: list[tuple[str, ...]] = []
        for plugin, costs in sorted(plugins.items(), key=lambda each: -each[1].total()):
            lines = [(plugin, "all hooks", costs.total())]
            lines += [("", hook, ns) for hook, ns in costs.most_common(hooks)]
            for name, hook, ns in lines:
                a_step = duration(ns / steps) if steps else ""
                rows.append((name, hook, duration(ns), a_step, f"{ns / running:.2%}"))
        return Table(("Plugin", "Hook", "Time", "Per step", "Share"), rows, labels=2)

    def launches_table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        for launch in self.launches:
            silent = "running or killed" if launch is self.launches[-1] else "killed"
            first, last = launch["first_step"], launch["last_step"]
            rows.append(
                (
                    str(launch["number"]),
                    f"{datetime.fromtimestamp(launch['start_ns'] / 1e9, UTC):%Y-%m-%d %H:%M:%S}",
                    launch["outcome"] or silent,
                    "" if first is None else f"{first:,} to {last:,}",
                    str(launch["world_size"]),
                    duration(launch["end_ns"] - launch["start_ns"]),
                )
            )
        return Table(("Launch", "Start (UTC)", "Outcome", "Steps", "Ranks", "Time"), rows, labels=3)

    def spans_table(self) -> Table:
        """Of the last launch that took a step, on rank 0."""
        columns = ("mean", "min", "p50", "p90", "p99", "max")
        rows = [
            (name, f"{found['count']:,}", *(duration(found[f"{each}_ns"]) for each in columns))
            for launch in self._stepped[-1:]
            for name, found in launch["durations"].items()
        ]
        return Table(("Span", "Count", *map(str.capitalize, columns)), rows)

    def pace(self) -> Curve:
        """Steps a second from one stored step to the next, for a run with no `perf/` metrics."""
        rates: dict[int, float] = {}
        for launch in self._stepped:
            spans = RankFiles(launch_folder(self.dir, launch["number"]), 0).closed_spans()
            starts = [
                (s["attributes"]["step"], s["start_ns"]) for s in spans if s["name"] == "step"
            ]
            rates = {step: rate for step, rate in rates.items() if step <= launch["first_step"]}
            for (step, start), (later, end) in itertools.pairwise(starts):
                rates[later - 1] = (later - step) * 1e9 / max(end - start, 1)
        curve = Curve()
        for step, rate in rates.items():
            curve.add(step, rate)
        return curve


def _config_as_text(run_dir: Path) -> dict[str, str]:
    """Each option by its dotted name. A list, or a section with nothing in it, is one option."""
    options = leaves(
        read_config(run_dir),
        split=lambda value: value if isinstance(value, dict) and value else None,
    )
    return {".".join(map(str, keys)): _inline(value) for keys, value in options}


def _inline(value: object) -> str:
    """`value` on one line, with numbers, flags and null spelt as config.yaml spells them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return str(SafeRepresenter().represent_data(value).value)


def _read_curves(run_dir: Path) -> tuple[dict[str, Curve], list[int]]:
    """The curves to draw, and the numbers of the lines of metrics.jsonl that cannot be read."""
    curves: defaultdict[str, Curve] = defaultdict(Curve)
    unread: list[int] = []
    for row in read_metrics(run_dir, on_unreadable=unread.append):
        for name in filter(_is_drawn, row):
            curves[name].add(int(row["step"]), row[name])
    return dict(curves), unread


def _is_drawn(name: str) -> bool:
    is_loss = name.startswith(("train/", "val/")) and name.endswith("/loss")
    return is_loss or name in RATES
