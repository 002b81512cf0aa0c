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

# Only a recipe that was resolved before has all of these keys. It may be an earlier release's, so add none.
_KEYS_OF_A_RESOLVED_MODEL = {
    *("dim", "layers", "heads", "kv_heads", "ffn_dim", "head_dim", "vocab_size", "qkv_bias", "qk_norm"),
    *("parallel_block", "tied_embeddings", "experts", "shared_experts"),
    *("rope_theta", "rope_scaling", "norm_epsilon", "sliding_window", "family"),
}

Find = Callable[[str, tuple[str, ...]], Origin]  # by a name, and the key that gives it


def without_replaced_model(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    """Weights take the place of a model from nothing, and so of its preset and its tokenizer."""
    old, new = weaker.get("model"), stronger.get("model")
    if not (isinstance(old, dict) and isinstance(new, dict) and new.get("from") and not old.get("from")):
        return weaker
    return {**weaker, "model": {**old, "preset": None}, "tokenizer": None}


def inherit(settings: dict[str, Any], find: Find) -> dict[str, Any]:
    settings = dict(settings)
    if origin := _origin_of(settings.get("model"), ("model",), find):
        if origin.is_scorer and settings.get("task") not in SCORER_TASKS:
            raise InvalidValue(
                "model.from", "is a reward model, which cannot write text", "See rl.reward_model."
            )
        is_length_given = bool(settings["model"].get("max_length"))
        settings["model"] = _filled(settings["model"], origin, "model")
        if not is_length_given and (theirs := origin.model.get("max_length")):
            settings["model"]["max_length"] = max(theirs, _sequence_length(settings.get("data")))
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
    """Fill in those that the task uses, and drop the others, so that nobody looks for their weights."""
    traits = TASKS.get(str(settings.get("task")))
    used = {FROZEN_MODELS[name].key: FROZEN_MODELS[name] for name in (traits.frozen if traits else ())}
    for (section, name), given in frozen_model_settings(settings).items():
        key, frozen = f"{section}.{name}", used.get((section, name))
        if not frozen:
            settings[section] = {**settings[section], name: None}
        elif origin := _origin_of(given, (section, name), find):
            if frozen.is_scorer and not origin.is_scorer:
                raise InvalidValue(f"{key}.from", "is no reward model", "Name a run whose task is reward.")
            if origin.is_scorer and not frozen.is_scorer:
                raise InvalidValue(f"{key}.from", "is a reward model, which cannot write text")
            settings[section] = {**settings[section], name: _filled(given, origin, key)}


def keys_from(origin: Origin) -> dict[str, Any]:
    """The keys that take it as it is."""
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
        given = {key: data[key] for key in data if key == "sequence_length"}
        return Rows.model_validate(given).sequence_length
    except (ValueError, TypeError):
        return 0  # The schema says what is wrong with it.


def _seed_after(seed: int) -> int:
    """With its origin's seed, a run would begin with the very batches that those weights began with.

    A hash, since a neighbouring number may well be the seed of an earlier run in the chain.
    """
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()) % 10**9


def _origin_of(model: Any, key: tuple[str, ...], find: Find) -> Origin | None:
    if not isinstance(model, dict) or model.keys() >= _KEYS_OF_A_RESOLVED_MODEL:
        return None
    name = model.get("from")
    if not isinstance(name, str) or not name or "\0" in name:
        return None  # The schema says what is wrong with it.
    try:
        return find(name, (*key, "from"))
    except RequestError as error:
        raise InvalidValue(".".join([*key, "from"]), error.message.rstrip("."), error.hint) from None


def _filled(given: dict[str, Any], origin: Origin, key: str) -> dict[str, Any]:
    if given.get("preset"):
        hint = f"Remove one of them, or pass --set {key}.preset=null"
        raise InvalidValue(f"{key}.preset", f"cannot go with {key}.from, which gives the sizes", hint)
    if given.get("base") and not origin.model.get("base"):
        hint = f"Remove it, or pass --set {key}.base=null"
        raise InvalidValue(
            f"{key}.base", f"needs a PEFT adapter in {key}.from, and {origin.name} is none", hint
        )
    defaults = {
        name: field.default for name, field in Model.fields_by_key().items() if not field.is_required()
    }
    theirs, fixed = defaults | origin.model, Model.keys_that_change(Changes.SHAPES)
    for name in fixed:
        if given.get(name) not in (None, theirs.get(name)):
            message = f"is {given[name]}, and the weights of {origin.name} have {theirs.get(name)}"
            raise InvalidValue(f"{key}.{name}", message, "Remove this key.")
    free = {name: value for name, value in given.items() if name not in fixed}
    if "layer" in given and not given["layer"]:
        theirs["options"] = {}
    if isinstance(options := given.get("options"), dict):  # Mappings merge, here as between files.
        free["options"] = theirs["options"] | options
    return theirs | free | {"from": origin.name, "base": theirs["base"]}
