"""Before the first step: faults that end the launch, and costs that the user should know of."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from trainer.data.formats.parquet import ParquetReader
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.manifest import read_manifest
from trainer.data.stream.batch import Tallies
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.example import Example
from trainer.data.stream.field_survey import columns_note, survey_fields
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.shares import deal, is_read_from_start
from trainer.data.stream.unseen import check_unseen
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError, UserError, WorkError, first_few
from trainer.spec.sources.files import format_of, is_url

_MAX_EMPTY_FILE_BYTES, _REMOTE_FILES_OPENED = 64 << 10, 16
_MAX_BYTES_OF_IDS_CHECKED = 32 << 20
_COST_WORTH_A_NOTE = 1.2
_MIN_REREAD_BYTES_WORTH_A_NOTE = 8 << 20  # in each pass
_MIN_PARQUET_BYTES_WORTH_A_LOOK = 8 << 20


def survey(pipeline: Pipeline) -> list[str]:
    """On one process. Returns notes for the user."""
    notes: list[str] = []
    training = {
        key: corpus for key, corpus in pipeline.training_corpora().items() if corpus.source.weight != 0
    }
    for key, corpus in (training | pipeline.held_out_corpora()).items():
        notes += survey_source(key, corpus, pipeline.tokenizer)
        notes += columns_note(key, corpus, pipeline.encoding(pipeline.spec, pipeline.tokenizer))
        _read_the_start(corpus)
    check_unseen(pipeline.held_out_corpora(), training)
    return notes + list(mix_notes(pipeline, training))


def survey_source(key: str, corpus: Corpus, tokenizer: Tokenizer | None) -> list[str]:
    check_prepared_tokenizer(corpus, tokenizer)
    return [*survey_fields(key, corpus), *filter(None, [_empty_files_note(key, corpus)])]


def mix_notes(pipeline: Pipeline, training: dict[str, Corpus]) -> Iterator[str]:
    for key, corpus in training.items():
        yield from filter(
            None, [_overlap_note(key, corpus, pipeline), _division_note(key, corpus, pipeline.spec.lanes)]
        )


def check_kept(pipeline: Pipeline, tallies: Tallies) -> None:
    """`tallies` are those of all lanes after the first batch, for which each looked into every source."""
    for (key, corpus), tally in zip(pipeline.training_corpora().items(), tallies, strict=True):
        if not tally.get("documents") and corpus.source.weight != 0:
            raise corpus.nothing_kept(key, Counter(tally))


def check_prepared_tokenizer(corpus: Corpus, tokenizer: Tokenizer | None) -> None:
    folders = {
        posixpath.dirname(file.path) for file in corpus.files if format_of(file.path) == "array_record"
    }
    for folder in sorted(folders):
        manifest = read_manifest(folder, corpus.storage)
        if manifest and manifest.tokenizer and manifest.tokenizer.digest != (tokenizer and tokenizer.digest):
            raise RequestError(
                f"{folder} holds the token ids of another tokenizer, {manifest.tokenizer.name}.",
                hint="Use that tokenizer, or prepare the data again.",
            )


def _empty_files_note(key: str, corpus: Corpus) -> str | None:
    """A file with no record is small. Only a few remote ones are opened, and only beside larger ones."""
    files = sorted(corpus.files, key=lambda file: file.size)
    is_remote = is_url(files[0].path)
    limit = min(files[-1].size // 2, _MAX_EMPTY_FILE_BYTES) if is_remote else _MAX_EMPTY_FILE_BYTES
    small = [file for file in files if 0 < file.size <= limit][: _REMOTE_FILES_OPENED if is_remote else None]
    empty = [file for file in files if not file.size] + [
        file for file in small if _has_no_record(file, corpus)
    ]
    return (
        f"{key}: there is no record in {first_few(sorted(file.path for file in empty))}." if empty else None
    )


def _has_no_record(file: DataFile, corpus: Corpus) -> bool:
    try:
        return next(corpus.reader(Piece.whole(file)).entries(None), None) is None
    except UserError:
        raise
    except Exception:  # The lanes report it.
        return False


def _read_the_start(corpus: Corpus) -> None:
    """A file of the wrong kind shows in its first record, which a lane may reach late.

    A small local source of token ids is read whole. In any other, a wrong id is found when it is reached.
    """
    files = [file for file in corpus.files if file.size]
    is_small = sum(file.size for file in files) <= _MAX_BYTES_OF_IDS_CHECKED
    if corpus.source.on_error == "skip" or (is_small and any(is_url(file.path) for file in files)):
        return  # The lanes come to all of a small source soon, and it should not be fetched twice.
    for file in files if is_small else files[:1]:
        reader = corpus.reader(Piece.whole(file))
        for _, _, documents in corpus.documents(reader, None, Counter(), None if is_small else 1):
            if isinstance(documents[0], str | Example):
                return


def _overlap_note(key: str, corpus: Corpus, pipeline: Pipeline) -> str | None:
    if overlap := pipeline.overlap(key, corpus.source) - {file.path for file in corpus.files}:
        names = first_few(sorted(overlap), most=1)
        return f"{key}: training leaves out {names}, which data.held_out.sources names too."
    return None


def _division_note(key: str, corpus: Corpus, lanes: int) -> str | None:
    pieces = [piece for share in deal(corpus.files, lanes) for piece in share]
    readers = Counter(piece.file for piece in pieces if piece.size < piece.file.size)
    rereads = {file: (count - 1) * _undivided_bytes(file, corpus, count) for file, count in readers.items()}
    cost = 1 + sum(rereads.values()) / max(sum(file.size for file in corpus.files), 1)
    if cost <= _COST_WORTH_A_NOTE or sum(rereads.values()) < _MIN_REREAD_BYTES_WORTH_A_NOTE:
        return None
    worst = max(rereads, key=rereads.__getitem__)
    return (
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
            return file.size * reader.largest_group() / 2
        except (ValueError, OSError, WorkError):
            return 0  # The lanes report it.
    return 0
