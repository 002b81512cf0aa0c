"""A loss curve in a few rows of characters."""

import bisect
from collections.abc import Sequence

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
