"""Translate between transformers' `config.json` and a recipe's `model`, by way of the families."""

import json

from trainer.spec.errors import RequestError
from trainer.spec.families import FAMILIES
from trainer.spec.families.family import SCORER_SUFFIX, Config, Family, Keys, Unsupported
from trainer.spec.recipe.model import Model

CONFIG = "config.json"
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4}  # These are Llama's, which most families share.
_OUTSIDE_TEXT_CONFIG = ("quantization_config", "tie_word_embeddings")


def is_scorer(config: Config) -> bool:
    return any(str(name).endswith(SCORER_SUFFIX) for name in config.get("architectures") or ())


def family_of(config: Config, place: str) -> Family:
    model_type = config.get("model_type")
    by_type = {family.multimodal_type: family for family in FAMILIES.values() if family.multimodal_type}
    by_type |= FAMILIES
    if not isinstance(model_type, str) or model_type not in by_type:
        raise RequestError(
            f"{place}: the architecture {json.dumps(model_type):.60} is not supported.",
            hint=f"model_type must be one of: {', '.join(sorted(by_type))}.",
        )
    return by_type[model_type]


def model_keys(config: Config, place: str) -> Keys:
    """Read a config. Anything that the decoder would not compute as transformers does is refused."""
    family = family_of(config, place)
    try:
        if config["model_type"] == family.multimodal_type:
            config = config["text_config"] | {
                key: config[key] for key in _OUTSIDE_TEXT_CONFIG if key in config
            }
        return family.read(_DEFAULTS | family.defaults | config)
    except Unsupported as refusal:
        hint = "Use the model's unquantized weights." if refusal.key == "quantization_config" else None
        message = f"{place}: {refusal.key} = {json.dumps(refusal.value):.80} is not supported."
        raise RequestError(message, hint=hint) from None
    except KeyError as error:
        raise RequestError(f"{place}: {error.args[0]} is missing.") from None
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise RequestError(f"{place}: a value is of the wrong kind: {error}.") from None


def export_config(model: Model, vocab_size: int, *, as_scorer: bool) -> Config:
    """Write a config in the first family from which `model_keys` reads the same model back."""
    keys = model.model_dump() | {"head_dim": model.head_dim, "vocab_size": vocab_size}
    preferred = [FAMILIES[model.family]] if model.family else []
    differences: list[str] = []
    for family in (*preferred, *FAMILIES.values()):
        if not (suffix := family.scorer_suffix if as_scorer else "ForCausalLM"):
            continue
        config = family.write(keys)
        try:
            differences = model.differences_from(Model.model_validate(model_keys(config, CONFIG)))
        except (RequestError, ValueError):
            continue
        if not differences:
            labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}} if as_scorer else {}
            return {"architectures": [family.class_name + suffix], **config, **labels}
    raise RequestError(
        f"No architecture in transformers can express this model with its {', '.join(differences)}.",
        hint="podctl can still train it, and run it with `generate` and `eval`.",
    )
