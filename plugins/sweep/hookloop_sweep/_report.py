"""What is said about a sweep at its end, and by `hookloop report`."""

import os
from collections.abc import Iterator
from pathlib import Path

from hookloop.kit import printable
from hookloop_sweep._page import page
from hookloop_sweep._record import Record
from hookloop_sweep._results import first_line, headline, ranking, settings_table, trials_table

_MOST_ROWS = 20
_MOST_CAUSES = 5


def report(folder: str | os.PathLike[str]) -> tuple[str, str]:
    """The summary of the sweep in `folder` as text, and its page as HTML. It may be running."""
    record = Record.read(Path(folder))
    for trial in record.listed:
        trial.curve = record.read_curve(trial, record.metric)
        if trial.state == "running" and record.is_abandoned():
            trial.state = "paused"
    return summary(record), page(record)


def summary(record: Record) -> str:
    return "\n".join(map(printable, _lines(record)))


def _lines(record: Record) -> Iterator[str]:
    settings = ranking(record)
    yield f"{shown(record.folder)}: {headline(record)}"
    tables = [settings_table(record, settings)]
    if len(settings) == 1 and len(record.listed) > 1:  # Only the seed is varied.
        tables.append(trials_table(record, settings))
    for table in tables:
        yield from ("", *(f"  {line}" for line in table.lines(_MOST_ROWS)))

    failures: dict[str, list[str]] = {}
    for trial in record.listed:
        if trial.state == "failed":
            failures.setdefault(first_line(trial.cause), []).append(trial.name)
    logs = {trial.name: record.log(trial) for trial in record.listed}
    for cause, (name, *others) in list(failures.items())[:_MOST_CAUSES]:
        yield from ("", f"{name}{f' and {len(others)} more' * bool(others)} failed: {cause}")
        if logs[name].exists():
            yield f"  Its output is in {shown(logs[name])}"
    if len(failures) > _MOST_CAUSES:
        yield from ("", "The page has the causes of the other failures.")


def shown(path: Path) -> Path:
    """Relative to the working directory, if it lies in that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
