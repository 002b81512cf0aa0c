"""Rotary position embedding."""

import jax.numpy as jnp
from jax import Array

from trainer.spec.recipe.model import Model, RopeScaling


def rope_frequencies(sizes: Model, layer: Array) -> Array:
    """Of the layer with this number: [head_dim / 2]."""
    usual = _frequencies(sizes.head_dim, sizes.rope_theta, sizes.rope_scaling)
    if not sizes.local_rope_theta:
        return usual
    return jnp.where(
        sizes.is_global(layer), usual, _frequencies(sizes.head_dim, sizes.local_rope_theta, None)
    )


def _frequencies(head_dim: int, theta: float, scaling: RopeScaling | None) -> Array:
    half = head_dim // 2
    frequencies = theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    if scaling is None:
        return frequencies
    turns = scaling.original_max_position_embeddings * frequencies / (2 * jnp.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = jnp.clip(kept, 0, 1 if scaling.type == "llama3" else 0)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def rotate(x: Array, positions: Array, frequencies: Array) -> Array:
    """Pairs each head's two halves, as Hugging Face's Llama does.

    x: [batch, time, heads, dim]. positions: [batch, time].
    """
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., : len(frequencies)], x[..., len(frequencies) :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
