"""What `data preview` and `data prepare` show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podctl.views.text import left_out_line, plain
from trainer.spec.errors import counted
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL, TRUNCATED, example_warnings

_SEGMENTS_SHOWN = 6
_CHARACTERS_SHOWN = 400
# Each stage's count, and the count of what reached it.
_STAGES = {"where": ("passed", "transformed"), "sampled": ("sampled", "passed")}


def row_view(row: Mapping[str, Any]) -> RenderableType:
    segments = row["segments"]
    title = f"step {row['step']}, row {row['row']}, host {row['host']}: padding {row['padding']}"
    lines = [plain(title, "bold")]
    for segment in segments[:_SEGMENTS_SHOWN]:
        line = plain(f"  source {segment['source']} {segment['tokens']:>6,} tokens  ", "dim")
        if "parts" in segment:
            lines.append(line + _example(segment))
            continue
        line += plain(" ".join(segment["text"][:_CHARACTERS_SHOWN].replace("\n", "⏎").split()), "not dim")
        line.no_wrap, line.overflow = True, "ellipsis"
        lines.append(line)
    return Group(*lines, *left_out_line(len(segments) - _SEGMENTS_SHOWN, "segment"))


def _example(segment: Mapping[str, Any]) -> Text:
    """What is trained on is in brackets, which need no colour. A long part keeps both its ends."""
    line, half = plain(f"{segment['side']}: " if "side" in segment else "", "bold"), _CHARACTERS_SHOWN // 4
    for part in segment["parts"]:
        text = part["text"].replace("\n", "⏎")
        text = text if len(text) <= 2 * half else f"{text[:half]}…{text[-half:]}"
        line += (
            plain(f"⟦{text}⟧", "not dim not bold green")
            if part["trained"]
            else plain(text, "not dim not bold")
        )
    return line


def tally_warnings(tallies: Sequence[Mapping[str, int]]) -> list[str]:
    left_out, truncated = (
        sum(tally.get(name, 0) for tally in tallies for name in names)
        for names in ((CUT_OFF, IDENTICAL), (TRUNCATED,))
    )
    return [f"warning: {line}" for line in example_warnings(left_out, truncated)]


def summary_view(summary: Mapping[str, Any]) -> RenderableType:
    sources, room = summary["sources"], summary["rows"] * summary["length"]
    tokens = sum(source["tokens"] for source in sources)
    numbers = (Column(name, justify="right") for name in ("weight", "tokens", "read", *_STAGES, "skipped"))
    table = Table("", Column("source", overflow="fold"), *numbers, box=None, pad_edge=False)
    for index, source in enumerate(sources):
        tally = source["tally"]
        rates = (percent(tally.get(left, 0), tally.get(reached, 0)) for left, reached in _STAGES.values())
        table.add_row(
            str(index),
            plain(source["label"]),
            percent(source["weight"], 1),
            percent(source["tokens"], tokens),
            f"{tally.get('read', 0):,}",
            *rates,
            f"{tally.get('skipped', 0):,}",
        )
    ending = " The data ends there." if summary["has_ended"] else ""
    facts = (
        f"{counted(summary['steps'], 'step')}, {counted(summary['rows'], 'row')} of {summary['length']:,}: "
        f"{tokens:,} tokens, padding {percent(room - tokens, room)}.{ending}"
    )
    return Group(
        Text(), table, plain(facts), *map(plain, tally_warnings([source["tally"] for source in sources]))
    )


def prepared_lines(summary: Mapping[str, Any], out: str) -> Iterator[str]:
    shards, tally = summary["shards"], summary["tally"]
    documents, tokens = (sum(shard[key] for shard in shards) for key in ("documents", "tokens"))
    content = f"{tokens:,} tokens" if summary["kind"] == "tokens" else "text"
    yield f"{out} holds {counted(documents, 'document')} as {content}, in {counted(len(shards), 'shard')}."
    yield f"Records read: {tally.get('read', 0):,}. Bad ones skipped: {tally.get('skipped', 0):,}."
    yield "To train on it, name that folder as a source's `files`."


def percent(part: float, whole: float) -> str:
    if not whole:
        return "-"
    share = part / whole
    return f"{share:.1%}" if share >= 0.01 or not part else f"{100 * share:.2g}%"
