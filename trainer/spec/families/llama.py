"""Llama 1 to 3, and the many models that share their config, such as SmolLM2."""

from trainer.spec.families.family import Family, preset


class Llama(Family):
    model_type = "llama"
    class_name = "Llama"
    rank = 0
    presets = {
        "llama-tiny": preset(128, 2, 4, 2, 384),
        "llama-150m": preset(768, 12, 12, 4, 3072),
        "llama-1b": preset(2048, 22, 32, 4, 5632),
        "llama-3b": preset(3072, 28, 24, 8, 8192),
        # These are the published shapes.
        "llama-7b": preset(4096, 32, 32, 32, 11008),
        "llama-13b": preset(5120, 40, 40, 40, 13824),
        "llama-70b": preset(8192, 80, 64, 8, 28672),
    }


FAMILIES = [Llama()]
