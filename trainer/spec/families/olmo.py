"""OLMo 2, which normalizes the output of each block and not its input."""

from trainer.spec.families.family import Config, Family, Keys, preset


class Olmo2(Family):
    model_type = "olmo2"
    class_name = "Olmo2"
    defaults = {"rms_norm_eps": 1e-5}
    options = {"reordered_norms": True, "qk_norm": True}
    presets = {
        "olmo2-7b": preset(4096, 32, 32, 32, 11008, **options, rope_theta=5e5, norm_epsilon=1e-6),
        "olmo2-13b": preset(5120, 40, 40, 40, 13824, **options, rope_theta=5e5, norm_epsilon=1e-6),
    }

    def write(self, model: Keys) -> Config:
        # By default, transformers would never train the embedding of token 1.
        return super().write(model) | {"pad_token_id": None}


FAMILIES = [Olmo2()]
