"""Refuse held-out text that is the training text: the same files by any path, or a copy in any format."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence

from trainer.data.formats.reader import Record
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.stream.corpus import Corpus, Tally
from trainer.spec.errors import RequestError, UserError
from trainer.spec.sources.files import is_url

_READING_KEYS = {"text", "document", "where", "transform"}  # They decide which text a file gives.
_FILES_SAMPLED = 16
_HELD_OUT_RECORDS, _TRAINING_RECORDS = 1000, 32_000  # A source's sampled files share these limits.
_CHARACTERS_PER_RECORD = 1000  # converts a limit on records to one on characters
_HINT = (
    "Give the held-out source another `split`, other files, or a `where` that training's excludes. "
    "Or use data.held_out.fraction."
)


def check_unseen(held_out: Mapping[str, Corpus], training: Mapping[str, Corpus], hint: str = _HINT) -> None:
    for key, scored in held_out.items():
        for other, trained in training.items():
            if trained.source.weight != 0 and (evidence := _find_copy(scored, trained)):
                raise RequestError(
                    f"{key} is not unseen text, since {other} trains on it: {evidence}.", hint=hint
                )


def _find_copy(scored: Corpus, trained: Corpus) -> str | None:
    by_identity = {identity: file for file in trained.files for identity in _identities(file)}
    twins = {
        file: by_identity[key] for file in scored.files for key in _identities(file) if key in by_identity
    }
    if scored.source.model_dump(include=_READING_KEYS) == trained.source.model_dump(include=_READING_KEYS):
        for file, twin in twins.items():
            if _sample(scored, [file], _HELD_OUT_RECORDS):  # Files that hold no record may well be alike.
                if file.path == twin.path:
                    return f"both read {file.path}"
                return f"{file.path} is the same as {twin.path}"
    if twins:
        sides = [
            _sample(scored, [*twins], _HELD_OUT_RECORDS),
            _sample(trained, [*twins.values()], _HELD_OUT_RECORDS),
        ]
        fewer, more = sorted(sides, key=len)
        return (
            f"both take the same documents from {next(iter(twins)).path}" if fewer and fewer <= more else None
        )
    scored_files, trained_files = _worth_reading(scored, trained), _worth_reading(trained, scored)
    documents = _sample(scored, scored_files, _HELD_OUT_RECORDS) if trained_files else set()
    if documents and documents <= _sample(trained, trained_files, _TRAINING_RECORDS):
        return f"every document that was sampled from {scored.source.label} is in {trained.source.label}"
    return None


def _identities(file: DataFile) -> list[object]:
    if not file.size:
        return []
    return [file.path, (file.size, file.fingerprint)] if file.fingerprint else [file.path]


def _worth_reading(corpus: Corpus, other: Corpus) -> list[DataFile]:
    """A remote file is slow to read, so it is sampled only if its size suggests a copy."""
    sizes = {file.size for file in other.files}
    files = [file for file in corpus.files if file.size and (file.size in sizes or not is_url(file.path))]
    return sorted(files, key=lambda file: file.size not in sizes)


def _sample(corpus: Corpus, files: Sequence[DataFile], records: int) -> set[int]:
    """Return hashes of the first documents of the first files. The lanes report any fault in them."""
    corpus = dataclasses.replace(
        corpus,
        source=corpus.source.model_copy(update={"keep_probability": None}),
        make_example=_as_text if corpus.make_example else None,  # type: ignore[arg-type]
        on_bad=lambda place, bad: None,
    )
    hashes, files = set(), files[:_FILES_SAMPLED]
    for file in files:
        share = records // len(files)
        characters = share * _CHARACTERS_PER_RECORD
        with contextlib.suppress(UserError):
            for _, _, documents in corpus.documents(corpus.reader(Piece.whole(file)), None, Counter(), share):
                hashes |= {hash(item.tobytes() if hasattr(item, "tobytes") else item) for item in documents}
                if (characters := characters - sum(map(len, documents))) < 0:
                    break
    return hashes


def _as_text(record: Record, tally: Tally) -> list[str]:
    """Stand in for the task's encoding, since tokenizing thousands of chats would delay the launch."""
    return [json.dumps(record, sort_keys=True, default=repr)]
