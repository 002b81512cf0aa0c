"""Named models. Llama's from 7b up, Mixtral's and PaLM's are the published shapes.

The vocabulary always follows the tokenizer.
"""

from typing import Any

SIZE_KEYS = ("dim", "layers", "heads", "kv_heads", "ffn_dim")

_PALM = {"parallel_block": True, "tied_embeddings": True}


def _preset(*sizes: int, **options: Any) -> dict[str, Any]:
    return dict(zip(SIZE_KEYS, sizes, strict=True)) | options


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
}
