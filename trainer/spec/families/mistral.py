"""Mistral, which adds a sliding window to Llama, and Mixtral, which also adds experts."""

from trainer.spec.families.family import Config, Family, Keys, preset, read_experts


class Mistral(Family):
    model_type = "mistral"
    class_name = "Mistral"
    defaults = {"num_key_value_heads": 8, "sliding_window": 4096}

    def read(self, config: Config) -> Keys:
        return super().read(config) | {"sliding_window": config.get("sliding_window")}

    def write(self, model: Keys) -> Config:
        return super().write(model) | {"sliding_window": model["sliding_window"]}


class Mixtral(Mistral):
    model_type = "mixtral"
    class_name = "Mixtral"
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}
    presets = {
        "moe-tiny": preset(128, 2, 2, 1, 128, experts=4),
        "moe-8x1b": preset(2048, 24, 16, 4, 5632, experts=8),
        "mixtral-8x7b": preset(4096, 32, 32, 8, 14336, experts=8),
    }

    def read(self, config: Config) -> Keys:
        return super().read(config) | read_experts(config, normalize_gates=True)

    def write(self, model: Keys) -> Config:
        return super().write(model) | {
            "num_local_experts": model["experts"],
            "num_experts_per_tok": model["experts_per_token"],
            "router_aux_loss_coef": model["balance_loss"],
        }

    def layer_tensors(self, model: Keys) -> dict[str, str]:
        return super().layer_tensors(model) | {
            "feed_forward.router": "block_sparse_moe.gate.weight",
            "feed_forward.gate": "block_sparse_moe.experts.{}.w1.weight",
            "feed_forward.down": "block_sparse_moe.experts.{}.w2.weight",
            "feed_forward.up": "block_sparse_moe.experts.{}.w3.weight",
        }

    def standard_name(self, name: str) -> str:
        """transformers 5 can save the block under the name `mlp`."""
        return name.replace(".mlp.", ".block_sparse_moe.")


FAMILIES = [Mistral(), Mixtral()]
