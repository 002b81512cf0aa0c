"""A loss curve in a few rows of characters."""

import bisect
from collections.abc import Mapping, Sequence

from rich.text import Text

_BLOCKS, _ASCII = " ▁▂▃▄▅▆▇█", " _.-#"
_LABEL_WIDTH = 8


def curve_lines(
    points: Sequence[tuple[int, float]], width: int, height: int, *, is_ascii: bool
) -> list[Text]:
    """Each point is a step, and the mean loss since the one before."""
    steps, columns = [step for step, _ in points], max(width - _LABEL_WIDTH, 1)
    start = _start_of(steps)
    places = (start + (steps[-1] - start) * (n + 0.5) / columns for n in range(columns))
    losses = [points[bisect.bisect_left(steps, place)][1] for place in places]
    low, high, marks = min(losses), max(losses), _ASCII if is_ascii else _BLOCKS
    shades = len(marks) - 1
    levels = [1 + round((loss - low) / (high - low or 1) * (height * shades - 1)) for loss in losses]
    labels = {height - 1: high, 0: low}
    return [
        Text.assemble(
            (
                f"{f'{labels[row]:.4g}' if row in labels else '':>{_LABEL_WIDTH - 1}.{_LABEL_WIDTH - 1}} ",
                "dim",
            ),
            ("".join(marks[min(max(level - row * shades, 0), shades)] for level in levels), "cyan"),
        )
        for row in reversed(range(height))
    ]


def _start_of(steps: Sequence[int]) -> int:
    """0, but for a branch."""
    return max(2 * steps[0] - steps[1], 0) if steps[2:] else 0


def overlaid_lines(curves: Mapping[str, Sequence[tuple[int, float]]], width: int, height: int) -> list[Text]:
    """Each curve is drawn with its key, a single character. Where several meet there is a `*`."""
    columns, points = max(width - _LABEL_WIDTH, 2), [point for curve in curves.values() for point in curve]
    first, last = min(step for step, _ in points), max(step for step, _ in points)
    low = min(loss for _, loss in points)
    # The first steps' losses would press the rest into one row, and so lie above the top.
    high = max(loss for curve in curves.values() for _, loss in curve[len(curve) // 8 :])
    cells: dict[tuple[int, int], str] = {}
    for mark, curve in curves.items():
        steps = [step for step, _ in curve]
        for column in range(columns):
            step = first + (last - first) * column / (columns - 1)
            if steps[0] <= step <= steps[-1] and (loss := curve[bisect.bisect_left(steps, step)][1]) <= high:
                cell = round((loss - low) / (high - low or 1) * (height - 1)), column
                cells[cell] = "*" if cell in cells else mark
    labels = {height - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    rows = [
        Text.assemble(
            (f"{labels.get(row, ''):>{_LABEL_WIDTH - 1}} ", "dim"),
            "".join(cells.get((row, column), " ") for column in range(columns)).rstrip(),
        )
        for row in reversed(range(height))
    ]
    return [*rows, Text(f"{'step':>{_LABEL_WIDTH - 1}} {first}{last:>{columns - len(str(first))}}", "dim")]
