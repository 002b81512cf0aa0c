"""Write one unit of `data prepare`: its shards, and the saved state from which it resumes."""

import base64
import contextlib
import functools
import posixpath
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
from array_record.python import array_record_module
from pydantic import BaseModel

from trainer.data.formats.records import write_example
from trainer.data.sources.data_file import Piece
from trainer.data.sources.folders.prepared import Shard
from trainer.data.sources.storage import Storage, filesystem_of
from trainer.data.stream.corpus import Corpus, Document, Tally
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError, UserError, WorkError, summary
from trainer.spec.sources.files import is_url
from trainer.spec.stored import atomic_file

_CHARACTERS_AT_A_TIME = 1 << 20
_WRITER_OPTIONS = "group_size:64,zstd:3"  # A group is read and decompressed as one.


class UnitState(BaseModel):
    piece: int = 0
    cursor: Any = None
    shards: list[Shard] = []
    tally: dict[str, int] = {}

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)


def state_name(unit: int) -> str:
    return f".podctl-task-{unit:05}.json"


def unit_of(shard: Shard) -> int:
    return int(shard.name.split("-")[1])


def _base64_crc32c(path: str) -> str:
    with open(path, "rb") as file:
        checksum = functools.reduce(google_crc32c.extend, iter(lambda: file.read(1 << 20), b""), 0)
    return base64.b64encode(checksum.to_bytes(4)).decode()


@dataclass(frozen=True)
class Folder:
    """A folder on a disk or in a bucket, in which files are created atomically."""

    path: str

    def names(self) -> list[str]:
        with self._filesystem() as (filesystem, root):
            if not filesystem.exists(root):
                return []
            if not filesystem.isdir(root):
                raise RequestError(f"{self.path} is a file.", hint="Name a folder for the shards.")
            return [posixpath.basename(name) for name in filesystem.ls(root, detail=False) if name[-1] != "/"]

    def read_states(self, units: int) -> list[UnitState]:
        names = set(self.names())
        with self._filesystem() as (filesystem, root):
            return [
                UnitState.model_validate_json(
                    filesystem.cat_file(f"{root}/{name}") if name in names else "{}"
                )
                for name in map(state_name, range(units))
            ]

    def write(self, name: str, content: bytes) -> None:
        with self.creating(name) as path:
            Path(path).write_bytes(content)

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[str]:
        """Yield a local path to write to. The file appears in the folder when the block ends."""
        with self._filesystem() as (filesystem, root):
            if is_url(self.path):
                with tempfile.NamedTemporaryFile(prefix=".podctl-") as file:
                    yield file.name
                    filesystem.put_file(file.name, f"{root}/{name}")
            else:
                with atomic_file(Path(root, name), prefix=".podctl-", is_durable=True) as draft:
                    yield str(draft)

    def remove(self, names: Iterable[str]) -> None:
        present = set(self.names())
        with self._filesystem() as (filesystem, root):
            for name in filter(present.__contains__, names):
                filesystem.rm_file(f"{root}/{name}")

    @contextlib.contextmanager
    def _filesystem(self) -> Iterator[tuple[Any, str]]:
        try:
            yield filesystem_of(self.path)
        except UserError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise WorkError(
                f"Cannot write to {self.path}: {summary(error)}.",
                hint="Check the space and permissions there, then run this again.",
            ) from error


@dataclass(frozen=True)
class _Chunk:
    documents: list[Document]
    piece: int  # With `cursor` and `tally`, this is the position after these documents.
    cursor: Any
    tally: dict[str, int]
    bytes_read: int


@dataclass(frozen=True)
class UnitWriter:
    corpus: Corpus
    tokenizer: Tokenizer | None
    folder: Folder
    shard_bytes: int
    report: Callable[[tuple[int, int, int]], None]  # the unit, and its bytes and documents so far

    def write(self, unit: int, pieces: list[Piece], state: UnitState) -> UnitState:
        chunks = self._chunks(pieces, state)
        for chunk in chunks:
            if chunk.documents:
                shard = Shard(
                    name=f"part-{unit:05}-{len(state.shards):05}.array_record", documents=0, tokens=0
                )
                state.shards.append(shard)
                with self.folder.creating(shard.name) as path:
                    file, size = array_record_module.ArrayRecordWriter(path, _WRITER_OPTIONS), 0
                    while True:
                        for record in self._records(chunk.documents, shard):
                            file.write(record)
                            size += len(record)
                        self.report((unit, chunk.bytes_read, state.documents))
                        if size >= self.shard_bytes or chunk.piece == len(pieces):
                            break
                        chunk = next(chunks)
                    file.close()
                    shard.fingerprint, shard.crc32c = (
                        Storage().describe(path).fingerprint,
                        _base64_crc32c(path),
                    )
            state.piece, state.cursor, state.tally = chunk.piece, chunk.cursor, chunk.tally
            self.folder.write(state_name(unit), state.model_dump_json().encode())
        return state

    def _chunks(self, pieces: list[Piece], state: UnitState) -> Iterator[_Chunk]:
        """Yield the unit's remaining documents in chunks, of which only the last may be empty."""
        tally: Tally = Counter(state.tally)
        cursor, pending, characters = state.cursor, [], 0
        for index in range(state.piece, len(pieces)):
            reader, before = self.corpus.reader(pieces[index]), sum(piece.size for piece in pieces[:index])
            for number, after, documents in self.corpus.documents(reader, cursor, tally):
                if self.tokenizer is None and not isinstance(documents[0], str):
                    raise RequestError(
                        f"{reader.place(number)} holds token ids.",
                        hint="Name their tokenizer with --tokenizer.",
                    )
                pending += documents
                characters += sum(map(len, documents))
                if characters >= min(_CHARACTERS_AT_A_TIME, self.shard_bytes // 4):
                    bytes_read = before + int(reader.progress(number) * pieces[index].size)
                    yield _Chunk(pending, index, after, dict(tally), bytes_read)
                    pending, characters = [], 0
            cursor = None
        yield _Chunk(pending, len(pieces), None, dict(tally), sum(piece.size for piece in pieces))

    def _records(self, documents: list[Document], shard: Shard) -> list[bytes]:
        shard.documents += len(documents)
        if self.tokenizer is None:
            return [write_example("text", str(document)) for document in documents]
        framed = self.tokenizer.encode_documents(documents)
        shard.tokens += sum(len(ids) - 1 for ids in framed)
        return [write_example("tokens", ids.tolist()) for ids in framed]
