"""From transformers' `config.json` to a recipe's `model`."""

import json
import math
from typing import Any, get_args

from trainer.spec.errors import RequestError
from trainer.spec.recipe.model import Activation, RopeScaling
from trainer.spec.recipe.presets import GEMMA_3

CONFIG = "config.json"
SCORER_SUFFIX = "ForSequenceClassification"
CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "qwen2_moe": "Qwen2Moe",
    # The only one whose parallel block can have RMSNorm. Cohere's others and Falcon's subtract the mean.
    "cohere2_moe": "Cohere2Moe",
    "gemma3_text": "Gemma3",
    "podctl": "Podctl",
}
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# The family `podctl` has these under our own names, where they differ from the default.
OWN_OPTIONS = {"post_norms", "zero_centered_norms", "scale_embeddings", "attention_scale"}
OWN_OPTIONS |= {"global_every", "local_rope_theta"}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
WITH_EXPERTS = ("mixtral", "qwen3_moe", "qwen2_moe")
SIZES = {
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
    "qwen2_moe": {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True},
    "cohere2_moe": {
        "head_dim": 128,
        "rms_norm_eps": None,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
    },
    # The published configs of the larger ones leave out most of these.
    "gemma3_text": {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
    },
    "podctl": {},
}
# Options that change the arithmetic, with the only values that the decoder has.
_ONLY: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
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
    return any(str(name).endswith(SCORER_SUFFIX) for name in config.get("architectures") or ())


def model_keys(config: dict[str, Any], place: str) -> dict[str, Any]:
    """Raises for anything that the decoder would compute otherwise than transformers does."""
    family = config.get("model_type")
    if family == "gemma3" and isinstance(text := config.get("text_config"), dict):  # which also sees images
        shared = {key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config}
        family, config = "gemma3_text", text | shared
    if not isinstance(family, str) or family not in CLASSES:
        raise RequestError(
            f"{place}: the architecture {json.dumps(family):.60} is not supported.",
            hint=f"model_type must be one of: gemma3, {', '.join(CLASSES)}.",
        )
    try:
        return _model_keys(family, {"rms_norm_eps": 1e-6, "rope_theta": 1e4} | _DEFAULTS[family] | config)
    except _Unsupported as refusal:
        key, value = refusal.args
        hint = "Use the model's unquantized weights." if key == "quantization_config" else None
        raise RequestError(f"{place}: {key} = {json.dumps(value):.80} is not supported.", hint=hint) from None
    except KeyError as error:
        raise RequestError(f"{place}: {error.args[0]} is missing.") from None
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise RequestError(f"{place}: a value is of the wrong kind: {error}.") from None


class _Unsupported(Exception):
    pass


