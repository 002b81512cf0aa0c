"""Hugging Face's config files: `config.json`, `generation_config.json` and `adapter_config.json`."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from trainer.spec.errors import RequestError
from trainer.spec.families import FAMILIES
from trainer.spec.families.family import SCORER_SUFFIX, Config, Family, Keys, Unsupported
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.section import Count, InvalidValue, Name, Number
from trainer.spec.recipe.user_code import Options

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


ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TENSOR_PREFIX = "base_model.model."  # peft puts this before the name of each tensor that it saves.
MERGE_HINT = "Merge it with peft's merge_and_unload, write that with save_pretrained, and name that folder."
# These keys act only while peft trains, or their effect shows in the tensors that it saves.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_dropout", "fan_in_fan_out", "inference_mode", "runtime_config", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_CLS"),
    # Other values, such as PiSSA, change the base's weights when peft loads the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class AdapterConfig(BaseModel):
    """The keys of `adapter_config.json` that a merge uses, with peft's defaults."""

    base_model_name_or_path: Name | None = None
    revision: Name | None = None
    task_type: str | None = None
    r: Count = 8
    lora_alpha: Number = 8
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, Number] = {}
    use_rslora: bool = False
    use_dora: bool = False

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _matching(self.rank_pattern, module, self.r)
        alpha = _matching(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def _matching(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """Return the value of the first pattern that matches the end of the module's name."""
    return next((value for pattern, value in patterns.items() if _ending(pattern).fullmatch(module)), default)


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def read_adapter_config(settings: dict[str, Any], place: str) -> AdapterConfig:
    """Refuse any feature that podctl's merge would ignore, including unknown keys from a later peft."""
    known = _WITHOUT_EFFECT | AdapterConfig.model_fields.keys()
    for key, value in {"peft_type": None, **settings}.items():
        allowed = _SUPPORTED_VALUES.get(key)
        is_supported = value in allowed if allowed else key in known or not value
        if not is_supported:
            raise RequestError(
                f"{place}: {key:.60} = {json.dumps(value):.80} is not supported.", hint=MERGE_HINT
            )
    try:
        config = AdapterConfig.model_validate(
            {key: value for key, value in settings.items() if value not in (None, "")}
        )
        for pattern in config.rank_pattern | config.alpha_pattern:
            _ending(pattern)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(
            f"{place}: {first['loc'][0]}: {first['msg']}.", hint="Restore that file."
        ) from None
    except re.error as error:
        problem = f"a key of rank_pattern or alpha_pattern is no regular expression: {error.msg}"
        raise RequestError(f"{place}: {problem}.", hint="Restore that file.") from None
    return config
