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
    losses = [points[bisect.bisect_left(steps, steps[-1] * (n + 0.5) / columns)][1] for n in range(columns)]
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
