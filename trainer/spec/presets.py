"""Named model sizes. From 7b up they are Llama 2's; the vocabulary follows the tokenizer."""

SIZE_KEYS = ("dim", "layers", "heads", "kv_heads", "ffn_dim")

PRESETS: dict[str, dict[str, int]] = {
    name: dict(zip(SIZE_KEYS, sizes, strict=True))
    for name, sizes in {
        "llama-tiny": (128, 2, 4, 2, 384),
        "llama-150m": (768, 12, 12, 4, 3072),
        "llama-1b": (2048, 22, 32, 4, 5632),
        "llama-3b": (3072, 28, 24, 8, 8192),
        "llama-7b": (4096, 32, 32, 32, 11008),
        "llama-13b": (5120, 40, 40, 40, 13824),
        "llama-70b": (8192, 80, 64, 8, 28672),
    }.items()
}