def _model_keys(family: str, config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for key, value in (config | rope).items():
        if key in _ONLY and value is not None and value not in _ONLY[key]:
            raise _Unsupported(key, value)
    if family == "cohere2_moe":
        _check_is_dense_with_rms_norm(config)
    keys = {ours: config[theirs] for ours, theirs in SIZES.items()}
    has_experts = family in WITH_EXPERTS or (family == "podctl" and config["num_experts"])
    head_dim = config.get("head_dim")
    keys |= {
        "family": family,
        "kv_heads": config.get("num_key_value_heads") or keys["heads"],
        "ffn_dim": _ffn_dim(family, config),
        "head_dim": None if head_dim and head_dim * keys["heads"] == keys["dim"] else head_dim,
        "rope_theta": rope.get("rope_theta", config["rope_theta"]),
        "rope_scaling": _rope_scaling(rope),
        "activation": _activation(config, "hidden_activation" if family == "gemma3_text" else "hidden_act"),
        "qkv_bias": config["qkv_bias"] if family in ("qwen2_moe", "podctl") else family == "qwen2",
        "qk_norm": config["qk_norm"] if family == "podctl" else family.startswith("qwen3"),
        "max_length": config.get("max_position_embeddings"),
        "norm_epsilon": config["rms_norm_eps"],
        "sliding_window": _sliding_window(family, config),
        "parallel_block": config["parallel_block"] if family == "podctl" else family == "cohere2_moe",
        "tied_embeddings": config.get("tie_word_embeddings", False),
        **(_experts(family, config) if has_experts else {"experts": None, "shared_experts": 0}),
    }
    if family == "gemma3_text":
        scalar = config["query_pre_attn_scalar"]
        scale = None if scalar == head_dim else math.pow(scalar, -0.5)
        return GEMMA_3 | keys | {"qk_norm": True, "attention_scale": scale} | _local_and_global(config)
    return keys | {key: config[key] for key in OWN_OPTIONS if family == "podctl" and key in config}


def _activation(config: dict[str, Any], key: str) -> str:
    name = config.get(key) or "silu"
    if (ours := _ACTIVATION_ALIASES.get(name, name)) not in get_args(Activation):
        raise _Unsupported(key, name)
    return ours


def _local_and_global(config: dict[str, Any]) -> dict[str, Any]:
    """Gemma's window and RoPE, from the keys of transformers 4 or of 5."""
    count, every, kinds = (
        config["num_hidden_layers"],
        config["sliding_window_pattern"],
        config.get("layer_types"),
    )
    if kinds:
        every = kinds.index(GLOBAL) + 1 if GLOBAL in kinds else count + 1
        if len(kinds) != count or kinds != [LOCAL if (n + 1) % every else GLOBAL for n in range(count)]:
            raise _Unsupported("global layers at uneven distances: layer_types", kinds)
    ropes = config.get("rope_parameters") or {}
    local = {"rope_theta": config["rope_local_base_freq"]} | (ropes.get(LOCAL) or {})
    whole = (
        {"rope_theta": config["rope_theta"]} | (ropes.get(GLOBAL) or {}) | (config.get("rope_scaling") or {})
    )
    is_mixed, rope = 1 < every <= count, whole if every <= count else local
    if is_mixed and _rope_scaling(local):
        raise _Unsupported("scaled RoPE in the local layers: rope_parameters", ropes)
    return {
        "sliding_window": config["sliding_window"] if every > 1 else None,
        "global_every": every if is_mixed else None,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": _rope_scaling(rope),
        "local_rope_theta": local["rope_theta"] if is_mixed else None,
    }


def _check_is_dense_with_rms_norm(config: dict[str, Any]) -> None:
    if config["rms_norm_eps"] is None:
        raise _Unsupported("LayerNorm: rms_norm_eps", None)
    if set(config.get("mlp_layer_types") or ()) != {"dense"}:
        raise _Unsupported("mlp_layer_types", config.get("mlp_layer_types"))
    # With another pattern, some layers have no RoPE.
    for key in ("logit_scale", "prefix_dense_sliding_window_pattern"):
        if config.get(key, 1) != 1:
            raise _Unsupported(key, config[key])


def _ffn_dim(family: str, config: dict[str, Any]) -> int:
    if family in ("qwen2_moe", "qwen3_moe"):
        return config["moe_intermediate_size"]
    of_dense_layers = config.get("prefix_dense_intermediate_size") if family == "cohere2_moe" else None
    return of_dense_layers or config["intermediate_size"]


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
    if family in ("qwen2_moe", "cohere2_moe"):
        # Left out, the kinds alternate.
        if (types := set(config.get("layer_types") or ())) not in ({"sliding_attention"}, {"full_attention"}):
            raise _Unsupported("a sliding window in only some layers: layer_types", config.get("layer_types"))
        return window if types == {"sliding_attention"} else None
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
    shared, rest = config["num_shared_experts"] if family == "podctl" else 0, 0
    if family == "qwen2_moe":
        shared, rest = divmod(config["shared_expert_intermediate_size"], config["moe_intermediate_size"])
    if rest:
        raise _Unsupported("shared_expert_intermediate_size", config["shared_expert_intermediate_size"])
    return {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "shared_experts": shared,
        "experts_per_token": config["num_experts_per_tok"],
        "normalize_gates": is_normalized,
        "balance_loss": config.get("router_aux_loss_coef", 0.001),
        "router_z_loss": 0,
    }
