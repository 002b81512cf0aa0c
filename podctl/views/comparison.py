"""The tables and the loss plot of `podctl compare`."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table

from podctl.runs.comparison import ComparedRun, over_seeds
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


def tables(compared: Sequence[ComparedRun]) -> dict[str, Cells]:
    """Return the cells of each table, by its title."""
    compared = _with_short_paths(compared)
    keys = list(compared[0].differs)
    names = list(dict.fromkeys(name for run in compared for name in run.results()))
    settings = [["run", *keys], *([run.run, *_values(run.differs)] for run in compared)]
    if len(keys) > max(_MOST_KEYS_AS_COLUMNS, len(compared)):  # With many keys, give each one a row.
        settings = list(map(list, zip(*settings, strict=True)))
    by_title = {"Settings that differ": settings} if keys else {}
    rows = by_title["Results"] = [["run", "state", "step", *names]]
    for run in compared:
        figures = {name: f"{value:.4f}" for name, value in run.results().items()}
        rows.append([run.run, run.state, str(run.step), *(figures.get(name, "-") for name in names)])
    if groups := over_seeds(compared):
        headings = ["runs", *groups[0].differs, "seeds", *names]
        rows = by_title["Over seeds: the mean and the standard deviation"] = [headings]
        for group in groups:
            figures = {name: f"{mean:.4f} ± {spread:.4f}" for name, (mean, spread) in group.results.items()}
            labels = [first_few(group.runs, 1), *_values(group.differs), str(len(group.runs))]
            rows.append([*labels, *(figures.get(name, "-") for name in names)])
    return by_title


def _with_short_paths(compared: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Drop a source's path if its name already identifies it, and the folders that all paths share."""
    columns = {key: [run.differs[key] for run in compared] for key in compared[0].differs}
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
        run.model_copy(update={"differs": {key: values[index] for key, values in columns.items()}})
        for index, run in enumerate(compared)
    ]


def _values(differs: Mapping[str, Any]) -> list[str]:
    return [
        "-" if value is None else value if isinstance(value, str) else flow_yaml(value)
        for value in differs.values()
    ]


class ComparisonView:
    def __init__(self, compared: Sequence[ComparedRun], curves: Sequence[Curve]) -> None:
        self._compared, self._curves = compared, curves

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        compared = self._compared
        substitutes = _IN_ASCII if options.ascii_only else {}
        if prefix := _long_common_prefix([run.run for run in compared], options.max_width):
            mark = "…".translate(substitutes)
            yield plain(f"In the names of runs, {mark} stands for {prefix}\n")
            compared = [run.model_copy(update={"run": mark + run.run[len(prefix) :]}) for run in compared]
        if len(compared) > 1 and not compared[0].differs:
            yield "No setting differs.\n"
        for title, cells in tables(compared).items():
            translated = [[cell.translate(substitutes) for cell in row] for row in cells]
            for number, table in enumerate(_fitted_tables(translated, options.max_width)):
                yield from (plain(f"{title} (continued)" if number else title, "bold"), table, "")
        curves = {run.run: curve for run, curve in zip(compared, self._curves, strict=True) if curve}
        if curves:
            yield from _plot(curves, options, has_colour=bool(console.color_system) and not console.no_color)
        if without := [run.run for run in compared if run.run not in curves]:
            yield plain(f"There is no loss to plot for {first_few(without)}.")


def _long_common_prefix(names: Sequence[str], width: int) -> str:
    """Return the words that all names start with, as in a sweep, if they would crowd the tables."""
    prefix = re.sub(r"[-_.]?[^-_.]*$", "", posixpath.commonprefix([*names]))
    return prefix if len(names) > 1 and len(prefix) > width // 5 else ""


def _plot(
    curves: Mapping[str, Curve], options: ConsoleOptions, *, has_colour: bool
) -> Iterator[RenderableType]:
    """Plot the losses. Without colour, each run gets a small plot of its own, with the same axes."""
    best = sorted(curves, key=lambda run: curves[run][-1][1])[: len(_COLOURS)]
    drawn = {run: curve for run, curve in curves.items() if run in best}
    plot = LinePlot([*drawn.values()], min(options.max_width, _MAX_COLUMNS), is_ascii=options.ascii_only)
    yield plain("Training loss, on a logarithmic scale" if plot.is_logarithmic else "Training loss", "bold")
    if has_colour:
        runs = dict(zip(_COLOURS, drawn, strict=False))
        line = "--" if options.ascii_only else "━━"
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


def _fitted_tables(cells: Cells, width: int) -> Iterator[Table]:
    """Split the columns over as many tables as `width` needs. Each table repeats the first column."""
    columns = [list(map(printable, column)) for column in zip(*cells, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        first = min(widths[0], width // 2)
        widths = [first, *(min(_narrowest(column), width - first - _GAP) for column in columns[1:])]
    parts = [[0]]
    for index in range(1, len(columns)):
        if len(parts[-1]) > 1 and sum(widths[other] + _GAP for other in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        wrapped = [[plain(_wrap(text, max(widths[index], 1))) for text in columns[index]] for index in part]
        table = Table(*(Column(column[0], overflow="fold") for column in wrapped), box=None, pad_edge=False)
        for row in zip(*(column[1:] for column in wrapped), strict=True):
            table.add_row(*row)
        yield table


def _narrowest(column: Sequence[str]) -> int:
    """Return the smallest width at which only the heading wraps."""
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
