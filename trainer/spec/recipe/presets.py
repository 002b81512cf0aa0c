"""Named models. Llama's from 7b up, Mixtral's, PaLM's and Gemma's are the published shapes.

The vocabulary always follows the tokenizer.
"""

from typing import Any

SIZE_KEYS = ("dim", "layers", "heads", "kv_heads", "ffn_dim")

_PALM = {"parallel_block": True, "tied_embeddings": True}
# What sets every Gemma 3 apart from a Llama, but for its numbers.
GEMMA_3: dict[str, Any] = {
    "activation": "gelu_tanh",
    **dict.fromkeys(("qk_norm", "post_norms", "zero_centered_norms", "scale_embeddings"), True),
}


def _preset(*sizes: int, **options: Any) -> dict[str, Any]:
    return dict(zip(SIZE_KEYS, sizes, strict=True)) | options


def _gemma_3(*sizes: int, **options: Any) -> dict[str, Any]:
    usual = {"tied_embeddings": True, "norm_epsilon": 1e-6, "rope_theta": 1e6, "local_rope_theta": 1e4}
    return _preset(*sizes, **GEMMA_3, **usual, **{"head_dim": 256, "global_every": 6, **options})


_LONG = {"sliding_window": 1024, "rope_scaling": {"type": "linear", "factor": 8}}

PRESETS = {
    "llama-tiny": _preset(128, 2, 4, 2, 384),
    "llama-150m": _preset(768, 12, 12, 4, 3072),
    "llama-1b": _preset(2048, 22, 32, 4, 5632),
    "llama-3b": _preset(3072, 28, 24, 8, 8192),
    "llama-7b": _preset(4096, 32, 32, 32, 11008),
    "llama-13b": _preset(5120, 40, 40, 40, 13824),
    "llama-70b": _preset(8192, 80, 64, 8, 28672),
    "moe-tiny": _preset(128, 2, 2, 1, 128, experts=4),
    "moe-8x1b": _preset(2048, 24, 16, 4, 5632, experts=8),
    "mixtral-8x7b": _preset(4096, 32, 32, 8, 14336, experts=8),
    "palm-tiny": _preset(128, 2, 4, 1, 384, **_PALM),
    "palm-8b": _preset(4096, 32, 16, 1, 16384, **_PALM),
    "palm-62b": _preset(8192, 64, 32, 1, 32768, **_PALM),
    "gemma3-tiny": _gemma_3(128, 2, 4, 2, 384, head_dim=32, sliding_window=64, global_every=2),
    "gemma3-1b": _gemma_3(1152, 26, 4, 1, 6912, sliding_window=512),
    "gemma3-4b": _gemma_3(2560, 34, 8, 4, 10240, **_LONG),
    "gemma3-12b": _gemma_3(3840, 48, 16, 8, 15360, **_LONG),
    "gemma3-27b": _gemma_3(5376, 62, 32, 16, 21504, **_LONG, head_dim=128, attention_scale=168**-0.5),
}
