"""What `data check` shows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from podctl.views.data import percent
from podctl.views.text import left_out_line, plain
from trainer.spec.errors import counted, first_few
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL, TRUNCATED, example_remedies

_BAR_WIDTH = 30
_BAD_RECORDS_SHOWN = 10
_FILES_SHOWN = 10
# For each cause in a tally: its field in the report, its line's name, and what that line counts.
_LOSSES = {
    CUT_OFF: ("too_long_examples", "left out", "example", "with no room for an answer"),
    IDENTICAL: ("identical_pairs", "left out", "pair", "whose two answers are the same"),
    TRUNCATED: ("truncated_examples", "shortened", "example", "longer than data.sequence_length"),
}

Report = Mapping[str, Any]


def report_view(report: Report) -> RenderableType:
    lines = [line for source in report["sources"] for line in (*_source_lines(source), Text())]
    losses = {
        cause: sum(source[field] for source in report["sources"]) for cause, (field, *_) in _LOSSES.items()
    }
    notes = [*report["notes"], *example_remedies(losses, report["sequence_length"])]
    if report["last_step"] < report["steps"]:
        notes.append(
            f"The data ends at about step {report['last_step']:,} of {report['steps']:,}, "
            "or somewhat later, since padding is not counted."
        )
    lines += (plain(note, "yellow") for note in notes)
    if not all(source["is_whole"] for source in report["sources"]):
        lines.append(
            plain("Figures with ~ are estimates, and the others are of the sample. --all reads everything.")
        )
    elif not report["problems"]:
        lines.append(plain("Every record was read, and none would end a run."))
    return Group(*lines)


def _source_lines(source: Report) -> Iterator[Text]:
    about, read = "" if source["is_whole"] else "~", source["read"]
    yield plain(f"{source['key']}: {source['label']}", "bold")
    sample = "" if source["is_whole"] else f", with a sample of {counted(read['records'], 'record')}"
    yield _fact("files", f"{source['files']:,} ({source['bytes'] / 2**20:,.1f} MiB){sample}")
    for name in ("records", "documents", "tokens"):
        yield _fact(name, f"{about}{source[name]:,}")
    if source["held_out_documents"]:
        yield _fact("held out", f"{about}{counted(source['held_out_documents'], 'more document')}")
    for field, name, noun, cause in _LOSSES.values():
        if source[field]:
            yield _fact(name, f"{about}{counted(source[field], noun)} {cause}", is_alarming=True)
    if source["epochs"] is not None:
        yield _fact(
            "epochs", f"{about}{source['epochs']:,g} (the passes that the run makes within train.steps)"
        )
    other = "the training data" if source["epochs"] is None else "a held-out source"
    for name, meaning in (
        ("duplicates", "the same as another in this source"),
        ("overlap", f"also in {other}"),
    ):
        share = f" ({percent(source[name], read['documents'])})" if source[name] else ""
        yield _fact(name, f"{counted(source[name], 'document')}{share} {meaning}", is_alarming=bool(share))
    yield from _histogram(source)
    if empty := source["files_without_records"]:
        yield _fact("no record in", first_few(empty, _FILES_SHOWN), is_alarming=True)
    yield _fact(
        "refused",
        f"{counted(source['bad_records'], 'record')} that cannot be read or used",
        is_alarming=bool(source["bad_records"]),
    )
    shown = source["bad"][:_BAD_RECORDS_SHOWN]
    yield from (plain(f"    {bad['place']}: {bad['problem']}") for bad in shown)
    yield from (Text("  ") + line for line in left_out_line(source["bad_records"] - len(shown), "record"))
    yield from (plain(f"    {hint}", "dim") for hint in dict.fromkeys(bad["hint"] for bad in shown))


def _histogram(source: Report) -> Iterator[Text]:
    if not (buckets := source["lengths"]):
        return
    yield _fact("lengths", f"in tokens; the longest has {source['longest']:,}")
    most = max(bucket["documents"] for bucket in buckets)
    for bucket in buckets:
        bar, span = (
            "█" * math.ceil(_BAR_WIDTH * bucket["documents"] / most),
            f"{bucket['from']:,} to {bucket['to']:,}",
        )
        yield plain(f"    {span:>22}  {bar:{_BAR_WIDTH}} {bucket['documents']:>11,}")


def _fact(name: str, value: str, *, is_alarming: bool = False) -> Text:
    return plain(f"  {name:13} {value}", "yellow" if is_alarming else "")
