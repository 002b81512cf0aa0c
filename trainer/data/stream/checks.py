"""Check the data before the first step, for faults that end the launch and costs worth a note."""

import itertools
import math
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sized

from trainer.data.formats.columnar import ParquetReader
from trainer.data.formats.reader import BadRecord, Record
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.folders.prepared import read_manifest
from trainer.data.stream.batch import Tallies
from trainer.data.stream.corpus import Corpus, Example
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.shares import is_read_from_start, shard_files
from trainer.data.stream.text_field import shown
from trainer.data.stream.unseen import check_unseen
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError, UserError, WorkError, first_few
from trainer.spec.sources.fields import MISSING, field_names, look_up, no_such_field, path_name, typed_value
from trainer.spec.sources.files import format_of, is_url
from trainer.spec.sources.where import Comparison, WhereError, as_compared

_MAX_EMPTY_FILE_BYTES, _REMOTE_FILES_OPENED = 64 << 10, 16
_MAX_BYTES_OF_IDS_CHECKED = 32 << 20
_COST_WORTH_A_NOTE = 1.2
_MIN_REREAD_BYTES_WORTH_A_NOTE = 8 << 20  # in each pass
_MIN_PARQUET_BYTES_WORTH_A_LOOK = 8 << 20


def survey(pipeline: Pipeline) -> list[str]:
    """Check every source, and return notes for the user. Only one process calls this."""
    notes: list[str] = []
    training = {
        key: corpus for key, corpus in pipeline.training_corpora().items() if corpus.source.weight != 0
    }
    for key, corpus in (training | pipeline.held_out_corpora()).items():
        notes += survey_source(key, corpus, pipeline.tokenizer, pipeline.make_encoding())
        _read_the_start(corpus)
    check_unseen(pipeline.held_out_corpora(), training)
    return notes + list(mix_notes(pipeline, training))


def survey_source(
    key: str, corpus: Corpus, tokenizer: Tokenizer | None, encoding: Encoding | None = None
) -> list[str]:
    return [*survey_records(key, corpus, tokenizer, encoding), *_empty_files_notes(key, corpus)]


def mix_notes(pipeline: Pipeline, training: dict[str, Corpus]) -> Iterator[str]:
    for key, corpus in training.items():
        yield from _overlap_notes(key, corpus, pipeline)
        yield from _division_notes(key, corpus, pipeline.spec.lanes)


def check_kept(pipeline: Pipeline, tallies: Tallies) -> None:
    """Refuse a source with no documents. `tallies` are all lanes' totals after the first batch."""
    for (key, corpus), tally in zip(pipeline.training_corpora().items(), tallies, strict=True):
        if not tally.get("documents") and corpus.source.weight != 0:
            raise corpus.nothing_kept(key, Counter(tally))


def _check_prepared_tokenizer(corpus: Corpus, tokenizer: Tokenizer | None) -> None:
    shards = [file.path for file in corpus.files if format_of(file.path) == "array_record"]
    digest = tokenizer.digest if tokenizer else None
    for folder in sorted({*map(posixpath.dirname, shards)}):
        manifest = read_manifest(folder, corpus.storage)
        if manifest and manifest.tokenizer and manifest.tokenizer.digest != digest:
            raise RequestError(
                f"{folder} holds the token ids of another tokenizer, {manifest.tokenizer.name}.",
                hint="Use that tokenizer, or prepare the data again.",
            )


