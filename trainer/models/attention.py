"""Attention as a token mixer: its projections, and the KV cache that is its state for decoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.attention import AttentionKernel, attend, key_heads_axis, reference_attention
from trainer.models.context import LayerContext, LayerSetup
from trainer.models.layers import RMSNorm, TokenMixer, weight
from trainer.sharding import constrain
from trainer.spec.recipe.model import Model


class KVCache(NamedTuple):
    """Both arrays are [layers, batch, time, kv_heads, head_dim]."""

    keys: Array
    values: Array


class Attention(TokenMixer):
    """Grouped-query attention with its four projections, as the recipe's `model` describes it."""

    def __init__(self, setup: LayerSetup) -> None:
        model = self.model = setup.model
        key_axis = key_heads_axis(model.kv_heads)
        width, kv_width = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self.query = weight(setup, (model.dim, width), ("embed", "heads"))
        self.key = weight(setup, (model.dim, kv_width), ("embed", key_axis))
        self.value = weight(setup, (model.dim, kv_width), ("embed", key_axis))
        self.output = weight(setup, (width, model.dim), ("heads", "embed"), setup.output_std)
        if model.qkv_bias:
            self.query_bias, self.key_bias, self.value_bias = (
                weight(setup, (size,), (None,), 0) for size in (width, kv_width, kv_width)
            )
        if model.qk_norm:
            self.query_norm, self.key_norm = (
                RMSNorm(setup, size if model.reordered_norms else model.head_dim)
                for size in (width, kv_width)
            )

    @staticmethod
    def empty_state(model: Model, layers: int, rows: int, length: int, dtype: Any) -> KVCache:
        zeros = _sharded_as_cache(jnp.zeros((layers, rows, length, model.kv_heads, model.head_dim), dtype))
        return KVCache(zeros, zeros)

    def __call__(self, x: Array, context: LayerContext) -> Array:
        """Run `to_heads`, `context.attend` and `from_heads`. `x` and the result are `[batch, time, dim]`."""
        return self.from_heads(context.attend(*self.to_heads(x, context)))

    def to_heads(self, x: Array, context: LayerContext) -> tuple[Array, Array, Array]:
        """Return the queries, keys and values for `context.attend`, each `[batch, time, heads, head_dim]`."""
        model = self.model
        projected = self.project_stream(x, "query", "key", "value")
        q, k, v = (heads.reshape(*x.shape[:2], -1, model.head_dim) for heads in projected)
        if model.qk_norm:
            q, k = _normalized(q, self.query_norm), _normalized(k, self.key_norm)
        if model.attention_scale:
            # The kernels divide by the square root of `head_dim`. Float32 keeps the factor from being
            # rounded.
            q = q.astype(jnp.float32) * (model.attention_scale * model.head_dim**0.5)
        return context.rotate(q).astype(x.dtype), context.rotate(k), v

    def from_heads(self, attended: Array) -> Array:
        """Apply the output projection to the result of `context.attend`, giving `[batch, time, dim]`."""
        return self.project_back(attended.reshape(*attended.shape[:2], -1), "output")


def _normalized(heads: Array, norm: RMSNorm) -> Array:
    """Apply a norm that is as wide as one head, or as all of them together."""
    return norm(heads.reshape(*heads.shape[:2], -1, norm.scale.shape[-1])).reshape(heads.shape)


def attend_with_cache(kernel: AttentionKernel, context: LayerContext, q: Array, k: Array, v: Array) -> Array:
    """Implement `LayerContext.attend`. Prefill and training use the kernel, and decoding reads the cache."""
    start, index = context.rows.start, context.index
    spans = context.select(context.model.window_at, context.rows.spans.__getitem__)
    if context.state is not None:
        place = (index, 0, 0 if start is None else start, 0, 0)
        context.state = jax.tree.map(
            lambda cached, new: _sharded_as_cache(jax.lax.dynamic_update_slice(cached, new[None], place)),
            context.state,
            KVCache(k, v),
        )
    if start is None:
        return attend(kernel, q, k, v, spans)
    cache: Any = context.state
    return reference_attention(q, cache.keys[index], cache.values[index], spans)


def _sharded_as_cache(array: Array) -> Array:
    return constrain(array, None, "batch", None, key_heads_axis(array.shape[3]), None)
