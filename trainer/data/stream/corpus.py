"""From a source's records to its documents: transform, filter, sample, and take the text."""

import contextlib
import errno
import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats import reader_for
from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Cursor,
    Entry,
    Reader,
    Record,
    Wanted,
    is_unicode,
    not_utf8,
    too_large,
)
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.storage import Storage, streaming
from trainer.data.stream.example import Example, ExampleMaker
from trainer.data.stream.shares import is_read_from_start, stable_hash
from trainer.data.stream.transform import Transform
from trainer.spec.errors import RequestError, UserError, WorkError, summary
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL
from trainer.spec.sources.fields import (
    MISSING,
    FieldPath,
    as_number,
    field_names,
    look_up,
    no_such_field,
    parse_path,
)
from trainer.spec.sources.where import WhereError, parse_where

Document = str | NDArray[np.int32] | Example  # text, token ids, or of post-training
# read: records in the files. skipped: bad ones. The others count what is left after each stage:
# transformed, passed (`where`), sampled, and documents (neither empty nor across the held-out split).
# Post-training adds three.
Tally = Counter[str]

_USUAL_TEXT_FIELDS = ("text", "tokens", "input_ids")
_MAX_SKIPS_LOGGED = 5
_SKIP_HINT = "To count bad records and leave them out, set the source's on_error to skip."

_log = logging.getLogger(__name__)


