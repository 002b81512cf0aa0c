"""Fill a recipe's settings in from the models that it starts from."""

import hashlib
from collections.abc import Callable
from typing import Any

from trainer.spec.errors import RequestError
from trainer.spec.recipe.data import Rows
from trainer.spec.recipe.model import Changes, Model
from trainer.spec.recipe.origins import Origin
from trainer.spec.recipe.section import InvalidValue
from trainer.spec.tasks import FROZEN_MODELS, SCORER_TASKS, TASKS, frozen_model_settings

# A model that has all these keys is already resolved. Add none, or earlier releases' models would not match.
_KEYS_OF_A_RESOLVED_MODEL = {
    *("dim", "layers", "heads", "kv_heads", "ffn_dim", "head_dim", "vocab_size", "qkv_bias", "qk_norm"),
    *("parallel_block", "tied_embeddings", "experts", "shared_experts"),
    *("rope_theta", "rope_scaling", "norm_epsilon", "sliding_window", "family"),
}

Find = Callable[[str, tuple[str, ...]], Origin]  # It takes the value of a `from` key, and that key's path.


def without_replaced_model(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """If `override` sets `model.from` and `base` does not, drop the preset and tokenizer of `base`."""
    old, new = base.get("model"), override.get("model")
    if not (isinstance(old, dict) and isinstance(new, dict) and new.get("from") and not old.get("from")):
        return base
    return {**base, "model": {**old, "preset": None}, "tokenizer": None}


def inherit(settings: dict[str, Any], find: Find) -> dict[str, Any]:
    settings = dict(settings)
    if origin := _origin_of(settings.get("model"), ("model",), find):
        if origin.is_scorer and settings.get("task") not in SCORER_TASKS:
            raise InvalidValue(
                "model.from", "is a reward model, which cannot write text", "See rl.reward_model."
            )
        is_length_given = bool(settings["model"].get("max_length"))
        settings["model"] = _filled(settings["model"], origin, "model")
        if not is_length_given and (origin_length := origin.model.get("max_length")):
            settings["model"]["max_length"] = max(origin_length, _sequence_length(settings.get("data")))
        settings.setdefault("requirements", list(origin.requirements))
        if origin.seed is not None and isinstance(train := settings.get("train", {}), dict):
            settings["train"] = {"seed": _seed_after(origin.seed), **train}
        if isinstance(generation := settings.get("generation_config") or {}, dict):
            settings["generation_config"] = origin.generation_config | generation
        settings["tokenizer"] = settings.get("tokenizer") or origin.tokenizer
        if settings["tokenizer"] == origin.tokenizer:
            settings["chat_template"] = settings.get("chat_template") or origin.chat_template
            settings.setdefault("chat_template_kwargs", origin.chat_template_kwargs)
    _inherit_frozen_models(settings, find)
    if settings.get("tokenizer", "") is None:
        del settings["tokenizer"]
    return settings


def _inherit_frozen_models(settings: dict[str, Any], find: Find) -> None:
    """Fill in the frozen models that the task uses. Drop the others, so that their weights are not sought."""
    traits = TASKS.get(str(settings.get("task")))
    used = {FROZEN_MODELS[name].key: FROZEN_MODELS[name] for name in (traits.frozen if traits else ())}
    for (section, name), model in frozen_model_settings(settings).items():
        key, frozen = f"{section}.{name}", used.get((section, name))
        if not frozen:
            settings[section] = {**settings[section], name: None}
        elif origin := _origin_of(model, (section, name), find):
            if frozen.is_scorer and not origin.is_scorer:
                raise InvalidValue(f"{key}.from", "is no reward model", "Name a run whose task is reward.")
            if origin.is_scorer and not frozen.is_scorer:
                raise InvalidValue(f"{key}.from", "is a reward model, which cannot write text")
            settings[section] = {**settings[section], name: _filled(model, origin, key)}


def keys_from(origin: Origin) -> dict[str, Any]:
    """Return the settings that use the origin without any change."""
    return {
        "model": _filled({}, origin, "model"),
        "tokenizer": origin.tokenizer,
        "chat_template": origin.chat_template,
        "chat_template_kwargs": origin.chat_template_kwargs,
        "generation_config": origin.generation_config,
        "requirements": list(origin.requirements),
    }


def _sequence_length(data: Any) -> int:
    try:
        keys = {key: data[key] for key in data if key == "sequence_length"}
        return Rows.model_validate(keys).sequence_length
    except (ValueError, TypeError):
        return 0  # Validation reports the mistake later.


def _seed_after(seed: int) -> int:
    """Derive a new seed, so that a run does not begin with the same batches as the run it starts from.

    It is a hash, because `seed + 1` may well be the seed of an earlier run in the chain.
    """
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()) % 10**9


def _origin_of(model: Any, key: tuple[str, ...], find: Find) -> Origin | None:
    if not isinstance(model, dict) or model.keys() >= _KEYS_OF_A_RESOLVED_MODEL:
        return None
    name = model.get("from")
    if not isinstance(name, str) or not name or "\0" in name:
        return None  # Validation reports any mistake later.
    try:
        return find(name, (*key, "from"))
    except RequestError as error:
        raise InvalidValue(".".join([*key, "from"]), error.message.rstrip("."), error.hint) from None


def _filled(model: dict[str, Any], origin: Origin, key: str) -> dict[str, Any]:
    if model.get("preset"):
        hint = f"Remove one of them, or pass --set {key}.preset=null"
        raise InvalidValue(f"{key}.preset", f"cannot go with {key}.from, which gives the sizes", hint)
    if model.get("base") and not origin.model.get("base"):
        hint = f"Remove it, or pass --set {key}.base=null"
        raise InvalidValue(
            f"{key}.base", f"needs a PEFT adapter in {key}.from, and {origin.name} is none", hint
        )
    defaults = {
        name: field.default for name, field in Model.fields_by_key().items() if not field.is_required()
    }
    inherited = defaults | origin.model
    fixed = Model.keys_that_change(Changes.SHAPES)
    for name in fixed:
        if model.get(name) not in (None, inherited.get(name)):
            message = f"is {model[name]}, and the weights of {origin.name} have {inherited.get(name)}"
            raise InvalidValue(f"{key}.{name}", message, "Remove this key.")
    free = {name: value for name, value in model.items() if name not in fixed}
    if "layer" in model and not model["layer"]:
        inherited["options"] = {}
    if isinstance(options := model.get("options"), dict):  # Mappings merge, as they do between files.
        free["options"] = inherited["options"] | options
    return inherited | free | {"from": origin.name, "base": inherited["base"]}
