"""The output of `data preview`, `data check` and `data prepare`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podctl.views.console import left_out_line, plain
from trainer.spec.errors import counted, first_few
from trainer.spec.operations import Report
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
# Each filter's heading maps to two keys of a tally: the records that it kept, and those that reached it.
_FILTERS = {"kept by where": ("passed", "transformed"), "kept by sampling": ("sampled", "passed")}
_BAR_WIDTH = 30
_BAD_RECORDS_SHOWN = 10
_FILES_SHOWN = 10
# Each cause in a tally maps to its field in the report, and to the label, noun and wording of its line.
_EXAMPLE_PROBLEMS = {
    CUT_OFF: ("too_long_examples", "left out", "example", "with no room for an answer"),
    IDENTICAL: ("identical_pairs", "left out", "pair", "whose two answers are the same"),
    TRUNCATED: ("truncated_examples", "shortened", "example", "longer than data.sequence_length"),
}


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
    """Show an example with its trained tokens in brackets, so that they stand out without colour."""
    line = plain(f"{segment['side']}: " if "side" in segment else "", "bold")
    for part in segment["parts"]:
        text = _abridged(part["text"].replace("\n", "⏎"))
        if part["trained"]:
            line += plain(f"⟦{text}⟧", "not dim not bold green")
        else:
            line += plain(text, "not dim not bold")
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
        columns["weight"] = [_percent(source["weight"], 1) for source in sources]
        columns["share of tokens"] = [_percent(source["tokens"], tokens) for source in sources]
    columns["records read, over all passes"] = [f"{tally['read']:,}" for tally in tallies]
    for heading, (kept, reached) in _FILTERS.items():
        if any(tally[kept] < tally[reached] for tally in tallies):
            columns[heading] = [_percent(tally[kept], tally[reached]) for tally in tallies]
    if any(tally["skipped"] for tally in tallies):
        columns["bad records skipped"] = [f"{tally['skipped']:,}" for tally in tallies]
    numbers = (Column(heading, justify="right") for heading in columns)
    table = Table("", Column("source", overflow="fold"), *numbers, box=None, pad_edge=False)
    for index, (source, *cells) in enumerate(zip(sources, *columns.values(), strict=True)):
        table.add_row(str(index), plain(source["label"]), *cells)
    return table


def summary_view(summary: Mapping[str, Any]) -> RenderableType:
    sources = summary["sources"]
    capacity = summary["rows"] * summary["length"]
    tokens = sum(source["tokens"] for source in sources)
    ending = " The data ends there." if summary["has_ended"] else ""
    facts = (
        f"{counted(summary['steps'], 'step')}, {counted(summary['rows'], 'row')} of {summary['length']:,}: "
        f"{tokens:,} tokens, padding {_percent(capacity - tokens, capacity)}.{ending}"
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


def _percent(part: float, whole: float) -> str:
    if not whole:
        return "-"
    share = part / whole
    return f"{share:.1%}" if share >= 0.01 or not part else f"{100 * share:.2g}%"


def report_view(report: Report) -> RenderableType:
    sources = report["sources"]
    lines = [line for source in sources for line in (*_source_lines(source), Text())]
    tally = {
        cause: sum(source[field] for source in sources) for cause, (field, *_) in _EXAMPLE_PROBLEMS.items()
    }
    notes = [*report["notes"], *example_remedies(tally, report["sequence_length"])]
    if report["last_step"] < report["steps"]:
        notes.append(
            f"The data ends at about step {report['last_step']:,} of {report['steps']:,}, "
            "or somewhat later, since padding is not counted."
        )
    lines += (plain(note, "yellow") for note in notes)
    if not all(source["is_whole"] for source in sources):
        lines.append(
            plain("Figures with ~ are estimates, and the others are of the sample. --all reads everything.")
        )
    elif not report["problems"]:
        lines.append(plain("Every record was read, and none would end a run."))
    return Group(*lines)


def _source_lines(source: Report) -> Iterator[Text]:
    about = "" if source["is_whole"] else "~"
    read = source["read"]
    yield plain(f"{source['key']}: {source['label']}", "bold")
    sample = "" if source["is_whole"] else f", with a sample of {counted(read['records'], 'record')}"
    yield _fact("files", f"{source['files']:,} ({source['bytes'] / 2**20:,.1f} MiB){sample}")
    for name in ("records", "documents", "tokens"):
        yield _fact(name, f"{about}{source[name]:,}")
    if source["held_out_documents"]:
        yield _fact("held out", f"{about}{counted(source['held_out_documents'], 'more document')}")
    for field, name, noun, cause in _EXAMPLE_PROBLEMS.values():
        if source[field]:
            yield _fact(name, f"{about}{counted(source[field], noun)} {cause}", is_alarming=True)
    if (epochs := source["epochs"]) is not None:
        yield _fact("epochs", f"{about}{epochs:,g} (the passes that the run makes within train.steps)")
    other = "the training data" if epochs is None else "a held-out source"
    meanings = {"duplicates": "the same as another in this source", "overlap": f"also in {other}"}
    for name, meaning in meanings.items():
        share = f" ({_percent(source[name], read['documents'])})" if source[name] else ""
        yield _fact(name, f"{counted(source[name], 'document')}{share} {meaning}", is_alarming=bool(share))
    yield from _histogram(source)
    if empty := source["files_without_records"]:
        yield _fact("no record in", first_few(empty, _FILES_SHOWN), is_alarming=True)
    bad_count = source["bad_records"]
    refused = f"{counted(bad_count, 'record')} that cannot be read or used"
    yield _fact("refused", refused, is_alarming=bad_count > 0)
    shown = source["bad"][:_BAD_RECORDS_SHOWN]
    yield from (plain(f"    {bad['place']}: {bad['problem']}") for bad in shown)
    yield from (Text("  ") + line for line in left_out_line(bad_count - len(shown), "record"))
    yield from (plain(f"    {hint}", "dim") for hint in dict.fromkeys(bad["hint"] for bad in shown))


def _histogram(source: Report) -> Iterator[Text]:
    if not (buckets := source["lengths"]):
        return
    yield _fact("lengths", f"in tokens; the longest has {source['longest']:,}")
    most = max(bucket["documents"] for bucket in buckets)
    for bucket in buckets:
        bar = "█" * math.ceil(_BAR_WIDTH * bucket["documents"] / most)
        span = f"{bucket['from']:,} to {bucket['to']:,}"
        yield plain(f"    {span:>22}  {bar:{_BAR_WIDTH}} {bucket['documents']:>11,}")


def _fact(name: str, value: str, *, is_alarming: bool = False) -> Text:
    return plain(f"  {name:13} {value}", "yellow" if is_alarming else "")
