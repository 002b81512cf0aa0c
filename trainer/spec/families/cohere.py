"""Cohere's MoE family, which podctl uses only to export a dense model with PaLM's parallel block.

It is the only family whose parallel block can have RMSNorm. Cohere's others and Falcon's subtract the mean.
"""

from trainer.spec.families.family import (
    Config,
    Conversion,
    Family,
    Keys,
    Unsupported,
    preset,
    read_uniform_window,
    write_required_window,
)


class Cohere2Moe(Family):
    model_type = "cohere2_moe"
    class_name = "Cohere2Moe"
    scorer_suffix = None
    defaults = {
        "head_dim": 128,
        "rms_norm_eps": None,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
    }
    options = {"parallel_block": True}
    presets = {
        "palm-tiny": preset(128, 2, 4, 1, 384, **options, tied_embeddings=True),
        "palm-8b": preset(4096, 32, 16, 1, 16384, **options, tied_embeddings=True),
        "palm-62b": preset(8192, 64, 32, 1, 32768, **options, tied_embeddings=True),
    }

    def read(self, config: Config) -> Keys:
        if config["rms_norm_eps"] is None:
            raise Unsupported("rms_norm_eps", None, "LayerNorm")
        if set(config.get("mlp_layer_types") or ()) != {"dense"}:
            raise Unsupported("mlp_layer_types", config.get("mlp_layer_types"))
        # With another pattern, some layers have no RoPE.
        for key in ("logit_scale", "prefix_dense_sliding_window_pattern"):
            if config.get(key, 1) != 1:
                raise Unsupported(key, config[key])
        return super().read(config) | {
            "ffn_dim": config.get("prefix_dense_intermediate_size") or config["intermediate_size"],
            "sliding_window": read_uniform_window(config),
        }

    def write(self, model: Keys) -> Config:
        config = super().write(model)
        rope = {"rope_type": "default", "rope_theta": model["rope_theta"]} | (config["rope_scaling"] or {})
        return config | {
            "rope_parameters": rope,  # This family ignores `rope_scaling`.
            **write_required_window(model),
            "mlp_layer_types": ["dense"] * model["layers"],
            "logit_scale": 1.0,
            "pad_token_id": None,
        }

    def conversion(self, path: str) -> Conversion:
        return Conversion(is_interleaved=path in ("attention.query", "attention.key"))


FAMILIES = [Cohere2Moe()]
