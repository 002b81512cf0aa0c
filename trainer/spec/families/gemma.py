"""Gemma 3's text models, in which several local layers precede each global one."""

import math
from typing import Any

from trainer.spec.families.family import (
    GLOBAL,
    LOCAL,
    SCORER_SUFFIX,
    Config,
    Family,
    Keys,
    Unsupported,
    preset,
    read_every_nth,
    read_rope_scaling,
    write_required_window,
)

_OPTIONS = {"qk_norm": True, "post_norms": True, "zero_centered_norms": True, "scale_embeddings": True}
_LONG_CONTEXT = {"sliding_window": 1024, "rope_scaling": {"type": "linear", "factor": 8}}


def _preset(*sizes: int, **options: Any) -> Keys:
    usual = {"activation": "gelu_tanh", **_OPTIONS, "tied_embeddings": True, "norm_epsilon": 1e-6}
    usual |= {"rope_theta": 1e6, "local_rope_theta": 1e4, "head_dim": 256, "global_every": 6}
    return preset(*sizes, **(usual | options))


class Gemma3(Family):
    model_type = "gemma3_text"
    class_name = "Gemma3"
    scorer_suffix = f"Text{SCORER_SUFFIX}"
    multimodal_type = "gemma3"
    activation_key = "hidden_activation"
    # The published configs of the larger models leave out most of these.
    defaults = {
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
    }
    options = _OPTIONS
    presets = {
        "gemma3-tiny": _preset(128, 2, 4, 2, 384, head_dim=32, sliding_window=64, global_every=2),
        "gemma3-1b": _preset(1152, 26, 4, 1, 6912, sliding_window=512),
        "gemma3-4b": _preset(2560, 34, 8, 4, 10240, **_LONG_CONTEXT),
        "gemma3-12b": _preset(3840, 48, 16, 8, 15360, **_LONG_CONTEXT),
        "gemma3-27b": _preset(
            5376, 62, 32, 16, 21504, **_LONG_CONTEXT, head_dim=128, attention_scale=168**-0.5
        ),
    }

    def read(self, config: Config) -> Keys:
        scalar = config["query_pre_attn_scalar"]
        scale = None if scalar == config["head_dim"] else math.pow(scalar, -0.5)
        return super().read(config) | {"attention_scale": scale} | _read_windows_and_ropes(config)

    def write(self, model: Keys) -> Config:
        scale, window = model["attention_scale"] or model["head_dim"] ** -0.5, model["sliding_window"]
        return super().write(model) | {
            "query_pre_attn_scalar": max(round(max(scale, 1e-6) ** -2), 1),
            "rope_local_base_freq": model["local_rope_theta"] or model["rope_theta"],
            **write_required_window(model),
            "sliding_window_pattern": model["global_every"] or (model["layers"] + 1 if window else 1),
            "pad_token_id": None,
        }


def _read_windows_and_ropes(config: Config) -> Keys:
    """Read the local and the global layers' settings, from the keys of transformers 4 or 5."""
    every, layers = config["sliding_window_pattern"], config["num_hidden_layers"]
    if config.get("layer_types"):
        every = read_every_nth(config, "layer_types", GLOBAL) or layers + 1
    ropes = config.get("rope_parameters") or {}
    local_rope = {"rope_theta": config["rope_local_base_freq"]} | (ropes.get(LOCAL) or {})
    global_rope = {"rope_theta": config["rope_theta"]} | (ropes.get(GLOBAL) or {})
    global_rope |= config.get("rope_scaling") or {}
    has_both_kinds, rope = 1 < every <= layers, global_rope if every <= layers else local_rope
    if has_both_kinds and read_rope_scaling(local_rope):
        raise Unsupported("rope_parameters", ropes, "scaled RoPE in the local layers")
    return {
        "sliding_window": config["sliding_window"] if every > 1 else None,
        "global_every": every if has_both_kinds else None,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": read_rope_scaling(rope),
        "local_rope_theta": local_rope["rope_theta"] if has_both_kinds else None,
    }


FAMILIES = [Gemma3()]
