"""The family of an export that fits no other. It comes with its code, `weights/modeling_podctl.py`."""

from trainer.spec.families.family import (
    SCORER_SUFFIX,
    Config,
    Family,
    Keys,
    read_experts,
    write_experts,
    write_layer_types,
)

MODELING = "modeling_podctl"
# That code implements these keys of `model`, under the same names. A key that is missing here is never lost
# silently: the export of a model that uses it is refused.
_ALWAYS_WRITTEN = ("parallel_block", "qkv_bias", "qk_norm", "sliding_window")
_WRITTEN_IF_SET = (
    "post_norms",
    "reordered_norms",
    "zero_centered_norms",
    "scale_embeddings",
    "attention_scale",
    "global_every",
    "local_rope_theta",
    "nope_every",
)


class Podctl(Family):
    model_type = "podctl"
    class_name = "Podctl"
    rank = 2

    def read(self, config: Config) -> Keys:
        keys = super().read(config) | {key: config[key] for key in _ALWAYS_WRITTEN}
        if config["num_experts"]:
            keys |= read_experts(config, normalize_gates=config.get("norm_topk_prob", False))
            keys["shared_experts"] = config["num_shared_experts"]
        return keys | {key: config[key] for key in _WRITTEN_IF_SET if key in config}

    def write(self, model: Keys) -> Config:
        classes = {f"AutoModel{kind}": f"Podctl{kind}" for kind in ("ForCausalLM", SCORER_SUFFIX)}
        classes |= {"AutoConfig": "PodctlConfig", "AutoModel": "PodctlModel"}
        return super().write(model) | {
            **{key: model[key] for key in _ALWAYS_WRITTEN},
            **{key: model[key] for key in _WRITTEN_IF_SET if model[key]},
            **write_experts(model),
            "num_shared_experts": model["shared_experts"],
            # The exported config class is Qwen 3's.
            "use_sliding_window": model["sliding_window"] is not None,
            "max_window_layers": 0,
            **({"layer_types": write_layer_types(model)} if model["global_every"] else {}),
            "auto_map": {auto: f"{MODELING}.{name}" for auto, name in classes.items()},
        }


FAMILIES = [Podctl()]
