"""Fit a tokenizer and a model to each other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.generation_config import end_ids
from trainer.spec.recipe.model import Model


def with_end_tokens(
    tokenizer: Tokenizer, name: str, model: Model, generation_config: Mapping[str, Any]
) -> Tokenizer:
    """Make the tokenizer of this name stop at the model's end tokens too.

    In a tokenizer from elsewhere an id may stand for plain text, so there only special tokens count.
    """
    is_own = model.origin in (None, name)
    known = range(tokenizer.vocab_size) if is_own else tokenizer.special_tokens
    added = (token for token in end_ids(generation_config) if token in known)
    return replace(tokenizer, stop_ids=tuple(dict.fromkeys([*tokenizer.stop_ids, *added])))
