"""The file that describes a folder of prepared data. See `docs/formats.md`."""

import glob
import json
from typing import Any, Literal

from pydantic import BaseModel

from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, LAYOUT_2_CONVENTIONS, Conventions
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import PREPARED_MANIFEST, is_url

VERSION = 2


class TokenizerFacts(BaseModel):
    name: str
    digest: str
    vocab_size: int


class Shard(BaseModel):
    name: str
    documents: int
    tokens: int
    # From version 2: the `DataFile.fingerprint` that it has on a disk, and in a bucket.
    fingerprint: str = ""
    crc32c: str = ""


class Manifest(BaseModel):
    version: int = VERSION
    kind: Literal["text", "tokens"]
    tokenizer: TokenizerFacts | None
    source: dict[str, Any]
    seed: int
    shard_bytes: int
    files: list[dict[str, Any]]  # of the source, pinned
    code: list[dict[str, Any]]  # of its transform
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
            if stored["version"] > VERSION:
                raise RequestError(f"{folder} was prepared by a newer podctl.", hint="Upgrade podctl.")
            return Manifest.model_validate(stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise RequestError(
                f"{path} is damaged.", hint="Prepare the data again, in an empty folder."
            ) from None
    return None
