"""The building blocks of the HTML reports, which need no script and no network."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from podctl.views.console import printable

Points = list[tuple[int, float]]

_COLOURS = (
    "#2f7ed8",
    "#e07b00",
    "#2e9e5b",
    "#c23b80",
    "#8a63d2",
    "#00a3a3",
    "#a08400",
    "#d33",
    "#777",
    "#795548",
)
_WIDTH, _HEIGHT, _LEFT, _EDGE, _BOTTOM = 520, 250, 64, 14, 26
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em }
th, td { text-align: left; padding-right: 2em } th { font-weight: 400; opacity: .7 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1em 2em }
figure { margin: 0 } figcaption span { margin-left: 1em; font-size: 13px } pre { overflow: auto }
svg text { fill: currentColor; font-size: 11px } svg line { stroke: currentColor; opacity: .15 }
svg line.restart { stroke: #d33; opacity: .7; stroke-dasharray: 3 3 }
"""


def page(title: str, parts: Iterable[str]) -> str:
    head = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escaped(title)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{escaped(title)}</h1>",
    ]
    return "\n".join([*head, *parts]) + "\n"


def escaped(text: str) -> str:
    return html.escape(printable(text))


def table(heading: str, names: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = "".join("<tr>" + "".join(f"<td>{escaped(cell)}" for cell in row) for row in rows)
    headings = "".join(f"<th>{escaped(name)}" for name in names)
    return f"<h2>{escaped(heading)}</h2><table><tr>{headings}{cells}</table>" if cells else ""


def bullet_list(heading: str, lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escaped(line)}" for line in lines)
    return f"<h2>{heading}</h2><ul>{items}</ul>" if items else ""


def figure(
    heading: str, series: Mapping[str, Points], marks: Sequence[int] = (), *, with_legend: bool
) -> str:
    """Draw a plot. Colours follow the order of `series`, so that a run has the same one in every figure."""
    heading = escaped(heading)
    coloured = zip(series.items(), itertools.cycle(_COLOURS))
    drawn = [(name, points, colour) for (name, points), colour in coloured if points]
    if not drawn:
        return ""
    legend = " ".join(f'<span style="color:{colour}">{escaped(name)}</span>' for name, _, colour in drawn)
    drawing = "".join(_draw([(points, colour) for _, points, colour in drawn], marks))
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{heading}">{drawing}</svg>'
    return f"<figure><figcaption><b>{heading}</b>{legend if with_legend else ''}</figcaption>{svg}</figure>"


def _draw(series: list[tuple[Points, str]], marks: Sequence[int]) -> Iterator[str]:
    steps, values = zip(*(point for points, _ in series for point in points), strict=True)
    x_ticks, y_ticks = _ticks(min(0, *steps), max(steps)), _ticks(min(values), max(values))
    floor, width = _HEIGHT - _BOTTOM, _WIDTH - _LEFT - 2 * _EDGE

    def x(step: float) -> float:
        return round(_LEFT + (step - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * width, 1)

    def y(value: float) -> float:
        return round(floor - (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (floor - _EDGE), 1)

    for tick in y_ticks:
        yield f'<line x1="{_LEFT}" x2="{x(x_ticks[-1])}" y1="{y(tick)}" y2="{y(tick)}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:,.7g}</text>'
    for tick in x_ticks:
        yield f'<text x="{x(tick)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:,.9g}</text>'
    for mark in (mark for mark in marks if mark <= x_ticks[-1]):
        yield f'<line class="restart" x1="{x(mark)}" x2="{x(mark)}" y1="{_EDGE}" y2="{floor}"/>'
    for points, colour in series:
        line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        if len(points) < 30:
            for step, value in points:
                yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour}"/>'


def _ticks(low: float, high: float) -> list[float]:
    """Return at least two round numbers that span the range from `low` to `high`."""
    span = max(high - low, abs(high) * 1e-3) or 1
    power = 10 ** math.floor(math.log10(max(span, 1e-300) / 5))
    stride = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 5)
    first = math.floor(low / stride)
    return [n * stride for n in range(first, max(math.ceil(high / stride), first + 1) + 1)]
