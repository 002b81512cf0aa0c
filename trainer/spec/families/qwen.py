"""Qwen 2, which adds biases to Llama's attention, Qwen 3, which adds QK-norm, and both with experts."""

from collections.abc import Mapping
from typing import Any

from trainer.spec.families.family import (
    LOCAL,
    Config,
    Conversion,
    Family,
    Keys,
    Unsupported,
    read_experts,
    read_uniform_window,
    write_experts,
    write_layer_types,
)

_PRE_TOKENIZER_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class _Qwen(Family):
    def read(self, config: Config) -> Keys:
        has_window = config.get("use_sliding_window") and config["sliding_window"]
        return super().read(config) | {"sliding_window": self._read_window(config) if has_window else None}

    def write(self, model: Keys) -> Config:
        window = model["sliding_window"]
        keys = {"sliding_window": window, "use_sliding_window": window is not None, "max_window_layers": 0}
        return super().write(model) | keys

    def _read_window(self, config: Config) -> int | None:
        """Without `layer_types`, the window applies from the layer `max_window_layers` on."""
        first, layers = config.get("max_window_layers", 28), config["num_hidden_layers"]
        is_local = {kind == LOCAL for kind in config.get("layer_types") or ()} or {first <= 0, first < layers}
        if len(is_local) > 1:
            raise Unsupported("max_window_layers", first, "a sliding window in only some layers")
        return config["sliding_window"] if is_local.pop() else None


class Qwen2(_Qwen):
    model_type = "qwen2"
    class_name = "Qwen2"
    defaults = {"num_key_value_heads": 32, "sliding_window": 4096}
    options = {"qkv_bias": True}

    def keeps_tokenizer(self, tokenizer_json: Mapping[str, Any]) -> bool:
        """`AutoTokenizer` replaces the pre-tokenizer and the normalizer with Qwen's own."""
        steps = (tokenizer_json.get("pre_tokenizer") or {}).get("pretokenizers") or ()
        has_pattern = [step.get("pattern") for step in steps] == [{"Regex": _PRE_TOKENIZER_PATTERN}, None]
        return has_pattern and tokenizer_json.get("normalizer") == {"type": "NFC"}


class Qwen3(_Qwen):
    model_type = "qwen3"
    class_name = "Qwen3"
    defaults = {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}
    options = {"qk_norm": True}


class _QwenMoe(_Qwen):
    ffn_key = "moe_intermediate_size"

    def read(self, config: Config) -> Keys:
        experts = read_experts(config, normalize_gates=config.get("norm_topk_prob", False))
        return super().read(config) | experts

    def write(self, model: Keys) -> Config:
        return super().write(model) | write_experts(model)


class Qwen3Moe(_QwenMoe):
    model_type = "qwen3_moe"
    class_name = "Qwen3Moe"
    defaults = {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8}
    options = {"qk_norm": True}

    def _read_window(self, config: Config) -> int | None:
        return config["sliding_window"]


class Qwen2Moe(_QwenMoe):
    """It multiplies its shared expert by a sigmoid gate, which the decoder lacks.

    An export holds that gate at a half with zeros, and doubles the shared expert. Weights with any
    other gate are refused.
    """

    model_type = "qwen2_moe"
    class_name = "Qwen2Moe"
    defaults = {"num_key_value_heads": 16, "sliding_window": 4096, "num_experts_per_tok": 4, "qkv_bias": True}

    def read(self, config: Config) -> Keys:
        keys, shared_width = super().read(config), config["shared_expert_intermediate_size"]
        if shared_width % keys["ffn_dim"]:
            raise Unsupported("shared_expert_intermediate_size", shared_width)
        return keys | {"qkv_bias": config["qkv_bias"], "shared_experts": shared_width // keys["ffn_dim"]}

    def write(self, model: Keys) -> Config:
        return super().write(model) | {
            "layer_types": write_layer_types(model),
            "shared_expert_intermediate_size": model["shared_experts"] * model["ffn_dim"],
            "qkv_bias": model["qkv_bias"],
        }

    def conversion(self, path: str) -> Conversion:
        return Conversion(factor=2 if path == "feed_forward.shared.down" else 1)

    def zero_tensors(self, model: Keys) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"mlp.shared_expert_gate.weight": (1, model["dim"])}
        if not model["shared_experts"]:
            shapes["mlp.shared_expert.gate_proj.weight"] = (0, model["dim"])
            shapes["mlp.shared_expert.up_proj.weight"] = (0, model["dim"])
            shapes["mlp.shared_expert.down_proj.weight"] = (model["dim"], 0)
        return shapes

    def _read_window(self, config: Config) -> int | None:
        return read_uniform_window(config)


FAMILIES = [Qwen2(), Qwen3(), Qwen3Moe(), Qwen2Moe()]
