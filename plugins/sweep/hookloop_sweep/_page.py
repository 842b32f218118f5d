"""A sweep's report as one HTML page. It has no script and loads nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from hookloop_sweep._axes import Axis
from hookloop_sweep._charts import Mark, curves, scatter, thinned
from hookloop_sweep._names import spelt
from hookloop_sweep._record import Record, Trial
from hookloop_sweep._results import (
    Setting,
    Table,
    counted,
    figure,
    headline,
    ranking,
    settings_table,
    trials_table,
)

_COLOURED = 5
"""How many of the best settings have a colour of their own."""
_OPEN_ROWS = 15

# `hookloop report` knows by the first line that it may replace the file.
_HEAD = """<!doctype html><meta name="generator" content="hookloop report">
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: auto; padding: 20px;
  overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 26px 0 0 }
h3 { font-size: 14px; margin: 12px 0 2px } p { margin: 4px 0 } figure { margin: 0 }
pre { white-space: pre-wrap; margin: 12px 0 0 } summary { cursor: pointer; margin: 8px 0 }
.charts { display: grid; gap: 0 24px;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--width), 100%), 1fr)) }
.table { overflow-x: auto; margin-top: 8px; overflow-wrap: normal }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 22px 3px 0; text-align: left; border-bottom: 1px solid #8883 }
th, summary, .key { color: #78818b; font-weight: 500 } .key span { margin-right: 16px }
.figure { text-align: right; white-space: nowrap }
i { display: inline-block; width: 10px; height: 10px; border-radius: 50%; margin-right: 6px;
  background: currentColor }
tr > :first-child { padding: 0 }
svg { width: 100% } text { fill: #78818b; font-size: 11px } .grid { stroke: #8882 }
g { fill: currentColor; stroke: currentColor } .curve { fill: none; stroke-width: 1.7 }
.cross { stroke-width: 1.6 } circle, .beyond { stroke: none }
.place-1 { color: #2a78c2 } .place-2 { color: #e08a1e } .place-3 { color: #2f9e6e }
.place-4 { color: #c2508f } .place-5 { color: #7b61c9 } .failed { color: #d1495b }
.other, .unfinished { color: #8a939d } g.other, g.unfinished, g.failed { opacity: .55 }
.other .curve, .unfinished .curve, .failed .curve { stroke-width: 1 }
.unfinished .curve { stroke-dasharray: 3 3 }
.unfinished circle { fill: transparent; stroke: currentColor }
i.unfinished { background: none; box-shadow: inset 0 0 0 1.5px }
g:hover { color: CanvasText; opacity: 1 } g:hover .curve { stroke-width: 2.5 }
</style>"""


def page(record: Record) -> str:
    settings, title = ranking(record), escape(record.folder.resolve().name)
    styles = {setting: _style(setting, place) for place, setting in enumerate(settings, 1)}
    # The best come last, so that they are drawn on top.
    marks = {t: _mark(record, t, styles[s]) for s in reversed(settings) for t in s.trials}
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1><p>{escape(headline(record))}</p>"]
    parts += _ranking(settings_table(record, settings), [*styles.values()])
    charts = "\n".join([_curves(record, marks), *_against_options(record, marks)])
    parts += ["<h2>Curves</h2>", _key(charts), charts]
    parts += _failures(record)
    by_trial = [marks[trial].style for setting in settings for trial in setting.trials]
    table = _table(trials_table(record, settings), by_trial)
    parts.append(f"<h2>Trials</h2><details><summary>Every trial</summary>{table}</details>")
    return "\n".join([*parts, "</html>\n"])


def _style(setting: Setting, place: int) -> str:
    return f"place-{place}" if setting.is_ranked and place <= _COLOURED else "other"


def _mark(record: Record, trial: Trial, style: str) -> Mark:
    score = figure(record.score_of(trial))
    lines = [trial.name, spelt(trial.options), f"{trial.state}, {record.metric} {score or 'none'}"]
    if trial.state != "finished":
        style = "failed" if trial.state == "failed" else "unfinished"
    return Mark(style, "\n".join(lines))


def _ranking(table: Table, styles: Sequence[str]) -> Iterator[str]:
    yield _table(table.part(slice(_OPEN_ROWS)), styles)
    if rest := styles[_OPEN_ROWS:]:
        yield f"<details><summary>{counted(len(rest), 'more setting')}</summary>"
        yield f"{_table(table.part(slice(_OPEN_ROWS, None)), rest)}</details>"


def _curves(record: Record, marks: Mapping[Trial, Mark]) -> str:
    charts = []
    for metric in dict.fromkeys([record.metric, "train/loss"]):
        is_own = metric == record.metric
        lines = [
            (mark, thinned(trial.curve if is_own else record.read_curve(trial, metric)))
            for trial, mark in marks.items()
        ]
        if lines := [(mark, points) for mark, points in lines if points]:
            lower_is_better = not is_own or record.mode == "min"
            charts.append(curves(f"{metric}, by step", lines, lower_is_better=lower_is_better))
    if not charts:
        return "<p>Nothing is logged yet.</p>"
    return f'<div class="charts" style="--width: 420px">{"".join(charts)}</div>'


def _key(charts: str) -> str:
    """Explains each kind of mark that the charts have."""
    names = {f"place-{place}": f"#{place}" for place in range(1, _COLOURED + 1)}
    names |= {"other": "other finished", "unfinished": "pruned or unfinished", "failed": "failed"}
    entries = {style: f'<i class="{style}"></i>{name}' for style, name in names.items()}
    entries |= {"beyond": "&#9650; beyond the axis", "cross": "&#215; no finite value"}
    used = [entry for style, entry in entries.items() if f'class="{style}"' in charts]
    used += ["Point at a trial to see its values."] * bool(used)
    return f'<p class="key">{" ".join(f"<span>{entry}</span>" for entry in used)}</p>'


def _against_options(record: Record, marks: Mapping[Trial, Mark]) -> Iterator[str]:
    """A failed trial is a cross, even if it had a score, to show where training breaks."""
    scores = {t: math.nan if t.state == "failed" else record.score_of(t) for t in marks}
    drawn = {trial: score for trial, score in scores.items() if score is not None}
    if not any(map(math.isfinite, drawn.values())):
        return
    lower_is_better = record.mode == "min"
    axis = Axis.for_scores([*drawn.values()], lower_is_better=lower_is_better)
    yield f"<h2>{escape(record.metric)} against each option</h2>"
    yield '<div class="charts" style="--width: 320px">'
    for key in next(iter(drawn)).options:
        dots = [(marks[trial], trial.options[key], score) for trial, score in drawn.items()]
        yield scatter(key, dots, axis, lower_is_better=lower_is_better)
    yield "</div>"


def _failures(record: Record) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for trial in record.listed:
        if trial.state == "failed":
            names.setdefault(trial.cause, []).append(trial.name)
    if names:
        yield "<h2>Failures</h2>"
    for cause, failed in names.items():
        yield f'<pre>{escape(cause)}</pre><p class="key">{escape(", ".join(failed))}</p>'


def _table(table: Table, styles: Sequence[str]) -> str:
    """A row starts with a dot if its style is one of the best settings' colours."""

    def row(tag: str, cells: Sequence[str], style: str) -> str:
        dot = f'<i class="{style}"></i>' if style.startswith("place") else ""
        kinds = [' class="figure"' * is_figure for is_figure in table.is_figure]
        marked = (f"<{tag}{k}>{escape(cell)}</{tag}>" for k, cell in zip(kinds, cells, strict=True))
        return f"<tr><{tag}>{dot}</{tag}>{''.join(marked)}</tr>"

    body = "".join(row("td", *pair) for pair in zip(table.rows, styles, strict=False))
    return f'<div class="table"><table>{row("th", table.header, "")}{body}</table></div>'
