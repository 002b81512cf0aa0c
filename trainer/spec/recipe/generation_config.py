"""A recipe's `generation_config` holds the keys of transformers' file of that name."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator

from trainer.spec.recipe.section import InvalidValue
from trainer.spec.recipe.user_code import Options

# transformers takes these from config.json if a model has no generation_config.json.
_IN_A_MODEL_CONFIG = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("typical_p", "repetition_penalty", "no_repeat_ngram_size", "num_beams", "max_length", "max_new_tokens"),
)


def generation_keys(generation: Mapping[str, Any] | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a model's generation_config.json or, if it has none, those of its config."""
    if generation is None:
        text = config.get("text_config")
        parts = (text if isinstance(text, dict) else {}, config)
        return {key: part[key] for part in parts for key in _IN_A_MODEL_CONFIG if part.get(key) is not None}
    return {
        key: value
        for key, value in generation.items()
        if key.isidentifier() and not key.startswith("_") and key != "transformers_version"
    }


def end_ids(settings: Mapping[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id", [])
    return ids if isinstance(ids, list) else [ids]


def _check_generation_config(config: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in config.items() if value is not None}
    if any(type(token) is not int for token in end_ids(settings)):
        problem = f"should be a token's id or a list of ids, not {settings['eos_token_id']!r:.60}"
        raise InvalidValue("eos_token_id", problem, "Set it in the recipe, or with --set.")
    return settings


GenerationConfig = Annotated[Options, AfterValidator(_check_generation_config)]
