"""Curves and scatter plots as inline SVG."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import attrs

from hookloop_sweep._axes import Axis, is_drawable

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 14, 12, 26
_MOST_POINTS = 150
_MOST_LABELS = 8
_GOLDEN = (math.sqrt(5) - 1) / 2
_FEWEST_STEPS = 4
"""A shorter axis would have ticks between the steps."""

Ticks = Sequence[tuple[float, str]]


@attrs.frozen
class Mark:
    """Owns how one trial is drawn: its CSS classes, and the text that shows on hovering."""

    style: str
    title: str


@attrs.frozen
class _Frame:
    """Owns a chart's size and its vertical axis."""

    width: int
    height: int
    axis: Axis

    def across(self, share: float) -> float:
        return round(_LEFT + share * (self.width - _LEFT - _RIGHT), 1)

    def down(self, share: float) -> float:
        """A value beyond the axis is drawn just outside its edge."""
        share = min(max(share, -0.02), 1.02)
        return round(_TOP + (1 - share) * (self.height - _TOP - _BOTTOM), 1)

    def figure(self, title: str, ticks: Ticks, shapes: Iterable[str]) -> str:
        grid = []
        for share, label in self.axis.ticks():
            y = self.down(share)
            grid.append(f'<path class="grid" d="M{_LEFT} {y}H{self.width - _RIGHT}"/>')
            grid.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
        for share, label in ticks:
            x, y = self.across(share), self.height - 6
            grid.append(f'<path class="grid" d="M{x} {_TOP}V{self.down(0)}"/>')
            grid.append(f'<text x="{x}" y="{y}" text-anchor="middle">{escape(label)}</text>')
        return (
            f'<figure><h3>{escape(title)}</h3><svg viewBox="0 0 {self.width} {self.height}" '
            f'role="img" aria-label="{escape(title)}">{"".join(grid)}{"".join(shapes)}</svg>'
            "</figure>"
        )


def thinned(curve: Mapping[int, float]) -> list[tuple[float, float]]:
    """A long curve's neighbouring points are merged into their mean, which keeps any NaN."""
    points, size = list(curve.items()), math.ceil(len(curve) / _MOST_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [
        (statistics.fmean(x for x, _ in group), sum(y for _, y in group) / len(group))
        for group in groups
    ]


def curves(
    title: str,
    lines: Sequence[tuple[Mark, Sequence[tuple[float, float]]]],
    *,
    lower_is_better: bool,
) -> str:
    """Later lines are drawn over earlier ones. A line has a dot where it ends."""
    points = [point for _, line in lines for point in line]
    axis = Axis.for_scores([y for _, y in points], lower_is_better=lower_is_better)
    frame, steps = _Frame(540, 290, axis), Axis(0, max(_FEWEST_STEPS, *(x for x, _ in points)))
    shapes = []
    for mark, line in lines:
        path, pen, end = [], "M", ""
        for x, y in line:
            across = frame.across(steps.share(x))
            if is_drawable(y):
                path.append(f"{pen}{across} {frame.down(axis.share(y))}")
            if is_drawable(y) or pen == "L" or not end:
                end = _dot(frame, across, y, 2.2, lower_is_better=lower_is_better)
            pen = "L" if is_drawable(y) else "M"
        shapes.append(_group(mark, f'<path class="curve" d="{"".join(path)}"/>{end}'))
    return frame.figure(title, steps.ticks(), shapes)


def scatter(
    title: str, dots: Sequence[tuple[Mark, str, float]], axis: Axis, *, lower_is_better: bool
) -> str:
    """Each dot has an option's value as text, and a score. Later dots are drawn over earlier."""
    frame = _Frame(360, 230, axis)
    shares, ticks = _spread_out({text for _, text, _ in dots})
    counts, drawn, shapes = Counter(text for _, text, _ in dots), Counter[str](), []
    for mark, text, score in dots:
        # Dots that share a value lie side by side, with the best of them in the middle.
        drawn[text] += 1
        offset = ((counts[text] - drawn[text]) * _GOLDEN + 0.5) % 1 - 0.5
        x = round(frame.across(shares[text]) + offset * min(24, 100 / len(shares)), 1)
        shapes.append(_group(mark, _dot(frame, x, score, 3.5, lower_is_better=lower_is_better)))
    return frame.figure(title, ticks, shapes)


def _spread_out(texts: set[str]) -> tuple[dict[str, float], Ticks]:
    """Where each value lies. A few values, or words, are evenly spaced, and each has a label."""
    try:
        numbers = {text: float(text) for text in texts}
    except ValueError:
        numbers = {}
    if not all(map(is_drawable, numbers.values())):
        numbers = {}
    if len(set(numbers.values())) > _MOST_LABELS - 2:
        axis = Axis.around([*numbers.values()], log=_looks_geometric(sorted(numbers.values())))
        return {text: axis.share(number) for text, number in numbers.items()}, axis.ticks()
    ordered = sorted(texts, key=lambda text: (numbers.get(text, 0), text))
    shares = {text: (index + 0.5) / len(ordered) for index, text in enumerate(ordered)}
    labelled = ordered[:: math.ceil(len(ordered) / _MOST_LABELS)]
    room = 48 // len(labelled)
    return shares, [(shares[t], t if len(t) <= room else f"…{t[1 - room :]}") for t in labelled]


def _looks_geometric(numbers: Sequence[float]) -> bool:
    """Whether a log scale spreads the sorted numbers more evenly than a linear one."""
    if numbers[0] <= 0:
        return False

    def unevenness(axis: Axis) -> float:
        return sum(abs(axis.share(n) - i / (len(numbers) - 1)) for i, n in enumerate(numbers))

    is_wide = numbers[-1] > 8 * numbers[0]
    linear, log = (unevenness(Axis.around(numbers, log=each)) for each in (False, True))
    return is_wide and log < linear


def _dot(frame: _Frame, x: float, value: float, size: float, *, lower_is_better: bool) -> str:
    """A circle, a triangle for a value beyond the axis, or a cross for one that is not finite."""
    if not is_drawable(value):
        y = frame.down(2 if lower_is_better else -1)
        return f'<path class="cross" d="M{x - 3:.1f} {y - 3:.1f}l6 6m0 -6l-6 6"/>'
    share = frame.axis.share(value)
    if 0 <= share <= 1:
        return f'<circle cx="{x}" cy="{frame.down(share)}" r="{size}"/>'
    way = 1 if share > 1 else -1
    return f'<path class="beyond" d="M{x} {frame.down(share) - 4 * way:.1f}l4 {7 * way}h-8z"/>'


def _group(mark: Mark, shapes: str) -> str:
    return f'<g class="{mark.style}"><title>{escape(mark.title)}</title>{shapes}</g>'
