"""Read one piece of a file, or its start, and count what it holds."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import BadRecord
from trainer.data.sources.data_file import Piece
from trainer.data.stream.corpus import Corpus, Document, Example, Tally
from trainer.data.stream.pipeline import TRAINING, Pipeline
from trainer.spec.errors import UserError

_CHARACTERS_AT_A_TIME = 1 << 20
# A line's number is found by counting from the file's start, which is slow for a later piece.
_PROBLEMS_IN_A_FIRST_PIECE, _PROBLEMS_IN_A_LATER_PIECE = 100, 5

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class ScanRequest:
    key: str
    piece: Piece
    max_records: int | None = None
    max_characters: int | None = None


class RecordProblem(TypedDict):
    place: str
    """The file, with the record's line or number if that is known."""
    problem: str
    """What is wrong with the record."""
    hint: str
    """How to fix it, or an empty string."""


@dataclass
class Scan:
    tally: Tally = field(default_factory=Counter)  # with `tokens`, `room`, `segments` and `held_out`
    lengths: Counter[int] = field(default_factory=Counter)  # documents, by the bit length of their tokens
    bad: list[RecordProblem] = field(default_factory=list)
    contents: list[Hashes] = field(default_factory=list)
    identities: list[Hashes] = field(default_factory=list)  # for finding overlap with held-out data
    sizes: list[int] | None = None  # each segment's tokens, in `sample` only
    longest: int = 0
    part_read: float = 1.0  # the fraction of the piece that was read
    is_refused: bool = False  # whether it has a fault that `on_error: skip` does not cover


def scan_piece(pipeline: Pipeline, corpus: Corpus, request: ScanRequest) -> Scan:
    """Scan a piece. A fault that would end a run is recorded in the result, and not raised."""
    scan = Scan()
    max_problems = _PROBLEMS_IN_A_LATER_PIECE if request.piece.start else _PROBLEMS_IN_A_FIRST_PIECE

    def on_bad(place: Callable[[], str], bad: BadRecord) -> None:
        if len(scan.bad) < max_problems:
            scan.bad.append({"place": place(), "problem": bad.problem, "hint": bad.hint})

    try:
        _read(pipeline, dataclasses.replace(corpus, on_bad=on_bad), request, scan)
    except UserError as error:
        place, _, problem = error.message.rstrip(".").partition(": ")
        if not place.startswith(path := request.piece.file.path) or not problem:
            place, problem = path, error.message.rstrip(".")
        scan.bad.insert(0, {"place": place, "problem": problem, "hint": error.hint or ""})
        scan.tally["skipped"] += 1
        scan.is_refused = True
    return scan


def sample(pipeline: Pipeline, corpus: Corpus, request: ScanRequest) -> Scan:
    """Scan a piece, and raise any fault, so that an outage is not mistaken for a small source."""
    _read(pipeline, corpus, request, scan := Scan(sizes=[]))
    return scan


def _read(pipeline: Pipeline, corpus: Corpus, request: ScanRequest, scan: Scan) -> None:
    pending: list[Document] = []
    characters = 0
    try:
        for documents in _documents(dataclasses.replace(corpus, keeps=None), request, scan):
            pending += documents
            characters += sum(map(len, documents))
            if characters >= _CHARACTERS_AT_A_TIME:
                _count(pipeline, request.key, pending, scan)
                pending, characters = [], 0
    finally:
        _count(pipeline, request.key, pending, scan)


def _documents(corpus: Corpus, request: ScanRequest, scan: Scan) -> Iterator[list[Document]]:
    """End a sample where the reader fetches more bytes, since only there is its progress exact."""
    reader, characters, reached = corpus.reader(request.piece), 0, None
    for number, _, documents in corpus.outcomes(reader, None, scan.tally):
        yield documents
        characters += sum(map(len, documents))
        if (
            request.max_records
            and request.max_characters
            and (scan.tally["read"] >= request.max_records or characters >= request.max_characters)
        ):
            progress = reader.progress(number)
            if reached and progress > reached:
                scan.part_read = reached
                return
            reached = progress


def _count(pipeline: Pipeline, key: str, documents: list[Document], scan: Scan) -> None:
    kept: list[Any] = documents
    if key.startswith(TRAINING):
        kept = [document for document in documents if not pipeline.is_held_out(document)]
    scan.tally["held_out"] += len(documents) - len(kept)
    scan.tally["documents"] -= len(documents) - len(kept)
    if not kept:
        return
    length, is_trimmed = pipeline.spec.data.sequence_length, pipeline.spec.data.long_documents == "trim"
    if isinstance(kept[0], Example):
        segments = pipeline.encoding.fields.index("segments")
        tokens = np.array([np.count_nonzero(example.fields[segments]) for example in kept])
        sizes = [len(example) - 1 for example in kept]
        contents = [example.fields for example in kept]
        identities = [example.identity for example in kept]
    else:
        contents, identities = kept, pipeline.tokenizer.encode_documents(kept)
        tokens = np.array([len(ids) - 1 for ids in identities])
        taken = np.minimum(tokens, length) if is_trimmed else tokens
        sizes = [min(count - at, length) for count in taken.tolist() for at in range(0, count, length)]
    scan.tally.update(tokens=int(tokens.sum()), room=sum(sizes), segments=len(sizes))
    if scan.sizes is not None:
        scan.sizes += sizes
    scan.lengths.update(count.bit_length() for count in tokens.tolist())
    scan.longest = max(scan.longest, int(tokens.max()))
    scan.contents.append(_hashes(contents))
    scan.identities.append(_hashes(identities))


def _hashes(values: list[Any]) -> Hashes:
    contents = (value.encode() if isinstance(value, str) else value.tobytes() for value in values)
    return np.frombuffer(
        b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), np.uint64
    )
