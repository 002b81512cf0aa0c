"""What `compare` draws, on terminals of several kinds."""

import io
import re

import pytest
from rich.console import Console
from rich.text import Text

from podctl.runs.comparison import ComparedRun
from podctl.views.comparison import ComparisonView

SOURCES = ("fineweb_edu_validation", "wikipedia", "github-code")
KEYS = ("optimizer.learning_rate", "data.held_out.sources.0.weight", "optimizer.warmup_steps")
BRAILLE = "[\u2801-\u28ff]"


def shown(curves, width=80, encoding="utf-8", **options):
    """Compare runs with these curves, by their names."""
    source = {"loss": 2.0, "bits_per_byte": 1.5, "tokens": 9, "fingerprint": "same"}
    compared = [
        ComparedRun(
            run=run,
            state="succeeded",
            step=100,
            differs=dict.fromkeys(KEYS, f"{index // 2 + 1}.25e-05") | {"train.seed": index % 2},
            loss=index + 0.1234,
            held_out_loss=3.0,
            held_out=dict.fromkeys(SOURCES, source),
            scores=(),
        )
        for index, run in enumerate(curves)
    ]
    file = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    options = {"color_system": "standard", "no_color": False} | options
    Console(file=file, force_terminal=True, width=width, **options).print(
        ComparisonView(compared, list(curves.values()))
    )
    return Text.from_ansi(file.buffer.getvalue().decode())


def flat(loss):
    return [(1, loss), (100, loss)]


def plot_rows(text):
    return [line for line in text.split() if line.plain[9:10] in ("│", "|")]


def colours_of(line, pattern):
    console = Console()
    return {
        line.get_style_at_offset(console, hit.start()).color.number
        for hit in re.finditer(pattern, line.plain)
    }


def test_each_run_is_an_unbroken_line_in_the_colour_of_its_legend():
    text = shown({"high": flat(3.0), "low": flat(2.0)})

    top, *between, bottom = plot_rows(text)
    legend = text.split()[-1]
    assert (top.plain, bottom.plain) == ("       3 │" + "⠉" * 70, "       2 │" + "⣀" * 70)
    assert not any(re.search(BRAILLE, row.plain) for row in between)
    assert colours_of(top, BRAILLE) == colours_of(legend, "high") != colours_of(legend, "low")
    assert colours_of(bottom, BRAILLE) == colours_of(legend, "low")


def test_a_steep_line_has_no_gap_and_equal_runs_both_show():
    rows = plot_rows(shown(dict.fromkeys("ab", ((1, 3.0), (2, 2.0), (100, 2.0)))))

    assert all(re.search(BRAILLE, row.plain) for row in rows)
    assert len(colours_of(rows[-1], BRAILLE)) == 2


@pytest.mark.parametrize("options", [{"color_system": None}, {"no_color": True}], ids=["pipe", "NO_COLOR"])
def test_without_colour_each_run_has_its_own_plot_on_the_same_axes(options):
    text = shown({"high": flat(3.0), "low": flat(2.0)}, encoding="ascii", **options).plain

    assert re.search(r"\nhigh\n +3 \|'{70}\n( +\|\n)+ +2 \|\nlow\n +3 \|\n( +\|\n)+ +2 \|_{70}\n", text)


def test_a_run_that_diverged_does_not_flatten_the_others():
    text = shown({"a": flat(2.0), "b": flat(3.0), "diverged": flat(99.0)})

    assert "on a logarithmic scale" in text.plain
    assert sum(bool(re.search(BRAILLE, row.plain)) for row in plot_rows(text)) == 3


@pytest.mark.parametrize("width", [60, 80])
@pytest.mark.parametrize(
    "name", ["smollm2-135m-learning-rate-and-warmup-{}", "{}-smollm2-135m-learning-rate-and-warmup"]
)
def test_24_runs_fit_with_no_word_broken_and_those_not_plotted_are_counted(name, width):
    curves = {name.format(number): flat(30.0 - number) for number in range(23)} | {name.format(23): []}

    text = shown(curves, width).plain

    words = set(re.findall(r"[a-z]{2,}", text.partition("Training loss")[0].lower()))
    known = " ".join(
        [name, *KEYS, *SOURCES, "train.seed succeeded state step loss bits per byte run runs and more"]
    )
    titles = (
        "in the names of stands for settings that differ continued results over seeds mean standard deviation"
    )
    assert words <= set(re.findall(r"[a-z]+", f"{known} {titles}"))
    assert max(map(len, text.splitlines())) <= width
    assert all(f"{number}.1234" in text and f"{number // 2 + 1}.25e-05" in text for number in range(24))
    assert re.search(r"It leaves out \S*0\S*, \S+ \S+ and 12 more", " ".join(text.split()))
    assert re.search(r"no loss to plot for\s+\S*23", text)
