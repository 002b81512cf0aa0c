"""Byte, Hugging Face and SentencePiece tokenizers behind one small type."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from trainer.data.retrying import patiently, summary
from trainer.data.storage import Storage
from trainer.spec.errors import RequestError
from trainer.spec.files import BYTE_VOCABULARY, TOKENIZER_CONFIG, TOKENIZER_FILES, find_tokenizer
from trainer.spec.loader import is_local_tokenizer

Ids = NDArray[np.integer]

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], Sequence[Ids]]  # adds no special tokens
    decode: Callable[[list[int]], str]
    vocab_size: int
    start_id: int
    end_id: int
    digest: str  # of the file: the same wherever that was found
    revision: str | None = None  # the Hub commit, or a local file's digest

    def framed(self, documents: Sequence[str | Ids]) -> list[NDArray[np.int32]]:
        """Each document's ids between a start and an end token. Given ids may already have either."""
        encoded = iter(self.encode([document for document in documents if isinstance(document, str)]))
        bodies = [next(encoded) if isinstance(one, str) else self._unframed(one) for one in documents]
        start, end = np.array([self.start_id]), np.array([self.end_id])
        parts = [part for body in bodies for part in (start, body, end)]
        joined = np.concatenate(parts, dtype=np.int32) if parts else np.empty(0, np.int32)
        edges = np.cumsum([0, *(len(body) + 2 for body in bodies)]).tolist()
        return [joined[first:last] for first, last in itertools.pairwise(edges)]

    def _unframed(self, ids: Ids) -> Ids:
        ids = ids[1:] if ids[0] == self.start_id else ids
        return ids[:-1] if len(ids) and ids[-1] == self.end_id else ids


# 256 is kept for padding.
BYTES = Tokenizer(
    encode=lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts],
    decode=lambda ids: bytes(token for token in ids if token < 256).decode(errors="replace"),
    vocab_size=BYTE_VOCABULARY,
    start_id=257,
    end_id=258,
    digest="bytes",
)


def load_tokenizer(name: str, storage: Storage, revision: str | None = None) -> Tokenizer:
    """Load a resolved recipe's tokenizer. With `revision`, load exactly that one or fail."""
    if name == "bytes":
        return BYTES
    is_local = is_local_tokenizer(name)
    path = find_tokenizer(storage.locate(name)) if is_local else _download(name, revision)
    if path is None:
        raise RequestError(
            f"There is no tokenizer at {name}.",
            hint="Name a tokenizer.json, a SentencePiece .model, or the folder of one.",
        )
    content = path.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    if is_local and revision not in (None, digest):
        raise RequestError(
            f"The tokenizer {name} changed since the run started.", hint="Put it back as it was."
        )
    config_path = path.with_name(TOKENIZER_CONFIG)
    try:
        config: dict[str, Any] = dict(json.loads(config_path.read_bytes())) if config_path.exists() else {}
        load = _sentencepiece if path.suffix.lower() == ".model" else _hugging_face
        encode, decode, vocabulary, own_start, own_end = load(content)
        start_id = _named_id(config, "bos_token", vocabulary, own_start)
        end_id = _named_id(config, "eos_token", vocabulary, own_end)
    except Exception as error:  # Both libraries raise plain Exceptions.
        raise RequestError(f"Cannot load the tokenizer {name}: {error}") from None
    if end_id is None:
        raise RequestError(
            f"The tokenizer {name} has no end-of-text token.",
            hint=f"Name one as eos_token in a {TOKENIZER_CONFIG} beside it.",
        )
    return Tokenizer(
        encode,
        decode,
        vocab_size=max(vocabulary.values()) + 1,
        start_id=end_id if start_id is None else start_id,
        end_id=end_id,
        digest=digest,
        revision=digest if is_local else path.parent.name,
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, utils

    from trainer.data.hub import pause_at_start

    def fetch(filename: str, commit: str | None) -> Path | None:
        try:
            download = functools.partial(hf_hub_download, name, filename, revision=commit)
            return Path(patiently(download, name, pause_at_start))
        except errors.RemoteEntryNotFoundError:
            return None

    utils.disable_progress_bars()
    try:
        if path := next(filter(None, (fetch(filename, revision) for filename in TOKENIZER_FILES)), None):
            fetch(TOKENIZER_CONFIG, path.parent.name)
            return path
        reason = f"it has none of {', '.join(TOKENIZER_FILES)}"
    except Exception as error:  # The HTTP client's errors share no base class with the others.
        reason = summary(error).rstrip(".")
    raise RequestError(
        f"Cannot fetch the tokenizer '{name}' from the Hub: {reason}.",
        hint="Check the name, and that the workers can reach the Hub. A gated one needs HF_TOKEN.",
    )


# encode, decode, the vocabulary, and the start and end tokens that the file itself suggests
_Loaded = tuple[Any, Any, dict[str, int], int | None, int | None]


def _hugging_face(content: bytes) -> _Loaded:
    compiled = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")).compile()
    vocabulary = compiled.get_vocab()

    def encode(texts: list[str]) -> list[NDArray[Any]]:
        # A document that spells out a special token must not become that token.
        encodings = compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    end_id = next((vocabulary[token] for token in _USUAL_END_TOKENS if token in vocabulary), None)
    return encode, functools.partial(compiled.decode, skip_special_tokens=False), vocabulary, None, end_id


def _sentencepiece(content: bytes) -> _Loaded:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    vocabulary = {model.id_to_piece(index): index for index in range(model.get_piece_size())}
    start_id, end_id = (None if found < 0 else found for found in (model.bos_id(), model.eos_id()))

    def encode(texts: list[str]) -> list[Ids]:
        return [np.array(ids, np.int32) for ids in model.encode(texts)]

    return encode, model.decode, vocabulary, start_id, end_id


def _named_id(
    config: dict[str, Any], key: str, vocabulary: dict[str, int], default: int | None
) -> int | None:
    named = config.get(key)
    return vocabulary.get(named["content"] if isinstance(named, dict) else named) if named else default
