"""Turn a source's records into documents: transform, filter, sample, and take the text."""

import contextlib
import errno
import functools
import itertools
import logging
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats import reader_for
from trainer.data.formats.reader import (
    BadRecord,
    Cursor,
    Entry,
    MissingColumns,
    Reader,
    ReadOptions,
    Record,
    RetryableFault,
    TemplateLimitation,
)
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, Conventions
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.folders.table import partition_columns
from trainer.data.sources.storage import Storage, streaming
from trainer.data.stream.shares import is_read_from_start, stable_hash
from trainer.data.stream.text_field import TextField, require, shown
from trainer.data.stream.user_function import UserFunction, seeded
from trainer.spec.errors import FinalError, RequestError, UserError, WorkError, counted, summary
from trainer.spec.recipe.post_training import CUT_OFF, IDENTICAL
from trainer.spec.recipe.source import Source
from trainer.spec.sources.fields import FieldPath, as_number, parse_path
from trainer.spec.sources.where import WhereError, parse_where


@dataclass(frozen=True)
class Example:
    """A post-training example. Packing never cuts one."""

    fields: NDArray[np.int32]  # [the encoding's fields, tokens], with segments numbered from 1
    identity: str  # Examples with equal identities fall on the same side of the held-out split.
    record: Record | None = None  # for a reward function

    def __len__(self) -> int:
        """Return one more than the tokens that it takes in a row, as the length of a text segment does."""
        return self.fields.shape[1] + 1


# It takes a record and its source's tally, in which it counts what it leaves out.
ExampleMaker = Callable[[Record, Counter[str]], list[Example]]


Document = str | NDArray[np.int32] | Example  # text, token ids, or a post-training example
# A tally counts the records that were `read`, the bad ones that were `skipped`, and what is left after each
# step: `transformed`, `passed` (by `where`), `sampled`, and `documents` (not empty, and on this side of the
# held-out split). Post-training adds CUT_OFF, IDENTICAL and TRUNCATED.
Tally = Counter[str]
Outcome = tuple[int, Cursor, list[Document]]  # a record's number, the cursor after it, and its documents

_MAX_SKIPS_LOGGED = 5
_SKIP_HINT = "To count such records and leave them out, set the source's on_error to skip."

_log = logging.getLogger(__name__)


