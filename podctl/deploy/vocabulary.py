"""Find the size of a recipe's vocabulary without loading its tokenizer, where that is possible."""

import contextlib
import hashlib
import json
import operator
from pathlib import Path
from typing import Any

from podctl.home import home, write_private
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import BYTE_VOCABULARY, find_tokenizer, is_local_tokenizer
from trainer.spec.text import decode

ASSUMED_VOCABULARY = 49_152  # the size for the tokenizers in the bundled recipes
_BUNDLED_TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


def known_vocabulary(recipe: Recipe) -> int | None:
    if recipe.model.vocab_size or recipe.tokenizer == "bytes":
        return recipe.model.vocab_size or BYTE_VOCABULARY
    with contextlib.suppress(OSError, ValueError):
        return int(_cache_file(recipe.tokenizer).read_text())
    if recipe.tokenizer in _BUNDLED_TOKENIZERS:
        return ASSUMED_VOCABULARY
    # If this fails, the tokenizer's library later gives the size or reports what is wrong with the file.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if (file := _local_file(recipe.tokenizer)) and file.suffix.lower() == ".json":
            return operator.index(_size_in(json.loads(decode(file.read_bytes()))))
    return None


def _size_in(settings: dict[str, Any]) -> int:
    vocabulary = settings["model"]["vocab"]  # Unigram has a list of pieces, and the others map tokens to ids.
    last = len(vocabulary) - 1 if isinstance(vocabulary, list) else max(vocabulary.values())
    return max([last, *(token["id"] for token in settings.get("added_tokens") or ())]) + 1


def _local_file(tokenizer: str) -> Path | None:
    return find_tokenizer(tokenizer) if is_local_tokenizer(tokenizer) else None


def remember_vocabulary(tokenizer: str, size: int) -> None:
    write_private(_cache_file(tokenizer), str(size).encode())


def _cache_file(tokenizer: str) -> Path:
    file = _local_file(tokenizer)
    identity = file.read_bytes() if file else tokenizer.encode(errors="backslashreplace")
    return home() / "plans" / f"vocabulary-{hashlib.sha256(identity).hexdigest()[:32]}"
