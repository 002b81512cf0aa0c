"""Byte and Hugging Face tokenizers behind one small type."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from trainer.data.storage import Storage
from trainer.spec.errors import RequestError
from trainer.spec.loader import is_local_tokenizer

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], Sequence[int]]  # adds no special tokens
    vocab_size: int
    start_id: int
    end_id: int
    revision: str | None = None  # the Hub commit, or a local file's digest


# 256 is kept for padding.
BYTES = Tokenizer(lambda text: list(text.encode()), vocab_size=259, start_id=257, end_id=258)


def load_tokenizer(name: str, storage: Storage, revision: str | None = None) -> Tokenizer:
    """Load a resolved recipe's tokenizer. With `revision`, load exactly that one or fail."""
    if name == "bytes":
        return BYTES
    if not is_local_tokenizer(name):
        path = _download(name, revision)
        return _from_file(path, name, revision=path.parent.name)
    path = Path(storage.locate(name))
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise RequestError(f"There is no tokenizer at {name}.", hint="Name a tokenizer.json or its folder.")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if revision not in (None, digest):
        raise RequestError(
            f"The tokenizer {name} changed since the run started.", hint="Put it back as it was."
        )
    return _from_file(path, name, revision=digest)


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, utils

    utils.disable_progress_bars()
    try:
        path = Path(hf_hub_download(name, "tokenizer.json", revision=revision))
        try:
            hf_hub_download(name, "tokenizer_config.json", revision=path.parent.name)
        except errors.RemoteEntryNotFoundError:
            return path
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        reason = str(error).partition("\n")[0]
        raise RequestError(
            f"Cannot fetch tokenizer.json of '{name}' from the Hub: {reason}",
            hint="Check the name, and that the workers can reach the Hub. A gated one needs HF_TOKEN.",
        ) from None
    return path


def _from_file(path: Path, name: str, revision: str) -> Tokenizer:
    config_path = path.with_name("tokenizer_config.json")
    try:
        compiled = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")).compile()
        config: dict[str, Any] = dict(json.loads(config_path.read_bytes())) if config_path.exists() else {}
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise RequestError(f"Cannot load the tokenizer {name}: {error}") from None

    def special_id(key: str, usual: Sequence[str] = ()) -> int | None:
        named = config.get(key)
        names = [named["content"] if isinstance(named, dict) else named] if named else usual
        return next((found for found in map(compiled.token_to_id, names) if found is not None), None)

    def encode(text: str) -> Sequence[int]:
        # A document that spells out a special token must not become that token.
        return compiled.encode(
            text, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        ).ids

    end_id, start_id = special_id("eos_token", _USUAL_END_TOKENS), special_id("bos_token")
    if end_id is None:
        raise RequestError(
            f"The tokenizer {name} has no end-of-text token.",
            hint="Name one as eos_token in a tokenizer_config.json beside it.",
        )
    vocab_size = max(compiled.get_vocab().values()) + 1
    return Tokenizer(encode, vocab_size, end_id if start_id is None else start_id, end_id, revision)
