"""The parts of a decoder layer. Weights are float32; each layer computes in its input's type."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.kernels.attention import AttentionKernel, attend, key_heads_axis
from trainer.sharding import Axes, constrain
from trainer.spec.recipe import Model

INIT_STD = 0.02


def weight(rngs: nnx.Rngs, shape: tuple[int, ...], axes: Axes, std: float = INIT_STD) -> nnx.Param[Array]:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32), axes=axes)


def project(x: Array, matrix: nnx.Param[Array], output_axis: str | None) -> Array:
    """[batch, time, in] -> [batch, time, out]"""
    return constrain(x @ matrix[...].astype(x.dtype), "batch", "length", output_axis)


def rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding, pairing each head's two halves as Hugging Face's Llama does.

    x: [batch, time, heads, dim]. positions: [batch, time].
    """
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None] * theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, dim: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(dim, jnp.float32), axes=(None,))

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * self.scale[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, sizes: Model, kernel: AttentionKernel, output_std: float, rngs: nnx.Rngs) -> None:
        self.kernel, self.head_dim, self.rope_theta = kernel, sizes.head_dim, sizes.rope_theta
        width, kv_width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.query = weight(rngs, (sizes.dim, width), ("embed", "heads"))
        self.key_axis = key_heads_axis(sizes.kv_heads)
        self.key = weight(rngs, (sizes.dim, kv_width), ("embed", self.key_axis))
        self.value = weight(rngs, (sizes.dim, kv_width), ("embed", self.key_axis))
        self.output = weight(rngs, (width, sizes.dim), ("heads", "embed"), output_std)

    def __call__(self, x: Array, spans: Array, positions: Array) -> Array:
        batch, time, _ = x.shape
        q, k, v = (
            project(x, matrix, axis).reshape(batch, time, -1, self.head_dim)
            for matrix, axis in (
                (self.query, "heads"),
                (self.key, self.key_axis),
                (self.value, self.key_axis),
            )
        )
        q, k = rotate(q, positions, self.rope_theta), rotate(k, positions, self.rope_theta)
        return project(attend(self.kernel, q, k, v, spans).reshape(batch, time, -1), self.output, None)


class SwiGLU(nnx.Module):
    def __init__(self, dim: int, hidden: int, output_std: float, rngs: nnx.Rngs) -> None:
        self.gate = weight(rngs, (dim, hidden), ("embed", "ffn"))
        self.up = weight(rngs, (dim, hidden), ("embed", "ffn"))
        self.down = weight(rngs, (hidden, dim), ("ffn", "embed"), output_std)

    def __call__(self, x: Array) -> Array:
        return project(
            jax.nn.silu(project(x, self.gate, "ffn")) * project(x, self.up, "ffn"), self.down, None
        )
