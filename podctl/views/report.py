"""`podctl report`: one page that needs no script and no network."""

import html
import json
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from podctl.runs.records.record import Run
from podctl.runs.records.scores import Score
from podctl.runs.records.snapshot import Snapshot
from podctl.views.dashboard import restart_line
from podctl.views.figures import format_loss, format_seconds, format_share, format_step
from podctl.views.scores import HEADINGS, conditions, score_cells
from podctl.views.status import remarks
from podctl.views.text import printable
from trainer.spec.recipe.tasks import TASK_METRICS

Points = list[tuple[float, float]]

# A title, and the metrics that are drawn under it.
_PLOTS = {
    "Loss": ("loss", "held_out_loss"),
    **{name.replace("_", " ").capitalize(): (name, f"held_out_{name}") for name in TASK_METRICS},
    "Tokens per second": ("tokens_per_second",),
    "Seconds a step": ("step_seconds", "input_wait_seconds"),
    "Learning rate": ("learning_rate",),
    "Gradient norm": ("gradient_norm",),
    "Load of the busiest expert": ("expert_load_max",),
}
_COLOURS = ("#2f7ed8", "#e07b00")
_MAX_POINTS = 500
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


def report_page(run: Run, snapshot: Snapshot, rows: Sequence[Mapping[str, Any]]) -> str:
    title = _escaped(f"{snapshot.run} on {snapshot.pod}: {snapshot.state}")
    facts = "".join(f"<tr><th>{name}<td>{_escaped(value)}" for name, value in _facts(snapshot, rows).items())
    marks = [restart.step for restart in snapshot.restart_causes]
    scored = {name: (name,) for row in rows for name in row if name.startswith("eval/")}
    plots = _PLOTS | ({} if run.latest.program else scored)
    figures = "".join(_figure(_escaped(heading), names, rows, marks) for heading, names in plots.items())
    settings = run.latest.settings or {"command": run.latest.program and run.latest.program.command}
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{title}</h1><table>{facts}</table>",
        _listed("Remarks", filter(None, [snapshot.cause, snapshot.hint, *remarks(snapshot)])),
        _scores(snapshot.scores),
        f"<h2>By step</h2><main>{figures}</main>" if figures else "<p>No step has been reported.",
        _listed("Restarts (dashed in the plots)", map(restart_line, snapshot.restart_causes)),
        f"<h2>Settings</h2><pre>{_escaped(json.dumps(settings, indent=2, ensure_ascii=False))}</pre>",
    ]
    return "\n".join(parts) + "\n"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _facts(snapshot: Snapshot, rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    tokens = sum(row["tokens"] for row in rows if isinstance(row.get("tokens"), int))
    facts = {
        "Step": format_step(snapshot.step, snapshot.steps),
        "Loss": format_loss(snapshot.loss),
        "Held-out loss": format_loss(snapshot.held_out_loss),
        "Tokens": f"{tokens:,}" if tokens else "-",
        "Time": format_seconds(snapshot.elapsed_seconds or None),
        "Goodput": format_share(snapshot.goodput),
        "MFU": format_share(snapshot.mfu),
        "Restarts": str(snapshot.restarts),
        "Checkpoint": snapshot.checkpoint or "-",
    }
    return {name: value for name, value in facts.items() if value != "-"}


def _scores(scores: Sequence[Score]) -> str:
    headings = "".join(f"<th>{name}" for name in ("step", *HEADINGS, "how"))
    rows = ((str(score.step), *score_cells(score), conditions(score)) for score in scores)
    cells = "".join("<tr>" + "".join(f"<td>{_escaped(cell)}" for cell in row) for row in rows)
    return cells and f"<h2>Scores</h2><table><tr>{headings}{cells}</table>"


def _listed(heading: str, lines: Iterable[str]) -> str:
    items = "".join(f"<li>{_escaped(line)}" for line in lines)
    return items and f"<h2>{heading}</h2><ul>{items}</ul>"


def _figure(heading: str, names: Sequence[str], rows: Sequence[Mapping[str, Any]], marks: list[int]) -> str:
    series = {name: points for name in names if (points := _points(rows, name))}
    if not series:
        return ""
    legend = "".join(
        f'<span style="color:{colour}">{name}</span>' for name, colour in zip(series, _COLOURS, strict=False)
    )
    drawing = "".join(_draw(list(series.values()), marks))
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{heading}">{drawing}</svg>'
    return f"<figure><figcaption><b>{heading}</b>{legend if names[1:] else ''}</figcaption>{svg}</figure>"


def _points(rows: Sequence[Mapping[str, Any]], name: str) -> Points:
    """A long run's are means over windows of steps."""
    pairs = [(row["step"], row.get(name)) for row in rows]
    known = [(step, value) for step, value in pairs if isinstance(value, int | float) and abs(value) < 1e200]
    size = math.ceil(len(known) / _MAX_POINTS) or 1
    windows = (known[start : start + size] for start in range(0, len(known), size))
    return [(each[-1][0], statistics.fmean(value for _, value in each)) for each in windows]


def _draw(series: list[Points], marks: list[int]) -> Iterator[str]:
    steps, values = zip(*(point for points in series for point in points), strict=True)
    across, up = _ticks(min(0, *steps), max(steps)), _ticks(min(values), max(values))
    floor = _HEIGHT - _BOTTOM

    def x(step: float) -> float:
        return round(_LEFT + (step - across[0]) / (across[-1] - across[0]) * (_WIDTH - _LEFT - 2 * _EDGE), 1)

    def y(value: float) -> float:
        return round(floor - (value - up[0]) / (up[-1] - up[0]) * (floor - _EDGE), 1)

    for tick in up:
        yield f'<line x1="{_LEFT}" x2="{x(across[-1])}" y1="{y(tick)}" y2="{y(tick)}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:,.7g}</text>'
    for tick in across:
        yield f'<text x="{x(tick)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:,.9g}</text>'
    for mark in (mark for mark in marks if mark <= across[-1]):
        yield f'<line class="restart" x1="{x(mark)}" x2="{x(mark)}" y1="{_EDGE}" y2="{floor}"/>'
    for points, colour in zip(series, _COLOURS, strict=False):
        line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        if len(points) < 30:
            yield from (
                f'<circle cx="{x(at)}" cy="{y(value)}" r="2.5" fill="{colour}"/>' for at, value in points
            )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, at least two, that span both."""
    span = max(high - low, abs(high) * 1e-3) or 1
    power = 10 ** math.floor(math.log10(max(span, 1e-300) / 5))
    stride = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 5)
    first = math.floor(low / stride)
    return [n * stride for n in range(first, max(math.ceil(high / stride), first + 1) + 1)]
