"""Ranks a sweep's settings, and puts them in tables."""

import csv
import io
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from hookloop.kit import printable, read_metrics, suggest
from hookloop_sweep._names import short_keys
from hookloop_sweep._record import Point, Record, State, Trial, identity

# Of its trials' states, a setting has the one that comes first here.
_STATES: tuple[State, ...] = (
    *("pruned", "failed", "running", "paused"),
    *("waiting", "skipped", "finished"),
)


@attrs.frozen(eq=False)
class Setting:
    """Owns the trials that differ only in their seed, and their scores."""

    options: Point
    trials: Sequence[Trial]
    scores: Sequence[float]
    """Those of the finished trials or, if there is none, how far the others have come."""

    @property
    def state(self) -> State:
        return min((trial.state for trial in self.trials), key=_STATES.index)

    @property
    def mean(self) -> float | None:
        return sum(self.scores) / len(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over the seeds."""
        if len(self.scores) < 2 or not all(map(math.isfinite, self.scores)):
            return None
        return statistics.stdev(self.scores)

    @property
    def is_ranked(self) -> bool:
        """Only a setting with a score from every seed can be the best."""
        is_whole = self.state == "finished" and len(self.scores) == len(self.trials)
        return is_whole and all(map(math.isfinite, self.scores))


def settings_of(record: Record) -> list[Setting]:
    """In the order in which they were first listed."""
    groups: dict[object, list[Trial]] = {}
    for trial in record.listed:
        groups.setdefault(identity(trial.setting), []).append(trial)
    settings = []
    for trials in groups.values():
        counted = [trial for trial in trials if trial.state == "finished"] or trials
        scores = [score for score in map(record.score_of, counted) if score is not None]
        settings.append(Setting(trials[0].setting, trials, scores))
    return settings


def ranking(record: Record) -> list[Setting]:
    return sorted(settings_of(record), key=lambda s: (not s.is_ranked, record.badness(s.mean)))


def missing_metric(record: Record) -> str | None:
    """What to tell the user if trials have finished, and none has logged the sweep's metric."""
    finished = [trial for trial in record.listed if trial.state == "finished"]
    if not finished or any(trial.curve for trial in record.listed):
        return None
    logged = {name for row in read_metrics(record.run_dir(finished[0])) for name in row}
    return (
        f"sweep.metric: no trial has logged '{record.metric}'. "
        f"{suggest(record.metric, sorted(logged - {'step', 'epoch'}))} "
        "The finished trials are scored again when you change it."
    )


def headline(record: Record) -> str:
    counts = Counter(trial.state for trial in record.listed)
    states = ", ".join(f"{counts[state]} {state}" for state in reversed(_STATES) if counts[state])
    extreme = "last" if record.score == "last" else {"min": "least", "max": "highest"}[record.mode]
    return (
        f"{counted(counts.total(), 'trial')}: {states}. The score is the {extreme} {record.metric}."
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def figure(value: float | None) -> str:
    return "" if value is None else "NaN" if math.isnan(value) else f"{value:#.5g}".rstrip(".")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def first_line(text: str) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:197]}..."


@attrs.frozen
class Table:
    """Owns a table's texts. A column that is empty in every row is left out."""

    header: list[str]
    rows: list[list[str]]
    is_figure: list[bool]

    @classmethod
    def of(cls, columns: Sequence[tuple[str, bool, Sequence[str]]]) -> "Table":
        """A column is its title, whether it holds figures, and its cells."""
        kept = [column for column in columns if any(column[2])]
        rows = [list(row) for row in zip(*(cells for _, _, cells in kept), strict=True)]
        return cls([title for title, _, _ in kept], rows, [is_figure for _, is_figure, _ in kept])

    def part(self, rows: slice) -> "Table":
        cells = zip(*self.rows[rows], strict=True)
        return self.of([*zip(self.header, self.is_figure, cells, strict=False)])

    def lines(self, most: int) -> Iterator[str]:
        top = self.part(slice(most))
        rows = [[printable(cell) for cell in row] for row in (top.header, *top.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = zip(row, widths, top.is_figure, strict=True)
            yield "  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in cells).rstrip()
        if len(self.rows) > most:
            yield f"... and {len(self.rows) - most} more"


def settings_table(record: Record, settings: Sequence[Setting]) -> Table:
    has_seeds = any(len(setting.trials) > 1 for setting in settings)
    ranks = [str(place) * setting.is_ranked for place, setting in enumerate(settings, 1)]
    columns = [("#", True, ranks), *_option_columns([setting.options for setting in settings])]
    columns.append((record.metric, True, [figure(setting.mean) for setting in settings]))
    if has_seeds:
        spreads = ["" if s.spread is None else f"{s.spread:#.2g}".rstrip(".") for s in settings]
        columns.append(("std", True, spreads))
        columns.append(("seeds", True, [f"{len(s.scores)}/{len(s.trials)}" for s in settings]))
    else:
        steps = [str(record.scored_step(setting.trials[0]) or "") for setting in settings]
        columns.append(("at step", True, steps))
    if record.search != "grid":
        names = [setting.trials[0].name.partition("_seed=")[0] for setting in settings]
        columns.append(("trial", False, names))
    return Table.of([*columns, ("state", False, [_remark(setting) for setting in settings])])


def _remark(setting: Setting) -> str:
    """Nothing for a setting that has finished well. A best score must not hide a later NaN."""
    if setting.state != "finished":
        return setting.state
    lasts = [[*trial.curve.values()][-1] for trial in setting.trials if trial.curve]
    odd = [value for value in lasts if not math.isfinite(value)]
    return f"ended at {figure(odd[0])}" if odd else "" if lasts else "finished"


def trials_table(record: Record, settings: Sequence[Setting]) -> Table:
    trials = [trial for setting in settings for trial in setting.trials]
    return Table.of(
        [
            ("trial", False, [trial.name for trial in trials]),
            (record.metric, True, [figure(record.score_of(trial)) for trial in trials]),
            ("at step", True, [str(record.scored_step(trial) or "") for trial in trials]),
            ("time", True, [duration(t.seconds) if t.seconds else "" for t in trials]),
            ("state", False, [trial.state for trial in trials]),
        ]
    )


def _option_columns(points: Sequence[Point]) -> list[tuple[str, bool, list[str]]]:
    names = short_keys(points[0]) if points else {}
    return [(name, False, [point[key] for point in points]) for key, name in names.items()]


def as_csv(record: Record, settings: Sequence[Setting]) -> str:
    """One row for each trial, the best setting's first, with every digit."""
    trials = [trial for setting in settings for trial in setting.trials]
    keys, text = list(trials[0].options) if trials else [], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["trial", *keys, record.metric, "step", "state", "seconds", "cause"])
    for trial in trials:
        values = [trial.options[key] for key in keys]
        score = [record.score_of(trial), record.scored_step(trial)]
        writer.writerow([trial.name, *values, *score, trial.state, trial.seconds, trial.cause])
    return text.getvalue()
