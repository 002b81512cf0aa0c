"""`podctl compare`: runs side by side."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table

from podctl.runs.comparison import Compared, over_seeds
from podctl.views.console import plain, printable
from podctl.views.line_plot import Curve, LinePlot
from trainer.spec.errors import first_few
from trainer.spec.recipe.yaml_file import flow_yaml

Cells = list[list[str]]  # The first row has the headings.

# Every colour terminal has these, and shows them on a dark or a light background.
_COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red", "default", "bright_black")
_PLOT_ROWS, _SMALL_PLOT_ROWS, _MAX_COLUMNS = 14, 3, 100
_MOST_KEYS_AS_COLUMNS = 4
_IN_ASCII = str.maketrans({"…": "...", "±": "+/-"})
_PATH = re.compile(r"(run:)?(/|\w+://)")
_GAP = 2
_WRAPPED_HEADING_WIDTH = 14
# A line may end after a space or a separator, but not within a number such as 0.5 or 1e-05.
_BREAK = re.compile(r"(?<=[ /_])|(?<=\.)(?!\d)|(?<=\w-)(?<!\de-)")


def tables(compared: Sequence[Compared]) -> dict[str, Cells]:
    """Return the cells of each table, by its title."""
    compared = _with_short_paths(compared)
    keys, results = list(compared[0].differs), [each.results() for each in compared]
    names = list(dict.fromkeys(name for each in results for name in each))
    settings = [["run", *keys], *([each.run, *_values(each.differs)] for each in compared)]
    found = {}
    if keys:
        is_tall = len(keys) > max(_MOST_KEYS_AS_COLUMNS, len(compared))
        found["Settings that differ"] = list(map(list, zip(*settings, strict=True))) if is_tall else settings
    found["Results"] = [["run", "state", "step", *names]] + [
        [
            each.run,
            each.state,
            str(each.step),
            *(f"{own[name]:.4f}" if name in own else "-" for name in names),
        ]
        for each, own in zip(compared, results, strict=True)
    ]
    if groups := over_seeds(compared):
        headings = ["runs", *groups[0].differs, "seeds", *names]
        found["Over seeds: the mean and the standard deviation"] = [headings] + [
            [
                first_few(group.runs, 1),
                *_values(group.differs),
                str(len(group.runs)),
                *(
                    "{:.4f} ± {:.4f}".format(*group.results[name]) if name in group.results else "-"
                    for name in names
                ),
            ]
            for group in groups
        ]
    return found


def _with_short_paths(compared: Sequence[Compared]) -> list[Compared]:
    """Leave out a source's place where its name tells it apart, and the folders that all paths share."""
    columns = {key: [each.differs[key] for each in compared] for key in compared[0].differs}
    for key, values in list(columns.items()):
        section, _, last = key.rpartition(".")
        names = columns.get(f"{section}.name", ())
        pairs = {(name, str(value)) for name, value in zip(names, values, strict=False) if value}
        paths = {value for value in values if isinstance(value, str) and _PATH.match(value)}
        is_named = all(dict(pairs)) and len(dict(pairs)) == len(pairs) > 0
        if last in ("files", "hf", "tfds") and is_named:
            del columns[key]
        elif len(paths) > 1 and (shared := posixpath.commonprefix([*paths]).rpartition("/")[0]).strip("/"):
            columns[key] = [
                f"…{value.removeprefix(shared)}" if value in [*paths] else value for value in values
            ]
    return [
        each.model_copy(update={"differs": {key: values[index] for key, values in columns.items()}})
        for index, each in enumerate(compared)
    ]


def _values(differs: Mapping[str, Any]) -> list[str]:
    return [
        "-" if value is None else value if isinstance(value, str) else flow_yaml(value)
        for value in differs.values()
    ]


