"""Between transformers' `config.json` and a recipe's `model`."""

import json
from typing import Any, get_args

from trainer.spec.errors import RequestError
from trainer.spec.model import Family, Model, RopeScaling

CONFIG = "config.json"
_SCORER = "ForSequenceClassification"
_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
}
_SIZES = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
}
# What transformers assumes for a key that is left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_key_value_heads": 4, "num_experts_per_tok": 8},
}
# Options that change the arithmetic, with the only values that the decoder has.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}


def is_scorer(config: dict[str, Any]) -> bool:
    return any(str(name).endswith(_SCORER) for name in config.get("architectures") or ())


def model_keys(config: dict[str, Any], place: str) -> dict[str, Any]:
    """Raises for anything that the decoder would compute otherwise than transformers does."""
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _CLASSES:
        raise RequestError(
            f"{place}: the architecture {json.dumps(family):.60} is not supported.",
            hint=f"model_type must be one of: {', '.join(_CLASSES)}.",
        )
    try:
        return _model_keys(family, {"rms_norm_eps": 1e-6, "rope_theta": 1e4} | _DEFAULTS[family] | config)
    except _Unsupported as refusal:
        key, value = refusal.args
        hint = "Use the model's unquantized weights." if key == "quantization_config" else None
        raise RequestError(f"{place}: {key} = {json.dumps(value):.80} is not supported.", hint=hint) from None
    except KeyError as error:
        raise RequestError(f"{place}: {error.args[0]} is missing.") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise RequestError(f"{place}: a value is of the wrong kind: {error}.") from None


class _Unsupported(Exception):
    pass


def _model_keys(family: str, config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for key, value in (config | rope).items():
        if key in _ONLY and value is not None and value not in _ONLY[key]:
            raise _Unsupported(key, value)
    keys = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    head_dim = config.get("head_dim")
    return keys | {
        "family": family,
        "kv_heads": config.get("num_key_value_heads") or keys["heads"],
        "ffn_dim": config["moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"],
        "head_dim": None if head_dim and head_dim * keys["heads"] == keys["dim"] else head_dim,
        "rope_theta": rope.get("rope_theta", config["rope_theta"]),
        "rope_scaling": _rope_scaling(rope),
        "qkv_bias": family == "qwen2",
        "qk_norm": family.startswith("qwen3"),
        "max_length": config.get("max_position_embeddings"),
        "norm_epsilon": config["rms_norm_eps"],
        "sliding_window": _sliding_window(family, config),
        "parallel_block": False,
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "shared_experts": 0,
        **(_experts(family, config) if family in ("mixtral", "qwen3_moe") else {"experts": None}),
    }


def _rope_scaling(rope: dict[str, Any]) -> dict[str, Any] | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        raise _Unsupported("rope_type", kind)
    given = {key: rope[key] for key in RopeScaling.model_fields if key in rope}
    return None if kind == "default" else given | {"type": kind}


def _sliding_window(family: str, config: dict[str, Any]) -> int | None:
    if family == "llama" or (family.startswith("qwen") and not config.get("use_sliding_window")):
        return None
    window = config.get("sliding_window", None if family == "mixtral" else 4096)
    if family not in ("qwen2", "qwen3") or window is None:
        return window
    first, layers = config.get("max_window_layers", 28), config["num_hidden_layers"]
    kinds = {kind == "sliding_attention" for kind in config.get("layer_types") or ()} or {
        first <= 0,
        first < layers,
    }
    if len(kinds) > 1:
        raise _Unsupported("a sliding window in only some layers: max_window_layers", first)
    return window if kinds.pop() else None


def _experts(family: str, config: dict[str, Any]) -> dict[str, Any]:
    is_normalized = family == "mixtral" or config.get("norm_topk_prob", False)
    if is_normalized and config["num_experts_per_tok"] == 1:
        raise _Unsupported("with gates that sum to 1, num_experts_per_tok", 1)
    return {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "normalize_gates": is_normalized,
        "balance_loss": config.get("router_aux_loss_coef", 0.001),
        "router_z_loss": 0,
    }


def export_config(model: Model, vocab_size: int, *, as_scorer: bool) -> dict[str, Any]:
    """In the first family whose config means this very model."""
    wanted = _arithmetic(model)
    for family in filter(None, [model.family, *get_args(Family)]):
        config = _config(family, model, vocab_size)
        try:
            if _arithmetic(Model.model_validate(model_keys(config, CONFIG))) == wanted:
                labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}} if as_scorer else {}
                name = _CLASSES[family] + (_SCORER if as_scorer else "ForCausalLM")
                return {"architectures": [name], **config, **labels}
        except (RequestError, ValueError):
            continue
    odd = [
        key for key in ("parallel_block", "shared_experts", "experts", "qkv_bias", "qk_norm") if wanted[key]
    ]
    raise RequestError(
        f"transformers has no architecture for this model, which has {' and '.join(odd)}.",
        hint="`podctl generate`, `podctl eval` and `model.from` take the run as it is.",
    )


def _arithmetic(model: Model) -> dict[str, Any]:
    sizes = {"dim", "layers", "heads", "kv_heads", "ffn_dim", "experts", "shared_experts", "sliding_window"}
    options = {"rope_theta", "rope_scaling", "qkv_bias", "qk_norm", "parallel_block", "tied_embeddings"}
    gates = model.experts and (model.experts_per_token, model.normalize_gates and model.experts_per_token > 1)
    return model.model_dump(include=sizes | options) | {"head_dim": model.head_dim, "gates": gates}


def _config(family: str, model: Model, vocab_size: int) -> dict[str, Any]:
    """With the keys of transformers 4, which 5 and most other tools read too."""
    scaling = model.rope_scaling and model.rope_scaling.model_dump(
        include={"factor"} if model.rope_scaling.type == "linear" else None, exclude={"type"}
    ) | {"rope_type": model.rope_scaling.type}
    config = {
        "model_type": family,
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "vocab_size": vocab_size,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": model.ffn_dim,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        **({"max_position_embeddings": model.max_length} if model.max_length else {}),
        "tie_word_embeddings": model.tied_embeddings,
    }
    if family != "llama":
        config["sliding_window"] = model.sliding_window
    if family.startswith("qwen"):
        config |= {"use_sliding_window": model.sliding_window is not None, "max_window_layers": 0}
    if family in ("mixtral", "qwen3_moe"):
        count = "num_local_experts" if family == "mixtral" else "num_experts"
        config |= {count: model.experts, "num_experts_per_tok": model.experts_per_token}
        config["router_aux_loss_coef"] = model.balance_loss
    if family == "qwen3_moe":
        config["norm_topk_prob"] = model.normalize_gates and model.experts_per_token > 1
        config["moe_intermediate_size"] = model.ffn_dim
    return config