@dataclass
class Corpus:
    """A source with its files. What it keeps depends on the seed and the record, never on who reads it."""

    source: Source
    files: Sequence[DataFile]
    storage: Storage
    seed: int
    vocab_size: int
    keeps: Callable[[Document], bool] | None = None  # selects one side of the held-out split
    make_example: ExampleMaker | None = None
    conventions: Conventions = DEFAULT_CONVENTIONS
    # This function is called in place of following the source's `on_error`.
    on_bad: Callable[[Callable[[], str], BadRecord], None] | None = None
    _skips_logged: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        source = self.source
        self.text = TextField(source, self.vocab_size)
        self.where = parse_where(source.where) if source.where else None
        by_field = isinstance(source.keep_probability, str)
        self._probability_path = parse_path(str(source.keep_probability)) if by_field else None
        self._transform = (
            Transform(source.transform, source.text_fields[0], self.storage) if source.transform else None
        )
        compared = self.where.fields if self.where else ()
        used = [*self.text.used, *compared, self._probability_path]
        quoting = source.quoting or self.conventions.default_quoting
        self._options = ReadOptions(
            source.model_copy(update={"quoting": quoting}),
            text_fields=["text"] if source.transform else source.text_fields,
            fields=None if source.transform or self.make_example else _columns_of(used),
            compared=_columns_of(compared),
            makes_examples=self.make_example is not None,
        )

    def reader(self, piece: Piece) -> Reader:
        return reader_for(piece, self.storage, self._options)

    def documents(
        self, reader: Reader, cursor: Cursor | None, tally: Tally, max_records: int | None = None
    ) -> Iterator[Outcome]:
        return filter(
            operator.itemgetter(2), itertools.islice(self.outcomes(reader, cursor, tally), max_records)
        )

    def outcomes(self, reader: Reader, cursor: Cursor | None, tally: Tally) -> Iterator[Outcome]:
        for number, after, record in self._entries(reader, cursor, tally):
            tally["read"] += 1
            try:
                if isinstance(record, BadRecord):
                    raise record
                documents = self._documents_of(record, reader, number, tally)
            except BadRecord as bad:
                if isinstance(bad, MissingColumns):
                    bad.hint = f"{reader.missing_field_hint()} {bad.hint}".lstrip()
                self._fail_or_skip(functools.partial(reader.place, number), bad, tally)
                documents = []
            if documents:
                tally["documents"] += len(documents)
            yield number, after, documents

    def entries(self, reader: Reader, cursor: Cursor | None) -> Iterator[Entry]:
        """Return the reader's entries, with the columns that a partitioned table has in folder names."""
        entries = reader.entries(cursor)
        columns = partition_columns(reader.path) if self.conventions.has_partition_columns else {}
        if not columns:
            return entries
        return (
            (number, after, record if isinstance(record, BadRecord) else columns | record)
            for number, after, record in entries
        )

    def transformed(self, record: Record, reader: Reader, number: int) -> list[Record]:
        if self._transform is None:
            return [record]
        return self._transform(record, self._draw(reader, number, "transform"))

    def nothing_kept(self, key: str, tally: Tally) -> RequestError:
        source = self.source
        causes = {
            "transformed": "the transform gives nothing" if source.transform else "every record is refused",
            "passed": f"no record passes the filter `{source.where}`",
            "sampled": "keep_probability keeps no record",
            "documents": "every document is empty or held out",
        }
        cause = next((cause for count, cause in causes.items() if not tally[count]), causes["documents"])
        if not tally["read"]:
            cause = "it has no records"
        if tally["skipped"] and tally["sampled"]:
            cause = "every record that is left is refused"
        if tally[CUT_OFF]:
            examples = counted(tally[CUT_OFF], "example")
            cause = f"data.sequence_length leaves no room for the answer in {examples}"
        elif tally[IDENTICAL]:
            cause = f"chosen and rejected are the same in {tally[IDENTICAL]:,} pairs"
        return RequestError(
            f"{key} ({source.label}) holds no text to train on: {cause}.",
            hint=f"Records read: {tally['read']:,}. Fix that source, or remove it.",
        )

    def _entries(self, reader: Reader, cursor: Cursor | None, tally: Tally) -> Iterator[Entry]:
        number = None
        try:
            entries, file = self.entries(reader, cursor), reader.piece.file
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
                # The machine failed, and not the file. Skipping would make the batches depend on the machine.
                raise WorkError(f"Cannot read {reader.path}: {summary(error)}.") from error
            damage = RetryableFault(
                f"cannot read {'on from here' if number else 'this file'}: {summary(error).rstrip('.')}",
                "Check that it is complete, and what its name says it is.",
            )
            # Every lane with a piece of such a file meets the same damage.
            is_counted = not (reader.piece.start and is_read_from_start(reader.piece.file))
            place = functools.partial(reader.place, number) if number else lambda: reader.path
            self._fail_or_skip(place, damage, tally if is_counted else Counter())

    def _fail_or_skip(self, place: Callable[[], str], bad: BadRecord, tally: Tally) -> None:
        if self.source.on_error == "fail" and not self.on_bad:
            failure = WorkError if isinstance(bad, RetryableFault) else FinalError
            error = RequestError if isinstance(bad, TemplateLimitation) else failure
            raise error(f"{place()}: {bad.problem}.", hint=f"{bad.hint} {_SKIP_HINT}") from None
        tally["skipped"] += 1
        self._skips_logged += 1
        if self.on_bad:
            self.on_bad(place, bad)
        elif self._skips_logged <= _MAX_SKIPS_LOGGED:
            _log.warning("skipped %s: %s", place(), bad.problem)
        elif self._skips_logged == _MAX_SKIPS_LOGGED + 1:
            _log.warning("further skipped records are not listed: `podctl status` counts them")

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
            if self.make_example:
                made: Sequence[Document] = self.make_example(record, tally)
            else:
                made = [self.text.document(record, reader)]
            for document in made:
                is_blank = not len(document) or (isinstance(document, str) and document.isspace())
                if not is_blank and (self.keeps is None or self.keeps(document)):
                    documents.append(document)
        return documents

    def _draw(self, reader: Reader, number: int, purpose: object) -> int:
        """Hash a record to a random number. The path is relative, so moving the source changes nothing."""
        return stable_hash(self.seed, reader.path[self._root_length :], number, purpose)

    @functools.cached_property
    def _root_length(self) -> int:
        return len(os.path.commonprefix([file.path for file in self.files]).rpartition("/")[0])  # noqa: RUF071

    def _probability(self, record: Record, reader: Reader) -> float:
        name = self.source.keep_probability
        if self._probability_path is None:
            return float(name or 0)
        _, value = require(record, [self._probability_path], str(name), reader, "keep_probability")
        probability = as_number(value)
        if probability is None or not 0 <= probability <= 1:
            raise BadRecord(f"'{name}' is {shown(value)}, not a probability from 0 to 1")
        return probability


def _columns_of(paths: Iterable[FieldPath | None]) -> frozenset[str]:
    return frozenset(str(path[0]).partition(".")[0] for path in paths if path)


MAX_OUTPUTS = 1_000_000


class Transform:
    def __init__(self, name: str, text_field: str, storage: Storage) -> None:
        self._function, self._text_field = UserFunction(name, "transform", storage), text_field

    def __call__(self, record: Record, seed: int) -> list[Record]:
        with seeded(seed):
            try:
                return self._records(self._function.call(record))
            except BadRecord:
                raise
            except (Exception, SystemExit) as error:
                raise RetryableFault(
                    f"the transform failed on this record, {self._function.describe(error)}",
                    "Fix the transform.",
                ) from None

    def _records(self, result: Any) -> list[Record]:
        is_several = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
        records = []
        for item in result if is_several else [result]:
            if isinstance(item, str | Mapping):
                records.append({self._text_field: item} if isinstance(item, str) else dict(item))
            elif item is not None:
                raise BadRecord(
                    f"{self._function.name}() gave {item!r:.40} for this record",
                    "Return a dict or a string, None to drop the record, or a list or generator of them.",
                )
            if len(records) > MAX_OUTPUTS:
                raise BadRecord(
                    f"{self._function.name}() gave more than the limit of {MAX_OUTPUTS:,} records for it"
                )
        return records
