"""Benchmark scores, as a table and as lines."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.table import Column, Table

from podctl.runs.records.snapshot import Score
from podctl.views.console import plain
from trainer.spec.errors import counted

HEADINGS = ("task", "shots", "metric", "value", "stderr")


def score_cells(score: Score) -> tuple[str, ...]:
    shots = "-" if score.num_fewshot is None else str(score.num_fewshot)
    return score.task, shots, _metric(score), _figure(score.value), _figure(score.stderr)


def scores_table(scores: Iterable[Score]) -> Table:
    columns = (
        Column(name, justify="left" if name in ("task", "metric") else "right", overflow="fold")
        for name in HEADINGS
    )
    table = Table(*columns, box=None, pad_edge=False)
    for score in scores:
        table.add_row(*map(plain, score_cells(score)))
    return table


def conditions(score: Score) -> str:
    """Describe the settings that can make two scores of the same task differ."""
    limit = f"first {counted(score.limit, 'document')}" if score.limit else None
    return ", ".join(filter(None, [limit, "chat" if score.chat else None, score.dtype]))


def score_lines(scores: Iterable[Score]) -> Iterator[str]:
    """Yield one line for each task and step."""

    def labels(score: Score) -> tuple[str, str]:
        shots = f"{score.num_fewshot}-shot, " if score.num_fewshot else ""
        return f"{score.task} at step {score.step}", shots + conditions(score)

    for (subject, how), group in itertools.groupby(scores, labels):
        yield f"{subject}: {', '.join(f'{_metric(score)} {_figure(score.value)}' for score in group)} ({how})"


def _metric(score: Score) -> str:
    return score.metric if score.filter == "none" else f"{score.metric} ({score.filter})"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"


def perplexity_line(result: Mapping[str, Any]) -> str:
    extent = f"{'all' if result['is_whole'] else 'the first'} {result['tokens']:,}"
    bits = "" if result["bits_per_byte"] is None else f", {result['bits_per_byte']:.4f} bits per byte"
    edges = (
        f"Each document starts with {result['start_token']}, which is not scored, "
        f"and ends with {result['end_token']}, which is."
        if result["end_token"] is not None
        else "Each chat has the tokens that its template adds, and only the answers are scored."
    )
    return (
        f"Perplexity {result['perplexity']:,.3f} (loss {result['loss']:.4f}) on {extent} tokens{bits}.\n"
        f"Rows have {result['length']:,} tokens. {edges}"
    )
