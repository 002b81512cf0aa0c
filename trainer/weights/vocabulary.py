"""Fit a tokenizer and a model to each other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import end_ids
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.schema import Recipe

Trains = Literal["all", "adapters", "nothing"]


def with_end_tokens(
    tokenizer: Tokenizer, name: str, model: Model, generation_config: Mapping[str, Any]
) -> Tokenizer:
    """Make the tokenizer of this name stop at the model's end tokens too.

    In another model's tokenizer such an id may stand for plain text, so there only special tokens count.
    """
    is_models_tokenizer = not model.origin or name in (model.origin, model.base)
    known = range(tokenizer.vocab_size) if is_models_tokenizer else tokenizer.special_tokens
    added = (token for token in end_ids(generation_config) if token in known)
    return replace(tokenizer, stop_ids=tuple(dict.fromkeys([*tokenizer.stop_ids, *added])))


def expected_rows(recipe: Recipe, tokenizer: Tokenizer) -> int:
    """Check the vocabulary as far as that is possible without the weights, and return its size."""
    model = recipe.model
    rows = model.vocab_size or tokenizer.vocab_size
    if model.base or str(model.origin).startswith(RUN_PREFIX):  # These may have grown already.
        return max(rows, tokenizer.vocab_size)
    return rows_needed(rows, tokenizer, model.origin, "adapters" if recipe.lora else "all")


def rows_needed(rows: int, tokenizer: Tokenizer, origin: str | None, trains: Trains) -> int:
    """Return the size that an embedding of `held` rows must have for this tokenizer."""
    new = range(rows, tokenizer.vocab_size)
    if new and not origin:
        raise RequestError(
            f"model.vocab_size ({rows}) is smaller than the tokenizer's {tokenizer.vocab_size} tokens.",
            hint="Remove it, to take the tokenizer's size.",
        )
    # transformers looks up the padding of a batch, so a model that is trained gets a row for that token.
    pad = tokenizer.special_by_name.get("pad_token") if trains == "all" else None
    if all(_is_unused(token, tokenizer) and tokenizer.special_tokens[token] != pad for token in new):
        return rows
    added = {*tokenizer.special_tokens, *tokenizer.added_ids}
    if any(tokenizer.piece_of(token) for token in new if token not in added):  # The ids may have a gap.
        raise RequestError(
            f"The embedding of {origin} ({rows}) is smaller than the tokenizer's {tokenizer.vocab_size} "
            "tokens, and not all of the others are added tokens.",
            hint="Use the model's own tokenizer. New tokens that add_tokens gives it grow the embedding.",
        )
    if trains == "adapters":
        raise RequestError(
            f"The tokenizer has {tokenizer.vocab_size} tokens and the embedding of {origin} has {rows}, but "
            "LoRA would leave the new rows untrained.",
            hint="Use the model's own tokenizer, or train all weights with --set lora=null. "
            "LoRA can go on from such a run.",
        )
    return tokenizer.vocab_size


def _is_unused(token: int, tokenizer: Tokenizer) -> bool:
    """Detect a named token that is never used, such as the image marker of Gemma 3's smaller models."""
    spelling = tokenizer.special_tokens.get(token, "")
    names = [name for name, text in tokenizer.special_by_name.items() if text == spelling]
    templates = f"{tokenizer.chat_template or ''} {tokenizer.tool_template or ''}"
    in_use = (tokenizer.start_id, *tokenizer.stop_ids, *tokenizer.leading_ids)
    return bool(names) and token not in in_use and not any(word in templates for word in (spelling, *names))
