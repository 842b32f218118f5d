"""Line charts as inline SVG, from curves of any length."""

import math
from collections.abc import Sequence
from html import escape

import attrs

_MOST_POINTS = 600
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 540, 250, 52, 22, 18, 24
_LARGEST = 1e300  # beyond it, the distance between two values could overflow


class Curve:
    """Values by step, in bounded memory: as it grows, neighbours merge into their mean."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []
        self._size = 1

    def add(self, step: int, value: float) -> None:
        sums = self._sums
        if len(sums) == _MOST_POINTS and sums[-1][2] == self._size:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums[:] = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._size *= 2
        steps, values, count = sums.pop() if sums and sums[-1][2] < self._size else (0, 0, 0)
        sums.append((steps + step, values + value, count + 1))

    def points(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for steps, values, count in self._sums]


@attrs.frozen
class Line:
    """A curve with the label and the colour that it is drawn in."""

    label: str
    colour: str
    curve: Curve
    dotted: bool = False
    """Whether each point is marked: for points that are far apart."""


def chart(
    title: str, lines: Sequence[Line], restarts: Sequence[tuple[int, str]], *, from_zero: bool
) -> str:
    """`restarts` are pairs of a step and a colour."""
    points = [point for line in lines for point in line.curve.points()]
    if not points:
        return f"<figure><h3>{escape(title)}</h3><p>Nothing is logged yet.</p></figure>"
    values = [y for _, y in points if abs(y) < _LARGEST] or [0.0]
    last = max(1, *(x for x, _ in points), *(step for step, _ in restarts))
    rows = _ticks(0 if from_zero else min(values), max(values))

    def across(step: float) -> float:
        return round(_LEFT + step / last * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(value: float) -> float:
        share = (rows[-1] - value) / (rows[-1] - rows[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    shapes = []
    for value in rows:
        shapes.append(f'<path class="grid" d="M{_LEFT} {down(value)}H{_WIDTH - _RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, down(value) + 4, _short(value), "end"))
    for step in _ticks(0, last):
        if step <= last and step == int(step):
            shapes.append(_text(across(step), _HEIGHT - 6, _short(step), "middle"))
    for step, colour in restarts:
        shapes.append(
            f'<path class="restart" stroke="{colour}" d="M{across(step)} {_TOP}V{down(rows[0])}">'
            f"<title>restarted at step {step}</title></path>"
        )
    key = [f'<i style="background:{line.colour}"></i>{escape(line.label)}' for line in lines]
    key += ['<i class="restart"></i>restart'] * bool(restarts)
    for line in lines:
        path, pen, drawn = [], "M", line.curve.points()
        for x, y in drawn:
            if not abs(y) < _LARGEST:
                shapes.append(_text(across(x), _TOP - 4, "&#215;", "middle", "non-finite"))
                pen = "M"
                continue
            path.append(f"{pen}{across(x)} {down(y)}h0")  # h0 shows a point with no neighbour
            pen = "L"
            if line.dotted or len(drawn) == 1:
                shapes.append(
                    f'<circle cx="{across(x)}" cy="{down(y)}" r="2.5" fill="{line.colour}">'
                    f"<title>{escape(line.label)}: {y:.4g} at step {x:.0f}</title></circle>"
                )
        kind = "curve dotted" if line.dotted else "curve"
        shapes.append(f'<path class="{kind}" stroke="{line.colour}" d="{"".join(path)}"/>')
    if any(not abs(y) < _LARGEST for _, y in points):
        key.append('<b class="non-finite">&#215;</b> not finite')
    return (
        f'<figure><h3>{escape(title)}</h3><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}">{"".join(shapes)}</svg>'
        f"<figcaption>{''.join(f'<span>{entry}</span>' for entry in key)}</figcaption></figure>"
    )


def _text(x: float, y: float, markup: str, anchor: str, kind: str = "tick") -> str:
    return f'<text class="{kind}" x="{x}" y="{y}" text-anchor="{anchor}">{markup}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    extent = max(high - low, 1e-3 * abs(high), 1e-30) if high or low else 1.0
    unit = 10.0 ** math.floor(math.log10(extent / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if 5 * unit * factor >= extent)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _short(value: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.5g}"
