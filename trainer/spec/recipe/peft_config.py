"""Read peft's `adapter_config.json`."""

import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from trainer.spec.errors import RequestError
from trainer.spec.recipe.section import Count, Name, Number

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