class ComparisonView:
    def __init__(self, compared: Sequence[Compared], curves: Sequence[Curve]) -> None:
        self._compared, self._curves = compared, curves

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        compared, spelling = self._compared, _IN_ASCII if options.ascii_only else {}
        if start := _long_shared_start([each.run for each in compared], options.max_width):
            mark = "…".translate(spelling)
            yield plain(f"In the names of runs, {mark} stands for {start}\n")
            compared = [each.model_copy(update={"run": mark + each.run[len(start) :]}) for each in compared]
        if compared[1:] and not compared[0].differs:
            yield "No setting differs.\n"
        for title, cells in tables(compared).items():
            spelled = [[cell.translate(spelling) for cell in row] for row in cells]
            for number, table in enumerate(_fitted_tables(spelled, options.max_width)):
                yield from (plain(f"{title} (continued)" if number else title, "bold"), table, "")
        curves = {each.run: curve for each, curve in zip(compared, self._curves, strict=True) if curve}
        if curves:
            yield from _plot(curves, options, has_colour=bool(console.color_system) and not console.no_color)
        if without := [each.run for each in compared if each.run not in curves]:
            yield plain(f"There is no loss to plot for {first_few(without)}.")


def _long_shared_start(names: Sequence[str], width: int) -> str:
    """The words that all names start with, as those of a sweep do, if they would crowd the tables."""
    start = re.sub(r"[-_.]?[^-_.]*$", "", posixpath.commonprefix([*names]))
    return start if names[1:] and len(start) > width // 5 else ""


def _plot(
    curves: Mapping[str, Curve], options: ConsoleOptions, *, has_colour: bool
) -> Iterator[RenderableType]:
    """Where no colour can tell the lines apart, each run gets a small plot with the same axes."""
    best = sorted(curves, key=lambda run: curves[run][-1][1])[: len(_COLOURS)]
    drawn = {run: curve for run, curve in curves.items() if run in best}
    plot = LinePlot([*drawn.values()], min(options.max_width, _MAX_COLUMNS), is_ascii=options.ascii_only)
    yield plain("Training loss, on a logarithmic scale" if plot.is_logarithmic else "Training loss", "bold")
    if has_colour:
        runs, line = dict(zip(_COLOURS, drawn, strict=False)), "--" if options.ascii_only else "━━"
        yield from plot.rows({colour: drawn[run] for colour, run in runs.items()}, _PLOT_ROWS)
        yield plot.step_axis()
        legend = [plain(f"{line} {run}", colour) for colour, run in runs.items()]
        yield Columns(legend, padding=(0, 3))
    else:
        for run, curve in drawn.items():
            yield plain(run)
            yield from plot.rows({"": curve}, max(_PLOT_ROWS // len(drawn), _SMALL_PLOT_ROWS))
        yield plot.step_axis()
    if others := [run for run in curves if run not in drawn]:
        yield plain(
            f"The plot has the {len(drawn)} runs with the lowest last loss. It leaves out "
            f"{first_few(others, 3)}, which `podctl report` plots too."
        )


def _fitted_tables(cells: Sequence[Sequence[str]], width: int) -> Iterator[Table]:
    """The first row has the headings. Columns that do not fit go to more tables, which repeat the first."""
    columns = [list(map(printable, column)) for column in zip(*cells, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        first = min(widths[0], width // 2)
        widths = [first, *(min(_narrowest(column), width - first - _GAP) for column in columns[1:])]
    parts = [[0]]
    for index in range(1, len(columns)):
        if parts[-1][1:] and sum(widths[other] + _GAP for other in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        wrapped = [[plain(_wrap(text, max(widths[index], 1))) for text in columns[index]] for index in part]
        table = Table(*(Column(column[0], overflow="fold") for column in wrapped), box=None, pad_edge=False)
        for row in zip(*(column[1:] for column in wrapped), strict=True):
            table.add_row(*row)
        yield table


def _narrowest(column: Sequence[str]) -> int:
    """The width at which only the heading wraps."""
    heading, *values = column
    words = (word.rstrip() for word in _BREAK.split(heading))
    return max(min(cell_len(heading), _WRAPPED_HEADING_WIDTH), *map(cell_len, [*words, *values]))


def _wrap(text: str, width: int) -> str:
    lines = [""]
    for word in _BREAK.split(text):
        if cell_len(lines[-1] + word.rstrip()) <= width:
            lines[-1] += word
        else:
            lines += chop_cells(word, width)
    return "\n".join(line.rstrip() for line in lines if line.strip())
