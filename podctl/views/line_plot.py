"""Plot several curves as lines on the same axes, in braille dots or in ASCII."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

Curve = Sequence[tuple[int, float]]  # Each point is a step and its value.

_LABEL_WIDTH = 10
_DOTS_ACROSS, _DOTS_DOWN = 2, 4  # dots in one character
_EMPTY_BRAILLE = 0x2800
_BRAILLE_BITS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))  # for each side, from the bottom up
_ASCII = "_.-'"  # from the bottom up
_WIDEST_LINEAR_RATIO = 4


class LinePlot:
    """The axes are fitted to `curves`, so that plots of some of them can be compared."""

    def __init__(self, curves: Sequence[Curve], width: int, *, is_ascii: bool) -> None:
        self._columns, self._is_ascii = max(width - _LABEL_WIDTH, 2), is_ascii
        steps, values = zip(*itertools.chain(*curves), strict=True)
        self._first, self._last, self._low = min(steps), max(steps), min(values)
        # Ignore each curve's first eighth, whose high losses would flatten the rest of the plot.
        self._high = max(value for curve in curves for _, value in curve[len(curve) // 8 :])
        # On a linear scale, one run that diverged would flatten the others.
        self.is_logarithmic = 0 < self._low < self._high / _WIDEST_LINEAR_RATIO

    def rows(self, curves: Mapping[str, Curve], height: int) -> Iterator[Text]:
        """Draw each curve in the style that is its key."""
        cells: dict[tuple[int, int], dict[str, set[tuple[int, int]]]] = {}
        for style, curve in curves.items():
            for x, y in self._dots(curve, height):
                (column, across), (row, up) = divmod(x, _DOTS_ACROSS), divmod(y, _DOTS_DOWN)
                cells.setdefault((row, column), {}).setdefault(style, set()).add((across, up))
        labels = {height - 1: f"{self._high:.4g}", 0: f"{self._low:.4g}"}
        for row in reversed(range(height)):
            line = Text()
            line.append(f"{labels.get(row, ''):>{_LABEL_WIDTH - 2}.{_LABEL_WIDTH - 2}} ", "dim")
            line.append("|" if self._is_ascii else "│", "dim")
            for column in range(self._columns):
                if sharing := list(cells.get((row, column), {}).items()):
                    # A character has one colour, so overlapping curves alternate by column.
                    style, dots = sharing[column % len(sharing)]
                    line.append(self._character(dots), style)
                else:
                    line.append(" ")
            line.rstrip()
            yield line

    def step_axis(self) -> Text:
        first = f"{'step':>{_LABEL_WIDTH - 2}}  {self._first:,} "
        return Text(first + f"{self._last:,}".rjust(_LABEL_WIDTH + self._columns - len(first)), "dim")

    def _dots(self, curve: Curve, height: int) -> Iterator[tuple[int, int]]:
        """Join the points with straight lines. Dots are counted from the bottom left."""
        scale = math.log if self.is_logarithmic else float
        low, span = scale(self._low), scale(self._high) - scale(self._low)
        right, top = self._columns * _DOTS_ACROSS - 1, height * _DOTS_DOWN - 1
        points = [
            (
                (step - self._first) / (self._last - self._first or 1) * right,
                min(4, (scale(value) - low) / (span or 1)) * top,  # The cap bounds the work on a spike.
            )
            for step, value in curve
        ]
        for (x0, y0), (x1, y1) in itertools.pairwise([points[0], *points]):
            count = math.ceil(max(abs(x1 - x0), abs(y1 - y0), 1))
            for dot in range(1, count + 1):
                yield round(x0 + (x1 - x0) * dot / count), round(y0 + (y1 - y0) * dot / count)

    def _character(self, dots: set[tuple[int, int]]) -> str:
        if not self._is_ascii:
            return chr(_EMPTY_BRAILLE + sum(_BRAILLE_BITS[across][up] for across, up in dots))
        levels = {up for _, up in dots}
        return ":" if len(levels) == _DOTS_DOWN else _ASCII[sum(levels) // len(levels)]
