"""Fetch a tokenizer's file, and those beside it: from this disk, a bucket or the Hub."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer.data.sources.model_files import ModelFiles
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError, summary
from trainer.spec.faults import with_retries
from trainer.spec.sources.files import (
    BESIDE_A_TOKENIZER,
    TOKENIZER_FILES,
    find_tokenizer,
    is_local_tokenizer,
    is_url,
)

_MAX_BYTES = 256 << 20


class TokenizerFiles(NamedTuple):
    name: str  # the main file's name
    content: bytes
    beside: dict[str, bytes]
    commit: str | None = None  # on the Hub

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def is_sentencepiece(self) -> bool:
        return self.name.lower().endswith(".model")


def fetch_tokenizer(name: str, storage: Storage, revision: str | None) -> TokenizerFiles:
    if not (is_url(name) or is_local_tokenizer(name)):
        return _download(name, revision)
    files = _from_bucket(name, storage) if is_url(name) else _from_disk(find_tokenizer(storage.locate(name)))
    if files is None:
        raise RequestError(
            f"There is no tokenizer at {name}.",
            hint="Name a tokenizer.json, a SentencePiece .model, or the folder of one.",
        )
    if revision not in (None, files.digest):
        raise RequestError(
            f"The tokenizer {name} changed since the run started.", hint="Put it back as it was."
        )
    return files


def _beside(read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    return {name: content for name in BESIDE_A_TOKENIZER if (content := read(name)) is not None}


def _content(path: Path | None) -> bytes | None:
    return path.read_bytes() if path and path.is_file() else None


def _from_disk(path: Path | None) -> TokenizerFiles | None:
    if path is None:
        return None
    return TokenizerFiles(path.name, path.read_bytes(), _beside(lambda name: _content(path.parent / name)))


def _from_bucket(url: str, storage: Storage) -> TokenizerFiles | None:
    folder, _, last = url.rpartition("/") if url.endswith((".json", ".model")) else (url.rstrip("/"), "", "")
    read = functools.partial(ModelFiles(folder, storage).read_whole, max_bytes=_MAX_BYTES)
    for name in [last] if last else TOKENIZER_FILES:
        if content := read(name):
            return TokenizerFiles(name, content, _beside(read))
    return None


def _download(name: str, revision: str | None) -> TokenizerFiles:
    from huggingface_hub import constants, errors, hf_hub_download, utils

    from trainer.data.sources.hub import is_absent, pause_at_start

    repository, _, named = name.partition("@")

    def fetch(filename: str, commit: str | None) -> Path | None:
        try:
            download = functools.partial(hf_hub_download, repository, filename, revision=commit)
            return Path(with_retries(download, repository, pause_at_start))
        except errors.EntryNotFoundError as error:
            if is_absent(error) or (constants.HF_HUB_OFFLINE and filename in BESIDE_A_TOKENIZER):
                return None
            raise

    utils.disable_progress_bars()
    try:
        paths = (fetch(filename, revision or named or None) for filename in TOKENIZER_FILES)
        if path := next(filter(None, paths), None):
            commit = path.parent.name
            return TokenizerFiles(
                path.name, path.read_bytes(), _beside(lambda file: _content(fetch(file, commit))), commit
            )
        reason = f"it has none of {', '.join(TOKENIZER_FILES)}"
    except Exception as error:  # The HTTP client's errors share no base class with the others.
        reason = summary(error).rstrip(".")
    raise RequestError(
        f"Cannot fetch the tokenizer '{repository}' from the Hub: {reason}.",
        hint="Check the name, and that the workers can reach the Hub. A gated one needs HF_TOKEN.",
    )
