"""podctl's decoder for transformers. Load it with `from_pretrained(FOLDER, trust_remote_code=True)`.

It is Qwen 3 with these as options: a parallel block, biases and norms for queries and keys, and a mixture of
experts, with or without shared ones. `podctl export` copies this file beside a model that needs it.
"""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel, Qwen3Config, Qwen3ForCausalLM, Qwen3ForSequenceClassification, Qwen3Model


class PodctlConfig(Qwen3Config):
    model_type = "podctl"


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden, bias=False)
        self.up_proj = nn.Linear(dim, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: PodctlConfig) -> None:
        super().__init__()
        dim, hidden, shared = config.hidden_size, config.intermediate_size, config.num_shared_experts
        self.top_k, self.normalizes = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = nn.Linear(dim, config.num_experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(dim, hidden) for _ in range(config.num_experts))
        self.shared_expert = SwiGLU(dim, shared * hidden) if shared else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gates, chosen = nn.functional.linear(x.float(), self.gate.weight.float()).softmax(-1).topk(self.top_k)
        gates = (gates / gates.sum(-1, keepdim=True) if self.normalizes else gates).to(x.dtype)
        result = torch.zeros_like(x) if self.shared_expert is None else self.shared_expert(x)
        for number, expert in enumerate(self.experts):
            row, time, rank = torch.where(chosen == number)
            part = gates[row, time, rank, None] * expert(x[row, time])
            result = result.index_put((row, time), part, accumulate=True)
        return result


class PodctlLayer(nn.Module):
    """Made of the parts of one of Qwen 3's."""

    def __init__(self, config: PodctlConfig, layer: Any) -> None:
        super().__init__()
        self.attention_type = config.layer_types[0]
        self.input_layernorm, self.self_attn = layer.input_layernorm, layer.self_attn
        self.post_attention_layernorm = None if config.parallel_block else layer.post_attention_layernorm
        self.mlp = MixtureOfExperts(config) if config.num_experts else layer.mlp
        if not config.qk_norm:
            self.self_attn.q_norm = self.self_attn.k_norm = nn.Identity()
        for name in ("q_proj", "k_proj", "v_proj") if config.qkv_bias else ():
            width = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(config.hidden_size, width, bias=True))

    def forward(self, x: torch.Tensor, **attention_inputs: Any) -> torch.Tensor:
        normed = self.input_layernorm(x)
        x = x + self.self_attn(hidden_states=normed, **attention_inputs)[0]
        if self.post_attention_layernorm is not None:
            normed = self.post_attention_layernorm(x)
        return x + self.mlp(normed)


class PodctlModel(Qwen3Model):
    config_class = PodctlConfig
    _no_split_modules = ("PodctlLayer",)

    def __init__(self, config: PodctlConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(PodctlLayer(config, layer) for layer in self.layers)
        self.post_init()


class PodctlForCausalLM(Qwen3ForCausalLM):
    config_class = PodctlConfig
    _no_split_modules = ("PodctlLayer",)

    def __init__(self, config: PodctlConfig) -> None:
        super().__init__(config)
        self.model = PodctlModel(config)
        self.post_init()


class PodctlForSequenceClassification(Qwen3ForSequenceClassification):
    config_class = PodctlConfig
    _no_split_modules = ("PodctlLayer",)


AutoModel.register(PodctlConfig, PodctlModel, exist_ok=True)  # which is how that class finds its body
