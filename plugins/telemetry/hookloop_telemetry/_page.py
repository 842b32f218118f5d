"""The report as one HTML page. It has no script and loads nothing."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from hookloop_telemetry._chart import Line, chart
from hookloop_telemetry._goodput import PARTS
from hookloop_telemetry._summary import RATES, RunSummary, Table

SIGNATURE = '<!doctype html><meta name="generator" content="hookloop report">'

_COLOURS = ("#2a78c2", "#e08a1e", "#2f9e6e", "#c2508f", "#7b61c9", "#8a6d3b", "#1fa6b8", "#d1495b")
_OF_PARTS = ("#2f9e6e", "#2a78c2", "#e8b931", "#7b61c9", "#1fa6b8", "#d1495b", "#9aa3ad")

_HEAD = """<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --rule: #8883; --faint: #78818b }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: auto; padding: 20px }
h1, h2, p, td, figcaption { overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 26px 0 4px }
h3 { font-size: 14px; margin: 16px 0 4px } p { margin: 4px 0 } figure { margin: 0 }
.pair { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr));
  gap: 0 40px }
.pair > div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px 3px 0; text-align: left; border-bottom: 1px solid var(--rule) }
td { white-space: pre-wrap } th, figcaption, summary { color: var(--faint); font-weight: 500 }
.figure { text-align: right; white-space: nowrap } summary { cursor: pointer; margin: 10px 0 }
i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 6px }
i.restart { width: 0; border-left: 2px dashed; border-radius: 0 }
figcaption span { display: inline-block; margin-right: 16px }
.bar { display: flex; height: 22px; margin: 8px 0; border-radius: 4px; overflow: hidden }
svg { width: 100% } path { fill: none } .grid { stroke: var(--rule) }
.tick { fill: var(--faint); font-size: 11px } .non-finite { fill: #d1495b; color: #d1495b }
.curve { stroke-width: 1.6; stroke-linejoin: round; stroke-linecap: round }
.dotted { stroke-width: 1 } path.restart { stroke-dasharray: 5 4; stroke-width: 1.2 }
</style>"""


def page(runs: Sequence[RunSummary]) -> str:
    title = escape(", ".join(run.name for run in runs))
    parts = [SIGNATURE, _HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    parts += ['<div class="pair">', *_charts(runs), "</div>"]
    for run in runs:
        parts += _time(run, named=len(runs) > 1)
        if run.warnings:
            where = escape(f" in {run.name}") * (len(runs) > 1)
            parts += [f"<h2>Warnings and errors{where}</h2>", _table(run.warnings_table())]
    return "\n".join([*parts, *_config(runs), "</html>\n"])


def _charts(runs: Sequence[RunSummary]) -> Iterator[str]:
    """One run has a colour for each curve, several have one for each run."""
    colours = itertools.cycle(_COLOURS)
    shared = [name for name in RATES if all(name in run.curves for run in runs)]
    losses, rates, restarts = [], [], []
    for run, colour in zip(runs, itertools.cycle(_COLOURS), strict=False):
        prefix = f"{run.name}: " * (len(runs) > 1)
        for name in sorted(run.curves.keys() - RATES.keys()):
            own = colour if prefix else next(colours)
            dotted = not name.startswith("train/")
            losses.append(Line(prefix + name, own, run.curves[name], dotted=dotted))
        curve = run.curves[shared[0]] if shared else run.pace()
        rates.append(Line(prefix + (shared[0] if shared else "by the wall clock"), colour, curve))
        restarts += [(step, colour if prefix else "#78818b") for step in run.restarts]
    if losses or any(run.config for run in runs):  # another loop logs its own losses
        yield chart("Loss, by step", losses, restarts, from_zero=False)
    unit = RATES[shared[0]] if shared else "steps"
    yield chart(f"{unit.capitalize()} a second, by step", rates, restarts, from_zero=True)


def _time(run: RunSummary, *, named: bool) -> Iterator[str]:
    yield f"<h2>Where the time went{escape(f' in {run.name}') * named}</h2>"
    yield from (f"<p>{escape(line)}</p>" for line in (run.headline(), *run.remarks()))
    if not run.whole:
        return
    yield '<div class="bar">'
    for (part, ns), colour in zip(run.parts.items(), _OF_PARTS, strict=True):
        style = f"width:{ns / run.whole:.3%};background:{colour}"
        yield f'<div style="{style}" title="{PARTS[part]}"></div>'
    yield f'</div><div class="pair"><div>{_table(run.goodput_table(), _OF_PARTS)}'
    yield f"<h3>Launches</h3>{_table(run.launches_table())}</div>"
    yield f"<div>{_table(run.costs_table(hooks=2))}</div></div>"
    yield _folded("The cost of every hook", run.costs_table())
    yield _folded("Spans of the last launch that took a step, on rank 0", run.spans_table())


def _config(runs: Sequence[RunSummary]) -> Iterator[str]:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    rows = [(key, *(run.config.get(key, "(not set)") for run in runs)) for key in keys]
    if not keys:
        return
    if len(runs) == 1:
        yield "<h2>Config</h2>" + _table(Table(("Option", "Value"), rows, labels=2))
        return
    header = ("Option", *(run.name for run in runs))
    differing = [row for row in rows if len(set(row[1:])) > 1]
    yield "<h2>Where the configs differ</h2>" + _table(Table(header, differing, len(header)))
    shared = [row[:2] for row in rows if len(set(row[1:])) == 1]
    yield _folded("What they share", Table(("Option", "Value"), [*shared], labels=2))


def _folded(summary: str, table: Table) -> str:
    return f"<details><summary>{summary}</summary>{_table(table)}</details>"


def _table(table: Table, colours: Sequence[str] = ()) -> str:
    def row(tag: str, cells: Sequence[str], colour: str | None) -> str:
        texts = [escape(cell) for cell in cells]
        if colour:
            texts[0] = f'<i style="background:{colour}"></i>{texts[0]}'
        kinds = [""] * table.labels + [' class="figure"'] * (len(cells) - table.labels)
        marked = (f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(kinds, texts, strict=True))
        return f"<tr>{''.join(marked)}</tr>"

    body = (
        row("td", cells, colour) for cells, colour in itertools.zip_longest(table.rows, colours)
    )
    return f"<table>{row('th', table.header, None)}{''.join(body)}</table>"
