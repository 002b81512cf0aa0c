"""podctl's decoder for transformers. Load it with `from_pretrained(FOLDER, trust_remote_code=True)`.

It is Qwen 3 with each option of podctl's decoder added. `podctl export` copies this file beside a model that
combines those options as no other architecture does.
"""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel, Qwen3Config, Qwen3ForCausalLM, Qwen3ForSequenceClassification, Qwen3Model
from transformers.activations import ACT2FN


class PodctlConfig(Qwen3Config):
    model_type = "podctl"


def option(config: PodctlConfig, name: str) -> Any:
    return getattr(config, name, None)


class RMSNorm(nn.Module):
    def __init__(self, config: PodctlConfig, dim: int | None = None) -> None:
        super().__init__()
        self.epsilon, self.offset = config.rms_norm_eps, float(bool(option(config, "zero_centered_norms")))
        self.weight = nn.Parameter(torch.full([dim or config.hidden_size], 1 - self.offset))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scale = self.offset + self.weight.float()
        rows = x.float().reshape(-1, len(scale))  # A norm may span several heads.
        return nn.functional.rms_norm(rows, scale.shape, scale, self.epsilon).reshape(x.shape).to(x.dtype)


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids) * self.embedding_dim**0.5


class FeedForward(nn.Module):
    def __init__(self, config: PodctlConfig, hidden: int) -> None:
        super().__init__()
        dim, self.activation = config.hidden_size, ACT2FN[config.hidden_act]
        self.gate_proj = nn.Linear(dim, hidden, bias=False)
        self.up_proj = nn.Linear(dim, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: PodctlConfig) -> None:
        super().__init__()
        dim, hidden, shared = config.hidden_size, config.intermediate_size, config.num_shared_experts
        self.top_k, self.normalizes = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = nn.Linear(dim, config.num_experts, bias=False)
        self.experts = nn.ModuleList(FeedForward(config, hidden) for _ in range(config.num_experts))
        self.shared_expert = FeedForward(config, shared * hidden) if shared else None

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
    """A decoder layer that reuses the attention and the MLP of a Qwen 3 layer."""

    def __init__(self, config: PodctlConfig, layer: Any) -> None:
        super().__init__()
        is_reordered = option(config, "reordered_norms")
        self.input_layernorm = nn.Identity() if is_reordered else RMSNorm(config)
        self.self_attn = layer.self_attn
        self.attention_type = config.layer_types[self.self_attn.layer_idx]
        is_local = self.attention_type == "sliding_attention"
        self.local_rope_theta = option(config, "local_rope_theta") if is_local else None
        nope_every = option(config, "nope_every")
        self.lacks_rope = bool(nope_every) and (self.self_attn.layer_idx + 1) % nope_every == 0
        self.is_parallel = config.parallel_block
        self.has_post_norms = option(config, "post_norms") or is_reordered
        # With post norms the names are Gemma's. Without, this is Llama's name for the feed-forward's norm.
        if self.has_post_norms or not self.is_parallel:
            self.post_attention_layernorm = RMSNorm(config)
        if self.has_post_norms and not self.is_parallel:
            self.pre_feedforward_layernorm = nn.Identity() if is_reordered else RMSNorm(config)
        self.post_feedforward_layernorm = RMSNorm(config) if self.has_post_norms else nn.Identity()
        self.mlp = MixtureOfExperts(config) if config.num_experts else layer.mlp
        self.self_attn.scaling = option(config, "attention_scale") or self.self_attn.scaling
        for name, heads in (("q_norm", config.num_attention_heads), ("k_norm", config.num_key_value_heads)):
            width = heads * config.head_dim if is_reordered else config.head_dim
            setattr(self.self_attn, name, RMSNorm(config, width) if config.qk_norm else nn.Identity())
        for name in ("q_proj", "k_proj", "v_proj") if config.qkv_bias else ():
            width = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(config.hidden_size, width, bias=True))

    def forward(self, x: torch.Tensor, **attention_inputs: Any) -> torch.Tensor:
        if self.lacks_rope:
            cos, sin = attention_inputs["position_embeddings"]
            attention_inputs["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
        elif self.local_rope_theta:
            half = self.self_attn.head_dim // 2
            frequencies = self.local_rope_theta ** (-torch.arange(half, device=x.device) / half)
            angles = attention_inputs["position_ids"][..., None] * frequencies.repeat(2)
            attention_inputs["position_embeddings"] = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        normed = self.input_layernorm(x)
        attended = self.self_attn(hidden_states=normed, **attention_inputs)[0]
        x = x + (self.post_attention_layernorm(attended) if self.has_post_norms else attended)
        if not self.is_parallel:
            norm = self.pre_feedforward_layernorm if self.has_post_norms else self.post_attention_layernorm
            normed = norm(x)
        return x + self.post_feedforward_layernorm(self.mlp(normed))


class PodctlModel(Qwen3Model):
    config_class = PodctlConfig
    _no_split_modules = ("PodctlLayer",)

    def __init__(self, config: PodctlConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(PodctlLayer(config, layer) for layer in self.layers)
        self.norm = RMSNorm(config)
        if option(config, "scale_embeddings"):
            self.embed_tokens = ScaledEmbedding(config.vocab_size, config.hidden_size)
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


# The classification model builds its body with AutoModel.
AutoModel.register(PodctlConfig, PodctlModel, exist_ok=True)