def _empty_files_notes(key: str, corpus: Corpus) -> Iterator[str]:
    """Open the small files to find empty ones. Remote files are tried only if others are much larger."""
    files = sorted(corpus.files, key=lambda file: file.size)
    is_remote = is_url(files[0].path)
    limit = min(files[-1].size // 2, _MAX_EMPTY_FILE_BYTES) if is_remote else _MAX_EMPTY_FILE_BYTES
    small = [file for file in files if 0 < file.size <= limit][: _REMOTE_FILES_OPENED if is_remote else None]
    empty = [file for file in files if not file.size]
    empty += [file for file in small if _has_no_record(file, corpus)]
    if empty:
        yield f"{key}: there is no record in {first_few(sorted(file.path for file in empty))}."


def _has_no_record(file: DataFile, corpus: Corpus) -> bool:
    try:
        return next(corpus.reader(Piece.whole(file)).entries(None), None) is None
    except UserError:
        raise
    except Exception:  # The lanes report it.
        return False


def _read_the_start(corpus: Corpus) -> None:
    """Read the first record now, since it reveals a file of the wrong kind and a lane may reach it late.

    A small local source of token ids is read whole. In any other, a wrong id is found when it is reached.
    """
    files = [file for file in corpus.files if file.size]
    is_small = sum(file.size for file in files) <= _MAX_BYTES_OF_IDS_CHECKED
    if corpus.source.on_error == "skip" or (is_small and any(is_url(file.path) for file in files)):
        return  # The lanes soon read all of a small source, and it should not be fetched twice.
    for file in files if is_small else files[:1]:
        reader = corpus.reader(Piece.whole(file))
        for _, _, documents in corpus.documents(reader, None, Counter(), None if is_small else 1):
            if isinstance(documents[0], str | Example):
                return


def _overlap_notes(key: str, corpus: Corpus, pipeline: Pipeline) -> Iterator[str]:
    if overlap := pipeline.overlap(key, corpus.source) - {file.path for file in corpus.files}:
        names = first_few(sorted(overlap), most=1)
        yield f"{key}: training leaves out {names}, which data.held_out.sources names too."


def _division_notes(key: str, corpus: Corpus, lanes: int) -> Iterator[str]:
    pieces = [piece for share in shard_files(corpus.files, lanes) for piece in share]
    readers = Counter(piece.file for piece in pieces if piece.size < piece.file.size)
    rereads = {file: (count - 1) * _undivided_bytes(file, corpus, count) for file, count in readers.items()}
    cost = 1 + sum(rereads.values()) / max(sum(file.size for file in corpus.files), 1)
    if cost <= _COST_WORTH_A_NOTE or sum(rereads.values()) < _MIN_REREAD_BYTES_WORTH_A_NOTE:
        return
    worst = max(rereads, key=rereads.__getitem__)
    yield (
        f"{key}: {worst.path} cannot be divided, so each of {readers[worst]} parallel data streams "
        f"(data.lanes) goes through it. No record is repeated, but reading is {cost:.1f} times the work, "
        "and a resume reads up to its place again. "
        f"Split it into {lanes} or more files, or convert it with `podctl data prepare`."
    )


def _undivided_bytes(file: DataFile, corpus: Corpus, readers: int) -> float:
    if is_read_from_start(file):
        return file.size
    reader = corpus.reader(Piece.whole(file))
    if isinstance(reader, ParquetReader) and readers > 2 and file.size >= _MIN_PARQUET_BYTES_WORTH_A_LOOK:
        try:
            # On average, half a group lies before a lane's rows.
            return file.size * reader.largest_row_group_fraction() / 2
        except (ValueError, OSError, WorkError):
            return 0  # The lanes report it.
    return 0


_FILES_SAMPLED, _RECORDS_SAMPLED = 8, 1000
_RECORDS_FOR_COLUMNS = 200
_VALUES_SHOWN = 5

_Sampled = tuple[Record, list[str]]  # a record, and its file's columns that were not fetched


class _ComparisonStats:
    """The results of one comparison in a `where` filter, and the values that it has seen."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        names = map(path_name, comparison.fields)
        labels = (f"len({name})" if f"len({name})" in comparison.text else name for name in names)
        self._values: dict[str, dict[str, None]] = {label: {} for label in labels}
        self.results: set[bool] = set()

    def take(self, record: Record) -> None:
        try:
            self.results.add(self._comparison.test(record))
        except WhereError:  # The lanes report it, unless an earlier comparison guards this one.
            return
        for path, (label, seen) in zip(self._comparison.fields, self._values.items(), strict=False):
            if len(seen) <= _VALUES_SHOWN:
                value = look_up(record, path)
                value = None if value is MISSING else as_compared(value)
                if label.startswith("len(") and isinstance(value, Sized):
                    value = len(value)
                seen[shown(value)] = None

    def note(self, records: int) -> str:
        parts = []
        for name, seen in self._values.items():
            listed = ", ".join([*seen][:_VALUES_SHOWN])
            parts.append(f"{name} is {listed}{' and others' if len(seen) > _VALUES_SHOWN else ''}")
        verdict = f"holds for {'all' if True in self.results else 'none'} of the first {records:,} records"
        return f"`{self._comparison.text}` {verdict}, in which {'; '.join(parts)}."


def survey_records(
    key: str, corpus: Corpus, tokenizer: Tokenizer | None, encoding: Encoding | None
) -> list[str]:
    """Sample the source once, and return notes on its filter and, in post-training, on its columns."""
    _check_prepared_tokenizer(corpus, tokenizer)
    sample = _sample(corpus)
    if encoding is None or not corpus.make_example:
        return _survey_fields(key, corpus, sample)
    first = list(itertools.islice(sample, _RECORDS_FOR_COLUMNS))
    return _survey_fields(key, corpus, itertools.chain(first, sample)) + _columns_note(key, first, encoding)


def _survey_fields(key: str, corpus: Corpus, sample: Iterable[_Sampled]) -> list[str]:
    """A field that all records lack is treated as a typo. A comparison that never varies gets a note."""
    where, is_joined = corpus.where, corpus.text.is_joined and not corpus.make_example
    unseen = dict.fromkeys(corpus.text.paths if is_joined else (), "text")
    if where:
        unseen |= {path: "where" for path in where.fields if path not in where.optional}
    constant = list(map(_ComparisonStats, where.comparisons)) if where else []
    present: dict[str, None] = {}
    records = 0
    for record, unread in sample if unseen or constant else ():
        records += 1
        for stats in constant:
            stats.take(record)
        constant = [stats for stats in constant if len(stats.results) < 2]
        if unseen := {path: use for path, use in unseen.items() if look_up(record, path) is MISSING}:
            present |= dict.fromkeys([*field_names(record), *unread])
        elif not constant:
            break
    if unseen and present:
        path, use = next(iter(unseen.items()))
        name = path_name(path)
        rare = f"Text needs 'quotes'. If the field is only rare, add `{name} != null` to the filter."
        raise RequestError(
            f"{key}.{use}: in {corpus.source.label}, {no_such_field(name, list(present))}.",
            hint=rare if use == "where" else "Correct the name, or remove it from the list.",
        )
    return [f"{key}.where: {stats.note(records)}" for stats in constant if stats.results]


def _columns_note(key: str, sample: list[_Sampled], encoding: Encoding) -> list[str]:
    """Say which columns reach the model, since post-training chooses them by their names."""
    read, present = set[str](), dict[str, None]()
    for record, _ in sample:
        read |= encoding.columns_read(record)
        present |= {name: None for name, value in record.items() if typed_value(value) not in (None, "", [])}
    if not read:
        return []
    used = [f"{name!s:.60}" for name in present if name in read]
    unused = [f"{name!s:.60}" for name in present if name not in read]
    note = f"{key}: the model reads the {'column' if len(used) == 1 else 'columns'} {', '.join(used)}"
    return [f"{note}, and not {', '.join(unused)}." if unused else f"{note}."]


def _sample(corpus: Corpus) -> Iterator[_Sampled]:
    """Yield the first records of a few files. Bad ones are left to the lanes, which apply `on_error`."""
    for file in corpus.files[:: math.ceil(len(corpus.files) / _FILES_SAMPLED)]:
        reader = corpus.reader(Piece.whole(file))
        try:
            for number, _, record in itertools.islice(corpus.entries(reader, None), _RECORDS_SAMPLED):
                if not isinstance(record, BadRecord):
                    for transformed in corpus.transformed(record, reader, number):
                        yield transformed, reader.unread_fields
        except UserError:
            raise
        except Exception:
            continue
