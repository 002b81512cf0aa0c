"""Scan the sources on several processes, and add up the scans. The result is the JSON of `data check`."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import as_completed
from typing import Any, TypedDict

import numpy as np

from trainer.data.check.scan import Hashes, RecordProblem, Scan, ScanRequest, scan_piece
from trainer.data.processes import process_pool
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.mixing import count_epochs
from trainer.data.stream.pipeline import TRAINING, Pipeline
from trainer.data.stream.shares import blocks_of, has_byte_ranges, is_read_from_start
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL, TRUNCATED
from trainer.spec.recipe.schema import Recipe

_MAX_BAD_RECORDS = 100

Scans = list[tuple[ScanRequest, Scan]]


class SourceReport(TypedDict):
    """Unless `is_whole`, the totals are estimates, scaled up from the sample by bytes."""

    key: str
    """The source's key in the recipe, such as `data.sources.0`."""
    label: str
    """The source's `name`, or else its path or data set."""
    files: int
    """The number of files."""
    bytes: int
    """Their total size."""
    is_whole: bool
    """Whether every record was read."""
    records: int
    """The total of records."""
    documents: int
    """The total of documents that the filters keep or, in post-training, of examples."""
    tokens: int
    """The total of their tokens, including each document's end token."""
    held_out_documents: int
    """The total of documents that `held_out.fraction` takes. The document and token figures omit them."""
    too_long_examples: int
    """The total of post-training examples left out because `data.sequence_length` leaves no room for an
    answer. This and the next two count each example once, before `held_out.fraction` takes its share."""
    identical_pairs: int
    """The total of preference pairs left out because their two answers are the same."""
    truncated_examples: int
    """The total of post-training examples shortened to `data.sequence_length`."""
    read: dict[str, int]
    """The `records`, `documents` and `tokens` that were actually read."""
    lengths: list[dict[str, int]]
    """A histogram of the documents read. Each bin counts the `documents` of `from` to `to` tokens."""
    longest: int
    """Tokens in the longest document read."""
    duplicates: int
    """Documents read that are exact copies of another in this source. A sample finds far fewer than its
    share of these and of `overlap`, since it must contain both copies."""
    bad_records: int
    """The number of bad records among those read."""
    bad: list[RecordProblem]
    """Up to 100 of those records."""
    files_without_records: list[str]
    """The paths of files that hold no record."""
    overlap: int
    """Documents read that are also in a held-out source or, for a held-out source, in the training data.
    Documents are compared by their tokens, and examples by their prompts."""
    epochs: float | None
    """The passes that `train.steps` makes over this source, given the weights, sources that run out,
    trimming and `data.max_segments`. Other padding is not counted. Null for a held-out source."""


class CheckReport(TypedDict):
    """`podctl data check RECIPE --json` prints one object."""

    sources: list[SourceReport]
    """A report on each training source, and then on each held-out source."""
    steps: int
    """The recipe's `train.steps`."""
    last_step: int
    """The step at which the run would end, which is less than `steps` if the data ends first. Padding is
    not counted, so the data may last somewhat longer."""
    sequence_length: int
    """The recipe's `data.sequence_length`."""
    problems: list[str]
    """Faults that would end a run. Any of them makes the command exit with 1."""
    notes: list[str]
    """Remarks on the files, their columns and the mix."""


def build_report(recipe: Recipe, corpora: Mapping[str, Corpus], scans: Mapping[str, Scans]) -> CheckReport:
    training = [key for key in corpora if key.startswith(TRAINING)]
    totals = {key: _estimated_totals(scans[key]) for key in corpora}
    sizes, segments = ([totals[key][name] for key in training] for name in ("room", "segments"))
    epochs, last_step = count_epochs(recipe, sizes, segments)
    trained_on = [key for key in training if corpora[key].source.weight != 0]
    held_out = [key for key in corpora if key not in training]
    identities = {key: _joined(part for _, scan in scans[key] for part in scan.identities) for key in corpora}
    sources = []
    for key, corpus in corpora.items():
        others = _joined(identities[other] for other in (held_out if key in training else trained_on))
        overlap = int(np.count_nonzero(np.isin(identities[key], others)))
        passes = float(f"{epochs[training.index(key)]:.4g}") if key in training else None
        sources.append(_describe(key, corpus, scans[key], totals[key], overlap, passes))
    problems = [problem for key in corpora if (problem := _fatal_problem(key, corpora[key], scans[key]))]
    return CheckReport(
        sources=sources,
        steps=recipe.train.steps,
        last_step=last_step,
        sequence_length=recipe.data.sequence_length,
        problems=problems,
        notes=[],
    )


def _files_without_records(corpus: Corpus, scans: Scans) -> list[str]:
    with_records = {
        request.piece.file.path for request, scan in scans if scan.tally["read"] or scan.tally["skipped"]
    }
    return [file.path for file in corpus.files if file.path not in with_records]


def _estimated_totals(scans: Scans) -> Counter[str]:
    totals: Counter[Any] = Counter()
    for _, scan in scans:
        totals.update({name: count / scan.part_read for name, count in scan.tally.items()})
    return Counter({name: round(count) for name, count in totals.items()})


