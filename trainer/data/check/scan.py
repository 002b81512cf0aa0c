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
_PLACES_IN_A_FIRST_PIECE, _PLACES_IN_A_LATER_PIECE = 100, 5

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Task:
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
    lengths: Counter[int] = field(default_factory=Counter)  # by the bits of a document's tokens
    bad: list[RecordProblem] = field(default_factory=list)
    contents: list[Hashes] = field(default_factory=list)
    identities: list[Hashes] = field(default_factory=list)  # equal for a text and its ids, or for one prompt
    sizes: list[int] | None = None  # the room that each segment takes, if that is asked for
    longest: int = 0
    part_read: float = 1.0  # of the piece
    is_refused: bool = False  # for a fault that `on_error: skip` does not cover


def scan_piece(pipeline: Pipeline, corpus: Corpus, task: Task) -> Scan:
    """A fault that would end a run becomes a finding."""
    found, most = Scan(), _PLACES_IN_A_LATER_PIECE if task.piece.start else _PLACES_IN_A_FIRST_PIECE

    def on_bad(place: Callable[[], str], bad: BadRecord) -> None:
        if len(found.bad) < most:
            found.bad.append({"place": place(), "problem": bad.problem, "hint": bad.hint})

    try:
        _read(pipeline, dataclasses.replace(corpus, on_bad=on_bad), task, found)
    except UserError as error:
        place, _, problem = error.message.rstrip(".").partition(": ")
        if not place.startswith(path := task.piece.file.path) or not problem:
            place, problem = path, error.message.rstrip(".")
        found.bad.insert(0, {"place": place, "problem": problem, "hint": error.hint or ""})
        found.tally["skipped"] += 1
        found.is_refused = True
    return found


def sample(pipeline: Pipeline, corpus: Corpus, task: Task) -> Scan:
    """Raises for a fault, so that an outage cannot pass for a small source."""
    _read(pipeline, corpus, task, found := Scan(sizes=[]))
    return found


def _read(pipeline: Pipeline, corpus: Corpus, task: Task, found: Scan) -> None:
    held: list[Document] = []
    characters = 0
    try:
        for documents in _documents(dataclasses.replace(corpus, keeps=None), task, found):
            held += documents
            characters += sum(map(len, documents))
            if characters >= _CHARACTERS_AT_A_TIME:
                _count(pipeline, task.key, held, found)
                held, characters = [], 0
    finally:
        _count(pipeline, task.key, held, found)


def _documents(corpus: Corpus, task: Task, found: Scan) -> Iterator[list[Document]]:
    """A sample ends where the reader takes more bytes, since only then is it known how many it has used."""
    reader, characters, reached = corpus.reader(task.piece), 0, None
    for number, _, documents in corpus.outcomes(reader, None, found.tally):
        yield documents
        characters += sum(map(len, documents))
        if (
            task.max_records
            and task.max_characters
            and (found.tally["read"] >= task.max_records or characters >= task.max_characters)
        ):
            progress = reader.progress(number)
            if reached and progress > reached:
                found.part_read = reached
                return
            reached = progress


def _count(pipeline: Pipeline, key: str, documents: list[Document], found: Scan) -> None:
    kept: list[Any] = [
        one for one in documents if not (key.startswith(TRAINING) and pipeline.is_held_out(one))
    ]
    found.tally["held_out"] += len(documents) - len(kept)
    found.tally["documents"] -= len(documents) - len(kept)
    if not kept:
        return
    length, is_trimmed = pipeline.spec.data.sequence_length, pipeline.spec.data.long_documents == "trim"
    if isinstance(kept[0], Example):
        segments = pipeline.encoding.fields.index("segments")
        tokens = np.array([np.count_nonzero(example.fields[segments]) for example in kept])
        sizes = [len(example) - 1 for example in kept]
        contents, identities = [one.fields for one in kept], [one.identity for one in kept]
    else:
        contents, identities = kept, pipeline.tokenizer.encode_documents(kept)
        tokens = np.array([len(ids) - 1 for ids in identities])
        taken = np.minimum(tokens, length) if is_trimmed else tokens
        sizes = [min(count - at, length) for count in taken.tolist() for at in range(0, count, length)]
    found.tally.update(tokens=int(tokens.sum()), room=sum(sizes), segments=len(sizes))
    if found.sizes is not None:
        found.sizes += sizes
    found.lengths.update(count.bit_length() for count in tokens.tolist())
    found.longest = max(found.longest, int(tokens.max()))
    found.contents.append(_hashes(contents))
    found.identities.append(_hashes(identities))


def _hashes(values: list[Any]) -> Hashes:
    contents = (value.encode() if isinstance(value, str) else value.tobytes() for value in values)
    return np.frombuffer(
        b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), np.uint64
    )
