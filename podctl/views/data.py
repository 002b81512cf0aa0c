"""What `data preview` and `data prepare` show."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podctl.views.text import left_out_line, plain
from trainer.spec.errors import counted
from trainer.spec.recipe.post_training import (
    CUT_OFF,
    IDENTICAL,
    TRUNCATED,
    example_remedies,
    example_warnings,
)

_SEGMENTS_SHOWN = 6
_CHARACTERS_SHOWN = 400
_CHARACTERS_AT_EACH_END = 150
# Each stage's heading, its count, and the count of what reached it.
_STAGES = {"kept by where": ("passed", "transformed"), "kept by sampling": ("sampled", "passed")}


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
    """What is trained on is in brackets, which need no colour."""
    line = plain(f"{segment['side']}: " if "side" in segment else "", "bold")
    for part in segment["parts"]:
        text = _abridged(part["text"].replace("\n", "⏎"))
        line += (
            plain(f"⟦{text}⟧", "not dim not bold green")
            if part["trained"]
            else plain(text, "not dim not bold")
        )
    return line


def _abridged(text: str) -> str:
    """Keep both ends of a long text. They are cut at spaces, so that a special token stays whole."""
    if len(text) <= _CHARACTERS_SHOWN:
        return text
    start, end = text[:_CHARACTERS_AT_EACH_END], text[-_CHARACTERS_AT_EACH_END:]
    start, end = start.rpartition(" ")[0] or start, end.partition(" ")[2] or end
    return f"{start} [… {len(text) - len(start) - len(end):,} characters not shown …] {end}"


def tally_warnings(tally: Mapping[str, int], length: int, *, is_scored: bool = False) -> list[str]:
    """`is_scored` is for `podctl eval`, which reads a source once and has its own option for the length."""
    left_out = tally.get(CUT_OFF, 0) + tally.get(IDENTICAL, 0)
    warnings = example_warnings(left_out, tally.get(TRUNCATED, 0), is_one_pass=is_scored)
    remedies = example_remedies(tally, length, "--length" if is_scored else "data.sequence_length")
    return [*(f"warning: {line}" for line in warnings), *remedies]


def _sources_table(sources: list[Mapping[str, Any]], tokens: int) -> Table:
    """A column is shown only if it says something about some source."""
    tallies = [Counter[str](source["tally"]) for source in sources]
    columns = {}
    if len(sources) > 1:
        columns["weight"] = [percent(source["weight"], 1) for source in sources]
        columns["share of tokens"] = [percent(source["tokens"], tokens) for source in sources]
    columns["records read, over all passes"] = [f"{tally['read']:,}" for tally in tallies]
    for heading, (kept, reached) in _STAGES.items():
        if any(tally[kept] < tally[reached] for tally in tallies):
            columns[heading] = [percent(tally[kept], tally[reached]) for tally in tallies]
    if any(tally["skipped"] for tally in tallies):
        columns["bad records skipped"] = [f"{tally['skipped']:,}" for tally in tallies]
    numbers = (Column(heading, justify="right") for heading in columns)
    table = Table("", Column("source", overflow="fold"), *numbers, box=None, pad_edge=False)
    for index, (source, *cells) in enumerate(zip(sources, *columns.values(), strict=True)):
        table.add_row(str(index), plain(source["label"]), *cells)
    return table


def summary_view(summary: Mapping[str, Any]) -> RenderableType:
    sources, room = summary["sources"], summary["rows"] * summary["length"]
    tokens = sum(source["tokens"] for source in sources)
    ending = " The data ends there." if summary["has_ended"] else ""
    facts = (
        f"{counted(summary['steps'], 'step')}, {counted(summary['rows'], 'row')} of {summary['length']:,}: "
        f"{tokens:,} tokens, padding {percent(room - tokens, room)}.{ending}"
    )
    total = sum((Counter(source["tally"]) for source in sources), Counter[str]())
    warnings = tally_warnings(total, summary["sequence_length"])
    return Group(Text(), _sources_table(sources, tokens), plain(facts), *map(plain, warnings))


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
