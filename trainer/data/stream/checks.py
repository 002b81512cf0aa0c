"""Before the first step: faults that end the launch, and costs that the user should know of."""

import itertools
import math
import posixpath
from collections import Counter
from collections.abc import Iterator

from trainer.data.formats.parquet import ParquetReader
from trainer.data.formats.reader import BadRecord, Record
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.sources.manifest import read_manifest
from trainer.data.stream.batch import Tallies
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.example import Example
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.shares import deal, is_read_from_start
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.recipe.model import Model
from trainer.spec.sources.fields import MISSING, field_names, look_up, no_such_field, path_name
from trainer.spec.sources.files import format_of, is_url

_FILES_SAMPLED, _RECORDS_SAMPLED = 8, 1000
_MAX_BYTES_OF_IDS_CHECKED = 32 << 20
_COST_WORTH_A_NOTE = 1.2
_MIN_PARQUET_BYTES_WORTH_A_LOOK = 8 << 20


def survey(pipeline: Pipeline) -> list[str]:
    """On one process. Returns notes for the user."""
    tokenizer = pipeline.tokenizer
    notes: list[str] = []
    training = pipeline.training_corpora()
    for key, corpus in (training | pipeline.held_out_corpora()).items():
        check_prepared(corpus, tokenizer)
        check_filter_fields(key, corpus)
        _read_the_start(corpus)
    for key, corpus in training.items():
        notes += filter(
            None, [_overlap_note(key, corpus, pipeline), _division_note(key, corpus, pipeline.spec.lanes)]
        )
    return notes


def check_vocabulary(model: Model, tokenizer: Tokenizer) -> None:
    if model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        subject = f"The embedding of {model.origin}" if model.origin else "model.vocab_size"
        raise RequestError(
            f"{subject} ({model.vocab_size}) is smaller than the tokenizer's {tokenizer.vocab_size} tokens.",
            hint="Use the model's own tokenizer."
            if model.origin
            else "Remove it, to take the tokenizer's size.",
        )


def check_kept(pipeline: Pipeline, tallies: Tallies) -> None:
    """`tallies` are those of all lanes after the first batch, for which each looked into every source."""
    for (key, corpus), tally in zip(pipeline.training_corpora().items(), tallies, strict=True):
        if not tally.get("documents"):
            raise corpus.nothing_kept(key, Counter(tally))


def check_prepared(corpus: Corpus, tokenizer: Tokenizer | None) -> None:
    folders = {
        posixpath.dirname(file.path) for file in corpus.files if format_of(file.path) == "array_record"
    }
    for folder in sorted(folders):
        manifest = read_manifest(folder, corpus.storage)
        if manifest and not manifest.is_complete:
            raise RequestError(
                f"{folder} is only partly prepared.",
                hint="Run the same `podctl data prepare` again to finish it.",
            )
        shards = {f"{folder}/{shard.name}" for shard in manifest.shards} if manifest else ()
        # Any other damage shows when it is read, but an empty file would pass for one with no records.
        if empty := [file.path for file in corpus.files if not file.size and file.path in shards]:
            raise RequestError(
                f"{empty[0]} is damaged: it is empty.", hint="Prepare the data again, in an empty folder."
            )
        if manifest and manifest.tokenizer and manifest.tokenizer.digest != (tokenizer and tokenizer.digest):
            raise RequestError(
                f"{folder} holds the token ids of another tokenizer, {manifest.tokenizer.name}.",
                hint="Use that tokenizer, or prepare the data again.",
            )


def check_filter_fields(key: str, corpus: Corpus) -> None:
    """A record may lack a field, which is then null. If all do, the name is treated as a typo."""
    where = corpus.where
    unseen = [path for path in where.fields if path not in where.optional] if where else []
    found: dict[str, None] = {}
    for record, unread in _sample(corpus) if unseen else ():
        if not (unseen := [path for path in unseen if look_up(record, path) is MISSING]):
            return
        found |= dict.fromkeys([*field_names(record), *unread])
    if unseen and found:
        name = path_name(unseen[0])
        raise RequestError(
            f"{key}.where: in {corpus.source.label}, {no_such_field(name, list(found))}.",
            hint=f"Text needs 'quotes'. If the field is only rare, add `{name} != null` to the filter.",
        )


def _sample(corpus: Corpus) -> Iterator[tuple[Record, list[str]]]:
    """Faults are left to the lanes, which know whether to skip them."""
    for file in corpus.files[:: math.ceil(len(corpus.files) / _FILES_SAMPLED)]:
        reader = corpus.reader(_whole(file))
        try:
            for number, _, record in itertools.islice(reader.entries(None), _RECORDS_SAMPLED):
                if not isinstance(record, BadRecord):
                    yield from (
                        (made, reader.unread_fields) for made in corpus.transformed(record, reader, number)
                    )
        except UserError:
            raise
        except Exception:
            continue


def _read_the_start(corpus: Corpus) -> None:
    """A file of the wrong kind shows in its first record, which a lane may reach late.

    A small local source of token ids is read whole. In any other, a wrong id is found when it is reached.
    """
    files = [file for file in corpus.files if file.size]
    is_small = sum(file.size for file in files) <= _MAX_BYTES_OF_IDS_CHECKED
    if corpus.source.on_error == "skip" or (is_small and any(is_url(file.path) for file in files)):
        return  # The lanes come to all of a small source soon, and it should not be fetched twice.
    for file in files if is_small else files[:1]:
        reader = corpus.reader(_whole(file))
        for _, _, documents in corpus.documents(reader, None, Counter(), None if is_small else 1):
            if isinstance(documents[0], str | Example):
                return


def _overlap_note(key: str, corpus: Corpus, pipeline: Pipeline) -> str | None:
    overlap = pipeline.overlap(key, corpus.source)
    if overlap and any(file.path in overlap for file in corpus.files):
        return (
            f"{key} is all in data.held_out.sources too, so the held-out loss is not of unseen data. "
            "Use data.held_out.fraction, or other files."
        )
    if overlap:
        more = f" and {len(overlap) - 1} more" if len(overlap) > 1 else ""
        return f"{key}: training leaves out {min(overlap)}{more}, which data.held_out.sources names too."
    return None


def _division_note(key: str, corpus: Corpus, lanes: int) -> str | None:
    pieces = [piece for share in deal(corpus.files, lanes) for piece in share]
    readers = Counter(piece.file for piece in pieces if piece.size < piece.file.size)
    rereads = {file: (count - 1) * _undivided_bytes(file, corpus, count) for file, count in readers.items()}
    cost = 1 + sum(rereads.values()) / max(sum(file.size for file in corpus.files), 1)
    if cost <= _COST_WORTH_A_NOTE:
        return None
    worst = max(rereads, key=rereads.__getitem__)
    return (
        f"{key}: {worst.path} cannot be divided, so each of {readers[worst]} lanes goes through it. "
        f"The batches are right, but the source is read {cost:.1f} times over, and a resume reads up to its "
        f"place again. Split it into {lanes} or more files, or convert it with `podctl data prepare`."
    )


def _undivided_bytes(file: DataFile, corpus: Corpus, readers: int) -> float:
    if is_read_from_start(file):
        return file.size
    reader = corpus.reader(_whole(file))
    if isinstance(reader, ParquetReader) and readers > 2 and file.size >= _MIN_PARQUET_BYTES_WORTH_A_LOOK:
        try:
            # On average, half a group lies before a lane's rows.
            return file.size * reader.largest_group() / 2
        except (ValueError, OSError, WorkError):
            return 0  # The lanes report it.
    return 0


def _whole(file: DataFile) -> Piece:
    return Piece(file, 0, file.size)
