"""The parts of a decoder layer. Weights are float32; each layer computes in its input's type."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.kernels.attention import key_heads_axis
from trainer.sharding import Axes, constrain
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.post_training import Lora

INIT_STD = 0.02
ADAPTER = "_adapter"


def weight(rngs: nnx.Rngs, shape: tuple[int, ...], axes: Axes, std: float = INIT_STD) -> nnx.Param[Array]:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32), axes=axes)


def rope_frequencies(sizes: Model) -> Array:
    half, scaling = sizes.head_dim // 2, sizes.rope_scaling
    frequencies = sizes.rope_theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    if scaling is None:
        return frequencies
    turns = scaling.original_max_position_embeddings * frequencies / (2 * jnp.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = jnp.clip(kept, 0, 1 if scaling.type == "llama3" else 0)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def rotate(x: Array, positions: Array, frequencies: Array) -> Array:
    """Rotary embedding, pairing each head's two halves as Hugging Face's Llama does.

    x: [batch, time, heads, dim]. positions: [batch, time].
    """
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., : len(frequencies)], x[..., len(frequencies) :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(x: Array, matrix: Array, dtype: Any) -> Array:
    """JAX would form the matrix's gradient transposed, for which XLA's CPU back end copies a lot."""
    return jnp.matmul(x, matrix, preferred_element_type=dtype)


def _product_gradients(dtype: Any, given: tuple[Array, Array], of_result: Array) -> tuple[Array, Array]:
    x, matrix = given
    contract = functools.partial(jax.lax.dot_general, preferred_element_type=dtype)
    of_x = contract(of_result, matrix, (((2,), (1,)), ((), ())))
    of_matrix = contract(x, of_result, (((0, 1), (0, 1)), ((), ())))
    return of_x.astype(x.dtype), of_matrix.astype(matrix.dtype)


product.defvjp(lambda x, matrix, dtype: (product.fun(x, matrix, dtype), (x, matrix)), _product_gradients)


class RMSNorm(nnx.Module):
    def __init__(self, dim: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(dim, jnp.float32), axes=(None,))

    def __call__(self, x: Array) -> Array:
        x_f32 = x.astype(jnp.float32)
        normed = x_f32 * jax.lax.rsqrt(jnp.mean(x_f32 * x_f32, axis=-1, keepdims=True) + self.epsilon)
        return (normed * self.scale[...]).astype(x.dtype)


class Adapter(nnx.Module):
    """LoRA: a product of low rank beside a matrix. It starts at zero."""

    def __init__(self, matrix: Any, lora: Lora, rngs: nnx.Rngs) -> None:
        (inputs, outputs), (input_axis, output_axis) = matrix.shape, matrix.axes
        self.factor = lora.scale
        self.a = weight(rngs, (inputs, lora.rank), (input_axis, None), inputs**-0.5)
        self.b = nnx.Param(jnp.zeros((lora.rank, outputs)), axes=(None, output_axis))

    def __call__(self, x: Array) -> Array:
        low_rank = constrain(x @ self.a[...].astype(x.dtype), "batch", "length", None)
        return low_rank @ (self.factor * self.b[...]).astype(x.dtype)


class Projections(nnx.Module):
    """A matrix `NAME` may have a `NAME_bias` and a `NAME_adapter`."""

    def add_adapters(self, lora: Lora, rngs: nnx.Rngs) -> None:
        for name in sorted(set(lora.targets) & vars(self).keys()):
            setattr(self, name + ADAPTER, Adapter(getattr(self, name), lora, rngs))

    def project(self, x: Array, name: str, output_axis: str | None) -> Array:
        """[batch, time, in] -> [batch, time, out]"""
        result = product(x, getattr(self, name)[...].astype(x.dtype), x.dtype)
        if hasattr(self, f"{name}_bias"):
            result += getattr(self, f"{name}_bias")[...].astype(x.dtype)
        if hasattr(self, name + ADAPTER):
            result += getattr(self, name + ADAPTER)(x)
        return constrain(result, "batch", "length", output_axis)


class Attention(Projections):
    """All but the attending itself, which differs between training and sampling."""

    def __init__(self, sizes: Model, output_std: float, rngs: nnx.Rngs) -> None:
        self.sizes, self.key_axis = sizes, key_heads_axis(sizes.kv_heads)
        width, kv_width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.query = weight(rngs, (sizes.dim, width), ("embed", "heads"))
        self.key = weight(rngs, (sizes.dim, kv_width), ("embed", self.key_axis))
        self.value = weight(rngs, (sizes.dim, kv_width), ("embed", self.key_axis))
        self.output = weight(rngs, (width, sizes.dim), ("heads", "embed"), output_std)
        if sizes.qkv_bias:
            self.query_bias, self.key_bias, self.value_bias = (
                nnx.Param(jnp.zeros(size), axes=(None,)) for size in (width, kv_width, kv_width)
            )
        if sizes.qk_norm:
            self.query_norm, self.key_norm = (RMSNorm(sizes.head_dim, sizes.norm_epsilon) for _ in range(2))

    def to_heads(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each [batch, time, heads, head_dim]."""
        q, k, v = (
            self.project(x, name, axis).reshape(*x.shape[:2], -1, self.sizes.head_dim)
            for name, axis in (("query", "heads"), ("key", self.key_axis), ("value", self.key_axis))
        )
        if self.sizes.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        frequencies = rope_frequencies(self.sizes)
        return rotate(q, positions, frequencies), rotate(k, positions, frequencies), v

    def from_heads(self, attended: Array) -> Array:
        return self.project(attended.reshape(*attended.shape[:2], -1), "output", None)


class SwiGLU(Projections):
    def __init__(self, dim: int, hidden: int, output_std: float, rngs: nnx.Rngs) -> None:
        self.gate = weight(rngs, (dim, hidden), ("embed", "ffn"))
        self.up = weight(rngs, (dim, hidden), ("embed", "ffn"))
        self.down = weight(rngs, (hidden, dim), ("ffn", "embed"), output_std)

    def __call__(self, x: Array) -> Array:
        hidden = jax.nn.silu(self.project(x, "gate", "ffn")) * self.project(x, "up", "ffn")
        return self.project(hidden, "down", None)
