"""A folder that `data prepare` wrote, and its manifest, which lists the shards. See `docs/formats.md`."""

import glob
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel

from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, LAYOUT_2_CONVENTIONS, Conventions
from trainer.data.sources.data_file import DataFile
from trainer.data.sources.folders.selection import Selection
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import PREPARED_MANIFEST, find_format, is_url
from trainer.spec.stored import check_version

VERSION = 2


class TokenizerInfo(BaseModel):
    name: str
    digest: str
    vocab_size: int


class Shard(BaseModel):
    name: str
    documents: int
    tokens: int
    # Version 2 added these: the shard's `DataFile.fingerprint` on a disk, and in a bucket.
    fingerprint: str = ""
    crc32c: str = ""


class Manifest(BaseModel):
    version: int = VERSION
    kind: Literal["text", "tokens"]
    tokenizer: TokenizerInfo | None
    source: dict[str, Any]
    seed: int
    shard_bytes: int
    files: list[dict[str, Any]]  # the source's files, as first listed
    code: list[dict[str, Any]]  # the transform's files
    is_complete: bool = False
    shards: list[Shard] = []
    tally: dict[str, int] = {}

    @property
    def conventions(self) -> Conventions:
        """The release that wrote version 1 had layout 2, and all shards of a folder must be alike."""
        return LAYOUT_2_CONVENTIONS if self.version == 1 else DEFAULT_CONVENTIONS


def read_manifest(folder: str, storage: Storage) -> Manifest | None:
    path = f"{folder}/{PREPARED_MANIFEST}"
    for file in storage.match(path if is_url(path) else glob.escape(path)):
        with storage.open(file) as stream:
            content = stream.read()
        try:
            stored = json.loads(content)
            name = f"The prepared data in {folder}"
            check_version(stored["version"], VERSION, name, released=(1,), error=RequestError)
            return Manifest.model_validate(stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise RequestError(
                f"{path} is damaged.", hint="Prepare the data again, in an empty folder."
            ) from None
    return None


_PREPARE_AGAIN = "Run the same `podctl data prepare` again"


def classify_files(selection: Selection) -> None:
    with_shards = {posixpath.dirname(path) for path in selection.kept if find_format(path) == "array_record"}
    for folder in sorted(with_shards.union(selection.folders_with(PREPARED_MANIFEST))):
        if (manifest := read_manifest(folder, selection.storage)) is None:
            continue
        if not manifest.is_complete:
            raise RequestError(f"{folder} is only partly prepared.", hint=f"{_PREPARE_AGAIN} to finish it.")
        for shard, fault in faulty_shards(folder, manifest, selection.matches, selection.storage):
            if selection.would_match(path := f"{folder}/{shard.name}"):
                raise RequestError(f"{path} {fault}.", hint=f"{_PREPARE_AGAIN}, which writes it anew.")
        selection.matches.pop(f"{folder}/{PREPARED_MANIFEST}", None)
        shards = {f"{folder}/{shard.name}" for shard in manifest.shards}
        others = [path for path in selection.directly_in(folder) if path not in shards]
        if strays := [path for path in others if find_format(path) == "array_record"]:
            raise RequestError(
                f"{strays[0]} is not in {PREPARED_MANIFEST}, so it was not prepared with the rest.",
                hint="Move it out. Prepared folders can be mixed as separate sources.",
            )
        selection.leave_out(others, f"not in {PREPARED_MANIFEST}")


def faulty_shards(
    folder: str, manifest: Manifest, files: Mapping[str, DataFile], storage: Storage
) -> Iterator[tuple[Shard, str]]:
    for shard in manifest.shards:
        file = files.get(f"{folder}/{shard.name}")
        if file is None:
            yield shard, f"is missing, though {PREPARED_MANIFEST} lists it"
        elif not file.size:
            yield shard, "is damaged: it is empty"
        elif _is_another_file(shard, file):
            yield shard, f"is damaged, or not the file that {PREPARED_MANIFEST} lists"
        elif not is_url(folder) and (count := _count_records(storage.locate(file.path))) != shard.documents:
            fault = f"has {count:,} readable documents, where {PREPARED_MANIFEST} says {shard.documents:,}"
            yield shard, fault


def _is_another_file(shard: Shard, file: DataFile) -> bool:
    stored = shard.crc32c if is_url(file.path) else shard.fingerprint
    is_comparable = len(stored) == len(file.fingerprint)  # Not every store has a CRC32C.
    return is_comparable and stored != file.fingerprint


def _count_records(path: str) -> int:
    from array_record.python.array_record_module import ArrayRecordReader

    return ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0").num_records()
