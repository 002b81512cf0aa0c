"""The size of a recipe's vocabulary, as far as the control node knows it without loading a tokenizer."""

import contextlib
import hashlib
from pathlib import Path

from podctl.home import home, write_private
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import BYTE_VOCABULARY, find_tokenizer, is_local_tokenizer

ASSUMED_VOCABULARY = 49_152  # of the tokenizer in the bundled recipes


def known_vocabulary(recipe: Recipe) -> int | None:
    if recipe.model.vocab_size or recipe.tokenizer == "bytes":
        return recipe.model.vocab_size or BYTE_VOCABULARY
    with contextlib.suppress(OSError, ValueError):
        return int(_note_for(recipe.tokenizer).read_text())
    return None


def remember_vocabulary(tokenizer: str, size: int) -> None:
    write_private(_note_for(tokenizer), str(size).encode())


def _note_for(tokenizer: str) -> Path:
    file = find_tokenizer(tokenizer) if is_local_tokenizer(tokenizer) else None
    identity = file.read_bytes() if file else tokenizer.encode(errors="backslashreplace")
    return home() / "plans" / f"vocabulary-{hashlib.sha256(identity).hexdigest()[:32]}"