def _read(scans: Scans) -> Counter[str]:
    return sum((scan.tally for _, scan in scans), Counter())


def _is_whole(scans: Scans) -> bool:
    return all(scan.part_read == 1 for _, scan in scans)


def _describe(
    key: str, corpus: Corpus, scans: Scans, totals: Counter[str], overlap: int, epochs: float | None
) -> SourceReport:
    read, lengths = _read(scans), sum((scan.lengths for _, scan in scans), Counter[int]())
    contents = np.sort(_joined(part for _, scan in scans for part in scan.contents))
    return {
        "key": key,
        "label": corpus.source.name or corpus.source.label,
        "files": len(corpus.files),
        "bytes": sum(file.size for file in corpus.files),
        "is_whole": _is_whole(scans),
        "records": totals["read"],
        "documents": totals["documents"],
        "tokens": totals["tokens"],
        "held_out_documents": totals["held_out"],
        "too_long_examples": totals[CUT_OFF],
        "identical_pairs": totals[IDENTICAL],
        "truncated_examples": totals[TRUNCATED],
        "read": {"records": read["read"], "documents": read["documents"], "tokens": read["tokens"]},
        "lengths": [
            {"from": (1 << bits) >> 1, "to": (1 << bits) - 1, "documents": lengths[bits]}
            for bits in range(min(lengths, default=1), max(lengths, default=0) + 1)
        ],
        "longest": max((scan.longest for _, scan in scans), default=0),
        "duplicates": int(np.count_nonzero(contents[1:] == contents[:-1])),
        "bad_records": read["skipped"],
        "bad": [bad for _, scan in scans for bad in scan.bad][:_MAX_BAD_RECORDS],
        "files_without_records": _files_without_records(corpus, scans),
        "overlap": overlap,
        "epochs": epochs,
    }


def _fatal_problem(key: str, corpus: Corpus, scans: Scans) -> str | None:
    read, source = _read(scans), corpus.source
    if source.weight == 0:
        return None
    if any(scan.is_refused for _, scan in scans):
        return f"{key} has a file that a run would refuse."
    if read["skipped"] and source.on_error == "fail":
        return f"{key} has records that a run would end at. Follow their hints, or set its on_error to skip."
    if not read["documents"] and _is_whole(scans):
        return corpus.nothing_kept(key, read).message
    return None


def _joined(parts: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, np.uint64), *parts])


_BLOCK_BYTES = 32 << 20
_PLACES_SAMPLED = 4  # in a large file of lines, which may be sorted
# A source's sample is shared among its files, within these bounds for each.
_SAMPLE_CHARACTERS, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 64 << 20, 128 << 10, 2 << 20
_CHARACTERS_PER_RECORD = 200  # converts a limit on characters to one on records


def check_sources(
    recipe: Recipe, pipeline: Pipeline, jobs: int | None, *, reads_all: bool
) -> Iterator[dict[str, Any]]:
    """Yield `progress` messages, and then a `summary`."""
    corpora = _corpora(pipeline)
    plan = _all_of if reads_all else _sample_of
    requests = [request for key, corpus in corpora.items() for request in plan(key, corpus)]
    progress = {"bytes": 0, "total_bytes": sum(request.piece.size for request in requests), "documents": 0}
    with process_pool(jobs, len(requests), functools.partial(_make_scanner, pipeline.portable())) as submit:
        running = {submit(request): request for request in requests}
        yield {"progress": progress}
        for future in as_completed(running):
            progress["bytes"] += running[future].piece.size
            progress["documents"] += future.result().tally["documents"]
            yield {"progress": progress}
    scans: dict[str, Scans] = {key: [] for key in corpora}
    for future, request in running.items():
        scans[request.key].append((request, future.result()))
    yield {"summary": build_report(recipe, corpora, scans)}


def _corpora(pipeline: Pipeline) -> dict[str, Corpus]:
    return pipeline.training_corpora() | pipeline.held_out_corpora()


def _all_of(key: str, corpus: Corpus) -> Iterator[ScanRequest]:
    for file in corpus.files:
        size = max(file.size, 1) if is_read_from_start(file) else _BLOCK_BYTES
        yield from (ScanRequest(key, piece) for piece in blocks_of(file, size))


def _sample_of(key: str, corpus: Corpus) -> Iterator[ScanRequest]:
    budget = min(max(_SAMPLE_CHARACTERS // len(corpus.files), _FEWEST_CHARACTERS), _MOST_CHARACTERS)
    for file in filter(lambda file: file.size, corpus.files):
        places = _PLACES_SAMPLED if has_byte_ranges(file) and file.size > _PLACES_SAMPLED * budget else 1
        for piece in blocks_of(file, -(-file.size // places)):
            yield ScanRequest(key, piece, budget // places // _CHARACTERS_PER_RECORD, budget // places)


def _make_scanner(reopen: Callable[[], Pipeline]) -> Callable[[ScanRequest], Scan]:
    pipeline = reopen()
    corpora = _corpora(pipeline)
    return lambda request: scan_piece(pipeline, corpora[request.key], request)