@dataclass
class Corpus:
    """A source with its files. What it keeps depends on the seed and the record, never on who reads it."""

    source: Source
    files: Sequence[DataFile]
    storage: Storage
    seed: int
    vocab_size: int
    keeps: Callable[[Document], bool] | None = None  # this side of the held-out split
    make_example: ExampleMaker | None = None
    _skips_logged: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        source = self.source
        names = _USUAL_TEXT_FIELDS if source.text == "text" else (source.text,)
        self._text_paths = list(map(parse_path, names))
        self.where = parse_where(source.where) if source.where else None
        by_field = isinstance(source.keep_probability, str)
        self._probability_path = parse_path(str(source.keep_probability)) if by_field else None
        self._transform = Transform(source.transform, source.text, self.storage) if source.transform else None
        used = [*self._text_paths, *(self.where.fields if self.where else ()), self._probability_path]
        fields = frozenset(str(path[0]).partition(".")[0] for path in used if path)
        self._wanted = Wanted(
            text_field="text" if source.transform else source.text,
            fields=None if source.transform or self.make_example else fields,
            whole_files=source.document == "file",
            skips=source.on_error == "skip",
        )

    def reader(self, piece: Piece) -> Reader:
        return reader_for(piece, self.storage, self._wanted)

    def documents(
        self, reader: Reader, cursor: Cursor | None, tally: Tally, max_records: int | None = None
    ) -> Iterator[tuple[int, Cursor, list[Document]]]:
        """For each record that gives any: its number, the cursor after it, and its documents."""
        for number, after, record in itertools.islice(self._entries(reader, cursor, tally), max_records):
            tally["read"] += 1
            try:
                if isinstance(record, BadRecord):
                    raise record
                documents = self._documents_of(record, reader, number, tally)
            except BadRecord as bad:
                self._fail_or_skip(functools.partial(reader.place, number), bad, tally)
                continue
            if documents:
                tally["documents"] += len(documents)
                yield number, after, documents

    def transformed(self, record: Record, reader: Reader, number: int) -> list[Record]:
        if self._transform is None:
            return [record]
        return self._transform(record, self._draw(reader, number, "transform"))

    def nothing_kept(self, key: str, tally: Tally) -> RequestError:
        source = self.source
        stages = {
            "transformed": "the transform gives nothing" if source.transform else "every record is bad",
            "passed": f"no record passes the filter `{source.where}`",
            "sampled": "keep_probability keeps no record",
            "documents": "every document is empty or held out",
        }
        cause = next((cause for stage, cause in stages.items() if not tally[stage]), stages["documents"])
        cause = "it has no records" if not tally["read"] else cause
        cause = "every record that is left is bad" if tally["skipped"] and tally["sampled"] else cause
        if tally[CUT_OFF]:
            cause = f"data.sequence_length leaves no room for the answer in {tally[CUT_OFF]:,} examples"
        elif tally[IDENTICAL]:
            cause = f"chosen and rejected are the same in {tally[IDENTICAL]:,} pairs"
        return RequestError(
            f"{key} ({source.label}) holds no text to train on: {cause}.",
            hint=f"Records read: {tally['read']:,}. Fix that source, or remove it.",
        )

    def _entries(self, reader: Reader, cursor: Cursor | None, tally: Tally) -> Iterator[Entry]:
        number = None
        try:
            entries, file = reader.entries(cursor), reader.piece.file
            must_catch_up = cursor is not None and not file.seekable
            with streaming(file) if must_catch_up else contextlib.nullcontext():
                first = list(itertools.islice(entries, 1))
            for entry in itertools.chain(first, entries):
                number = entry[0]
                yield entry
        except UserError:
            raise
        except Exception as error:  # Each decoder has errors of its own.
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                # This machine's fault, not the file's: to skip would make the batches depend on it.
                raise WorkError(f"Cannot read {reader.path}: {summary(error)}.") from error
            damage = BadRecord(
                f"cannot read {'on from here' if number else 'this file'}: {summary(error).rstrip('.')}",
                "Check that it is complete, and what its name says it is.",
            )
            # Every lane with a piece of such a file meets the same damage.
            is_counted = not (reader.piece.start and is_read_from_start(reader.piece.file))
            place = functools.partial(reader.place, number) if number else lambda: reader.path
            self._fail_or_skip(place, damage, tally if is_counted else Counter())

    def _fail_or_skip(self, place: Callable[[], str], bad: BadRecord, tally: Tally) -> None:
        if self.source.on_error == "fail":
            raise WorkError(f"{place()}: {bad.problem}.", hint=f"{bad.hint} {_SKIP_HINT}") from None
        tally["skipped"] += 1
        self._skips_logged += 1
        if self._skips_logged <= _MAX_SKIPS_LOGGED:
            _log.warning("skipped %s: %s", place(), bad.problem)

    def _documents_of(self, original: Record, reader: Reader, number: int, tally: Tally) -> list[Document]:
        documents = []
        for order, record in enumerate(self.transformed(original, reader, number)):
            tally["transformed"] += 1
            try:
                if self.where and not self.where.test(record):
                    continue
            except WhereError as error:
                raise BadRecord(f"`where` {error}", "Fix the record or the filter.") from None
            tally["passed"] += 1
            is_sampled = self.source.keep_probability is not None
            if is_sampled and self._draw(reader, number, order) >= self._probability(record, reader) * 2**64:
                continue
            tally["sampled"] += 1
            document = (
                self.make_example(record, tally) if self.make_example else self._document(record, reader)
            )
            if document is None:
                continue
            is_blank = not len(document) or (isinstance(document, str) and document.isspace())
            if not is_blank and (self.keeps is None or self.keeps(document)):
                documents.append(document)
        return documents

    def _draw(self, reader: Reader, number: int, purpose: object) -> int:
        """A record is known by its file's name within the source, so moving the source changes nothing."""
        return stable_hash(self.seed, reader.path[self._root_length :], number, purpose)

    @functools.cached_property
    def _root_length(self) -> int:
        return len(os.path.commonprefix([file.path for file in self.files]).rpartition("/")[0])  # noqa: RUF071

    def _probability(self, record: Record, reader: Reader) -> float:
        name = self.source.keep_probability
        if self._probability_path is None:
            return float(name or 0)
        value = _require(record, [self._probability_path], str(name), reader, "keep_probability")
        probability = as_number(value)
        if probability is None or not 0 <= probability <= 1:
            raise BadRecord(f"'{name}' is {_shown(value)}, not a probability from 0 to 1")
        return probability

    def _document(self, record: Record, reader: Reader) -> Document:
        name = self.source.text
        value = record.get(name, MISSING)
        if value is MISSING:
            value = _require(record, self._text_paths, name, reader, "text")
        if not isinstance(value, str):
            if isinstance(value, list | tuple | np.ndarray):
                return self._token_ids(value)
            if not isinstance(value, bytes):
                raise BadRecord(f"'{name}' is {_shown(value)}, not text")
            value = value.decode("utf-8", "surrogateescape")
        if len(value) > MAX_RECORD_BYTES:
            raise too_large()
        if not is_unicode(value):
            raise not_utf8()
        return value

    def _token_ids(self, values: Any) -> NDArray[np.int32]:
        if len(values) > MAX_RECORD_BYTES // 4:
            raise too_large()
        if not len(values):
            return np.empty(0, np.int32)
        try:
            ids = np.asarray(values) if isinstance(values[0], int | np.integer) else None
        except ValueError:  # There are lists among them.
            ids = None
        if ids is None or ids.dtype.kind not in "iu":
            raise BadRecord(f"'{self.source.text}' is {_shown(values[:8])}, not text or a list of token ids")
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise BadRecord(
                f"the token id {ids.min() if ids.min() < 0 else ids.max()} is beyond the vocabulary "
                f"of {self.vocab_size:,}",
                "Name the tokenizer that made these ids.",
            )
        return ids.astype(np.int32)


def _require(record: Record, paths: list[FieldPath], name: str, reader: Reader, key: str) -> Any:
    for path in paths:
        if (value := look_up(record, path)) is not MISSING:
            return value
    raise BadRecord(
        no_such_field(name, [*field_names(record), *reader.unread_fields]),
        f"Name the right one in the source, as `{key}: FIELD`.",
    )


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.40}"
