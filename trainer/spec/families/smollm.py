"""SmolLM3, which is a Llama without RoPE in every fourth layer. The earlier SmolLMs are plain Llamas."""

from trainer.spec.families.family import (
    LOCAL,
    Config,
    Family,
    Keys,
    Unsupported,
    every_nth,
    preset,
    read_every_nth,
)


class SmolLM3(Family):
    model_type = "smollm3"
    class_name = "SmolLM3"
    defaults = {
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }
    presets = {
        "smollm3-3b": preset(
            2048, 36, 16, 4, 11008, nope_every=4, rope_theta=5e6, norm_epsilon=1e-6, tied_embeddings=True
        ),
    }

    def read(self, config: Config) -> Keys:
        has_window = config.get("use_sliding_window") or LOCAL in (config.get("layer_types") or ())
        if has_window and config.get("sliding_window"):
            raise Unsupported("sliding_window", config["sliding_window"])
        every = config["no_rope_layer_interval"]
        if config.get("no_rope_layers"):  # Despite its name, this has a 1 for each layer with RoPE.
            every = read_every_nth(config, "no_rope_layers", 0)
        return super().read(config) | {"nope_every": every}

    def write(self, model: Keys) -> Config:
        lacks_rope = every_nth(model["nope_every"], model["layers"])
        return super().write(model) | {
            "no_rope_layers": [0 if flag else 1 for flag in lacks_rope],
            "pad_token_id": None,  # The default lies outside a small vocabulary.
        }


FAMILIES = [SmolLM3()]
