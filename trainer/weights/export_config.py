"""From a recipe's `model` to transformers' `config.json`."""

from typing import Any, get_args

from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import (
    CLASSES,
    CONFIG,
    GLOBAL,
    LOCAL,
    OWN_OPTIONS,
    SCORER_SUFFIX,
    SIZES,
    WITH_EXPERTS,
    model_keys,
)
from trainer.spec.recipe.model import Family, Model
from trainer.spec.recipe.presets import GEMMA_3

MODELING = "modeling_podctl"  # the module of the family `podctl`, which has every option of the decoder
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"}  # ours that have another name there


def export_config(model: Model, vocab_size: int, *, as_scorer: bool) -> dict[str, Any]:
    """In the first family whose config means this very model. The last, podctl's own, always does."""
    families = filter(None, [model.family, *get_args(Family)])
    # transformers has no Cohere2MoeForSequenceClassification.
    configs = (
        _config(name, model, vocab_size) for name in families if not as_scorer or name != "cohere2_moe"
    )
    config = next(config for config in configs if _describes(config, model))
    scorer = "Text" * (config["model_type"] == "gemma3_text") + SCORER_SUFFIX
    name = CLASSES[config["model_type"]] + (scorer if as_scorer else "ForCausalLM")
    labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}} if as_scorer else {}
    return {"architectures": [name], **config, **labels}


def _describes(config: dict[str, Any], model: Model) -> bool:
    try:
        return arithmetic(Model.model_validate(model_keys(config, CONFIG))) == arithmetic(model)
    except (RequestError, ValueError):
        return False


def arithmetic(model: Model) -> dict[str, Any]:
    """Two models compute the same from the same weights if these are equal."""
    sizes = {"dim", "layers", "heads", "kv_heads", "ffn_dim", "experts", "shared_experts"}
    options = {"qkv_bias", "parallel_block", "tied_embeddings", *GEMMA_3}
    gates = model.experts and (model.experts_per_token, model.normalize_gates and model.experts_per_token > 1)
    whole = None, model.rope_theta, model.rope_scaling
    local = model.sliding_window, *((model.local_rope_theta, None) if model.local_rope_theta else whole[1:])
    return model.model_dump(include=sizes | options) | {
        "head_dim": model.head_dim,
        "gates": gates,
        "attention_scale": f"{model.attention_scale or model.head_dim**-0.5:.9g}",
        "windows_and_ropes": [whole if model.is_global(number) else local for number in range(model.layers)],
    }


def _config(family: str, model: Model, vocab_size: int) -> dict[str, Any]:
    """With the keys of transformers 4, which 5 and most other tools read too."""
    scaling = model.rope_scaling and model.rope_scaling.model_dump(
        include={"factor"} if model.rope_scaling.type == "linear" else None, exclude={"type"}
    ) | {"rope_type": model.rope_scaling.type}
    config = {
        "model_type": family,
        **{theirs: getattr(model, ours) for ours, theirs in SIZES.items()},
        "vocab_size": vocab_size,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": model.ffn_dim,
        "hidden_activation" if family == "gemma3_text" else "hidden_act": _ACTIVATIONS.get(
            model.activation, model.activation
        ),
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        **({"max_position_embeddings": model.max_length} if model.max_length else {}),
        "tie_word_embeddings": model.tied_embeddings,
    }
    if family != "llama":
        config["sliding_window"] = model.sliding_window
    if family.startswith("qwen") or family == "podctl":
        config |= {"use_sliding_window": model.sliding_window is not None, "max_window_layers": 0}
    if family in ("qwen2_moe", "cohere2_moe", "gemma3_text") or (family == "podctl" and model.global_every):
        config["layer_types"] = [
            LOCAL if model.sliding_window and not model.is_global(number) else GLOBAL
            for number in range(model.layers)
        ]
    if family == "cohere2_moe":  # which ignores `rope_scaling`
        config["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": model.rope_theta,
            **(scaling or {}),
        }
    if family in (*WITH_EXPERTS, "podctl"):
        count = "num_local_experts" if family == "mixtral" else "num_experts"
        config |= {count: model.experts, "num_experts_per_tok": model.experts_per_token}
        config["router_aux_loss_coef"] = model.balance_loss
    return config | _own_keys(family, model)


def _own_keys(family: str, model: Model) -> dict[str, Any]:
    gates = {"norm_topk_prob": model.normalize_gates and model.experts_per_token > 1}
    classes = {f"AutoModel{kind}": f"Podctl{kind}" for kind in ("ForCausalLM", SCORER_SUFFIX)}
    classes |= {"AutoConfig": "PodctlConfig", "AutoModel": "PodctlModel"}
    window = model.sliding_window or model.max_length or 1  # needed even if no layer has one
    keys: dict[str, dict[str, Any]] = {
        "qwen3_moe": {**gates, "moe_intermediate_size": model.ffn_dim},
        "qwen2_moe": {
            **gates,
            "moe_intermediate_size": model.ffn_dim,
            "shared_expert_intermediate_size": model.shared_experts * model.ffn_dim,
            "qkv_bias": model.qkv_bias,
        },
        "cohere2_moe": {
            "mlp_layer_types": ["dense"] * model.layers,
            "logit_scale": 1.0,
            "pad_token_id": None,
            "sliding_window": window,
        },
        "gemma3_text": {
            "query_pre_attn_scalar": max(
                round(max(model.attention_scale or model.head_dim**-0.5, 1e-6) ** -2), 1
            ),
            "rope_local_base_freq": model.local_rope_theta or model.rope_theta,
            "sliding_window": window,
            "sliding_window_pattern": model.global_every or (model.layers + 1 if model.sliding_window else 1),
            "pad_token_id": None,
        },
        "podctl": {
            **gates,
            **model.model_dump(include={"parallel_block", "qkv_bias", "qk_norm"}),
            **model.model_dump(include=OWN_OPTIONS, exclude_defaults=True),
            "num_shared_experts": model.shared_experts,
            "auto_map": {auto: f"{MODELING}.{name}" for auto, name in classes.items()},
        },
    }
    return keys.get(family, {})
