"""The reference attention, and the wrapper that runs any attention kernel over a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.kernels.flash import ATTENDED
from trainer.sharding import devices_along, gather_along, mesh_axes, per_device

AttentionKernel = Callable[[Array, Array, Array, Array], Array]


def visible_spans(segments: Array, window: int | None) -> Array:
    """Return the first and last position that each token attends to: [batch, time] -> [batch, time, 2].

    A document is a run of one segment id. Padding is such a run too, so every token sees at least itself.
    """
    index = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)
    first = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
    return jnp.stack([first if window is None else jnp.maximum(first, index - (window - 1)), index], axis=-1)


def reference_attention(q: Array, k: Array, v: Array, spans: Array) -> Array:
    """Attend from `q`, [batch, queries, heads, dim], to `k` and `v`, [batch, keys, kv_heads, dim].

    The result has the shape of `q`. Key head i serves the i-th run of heads / kv_heads query heads. `spans`
    is [batch, queries, 2]. Two more columns may give the start and end of a gap whose keys are hidden.
    """
    batch, queries, heads, dim = q.shape
    # All the queries that a key head serves are rows of one matrix, so that no scores have to be transposed.
    rows = q.swapaxes(1, 2).reshape(batch, k.shape[2], -1, dim)
    scores = jnp.einsum("bkrd,bskd->bkrs", rows, k, preferred_element_type=jnp.float32) * dim**-0.5
    key = jnp.arange(k.shape[1])
    visible = (spans[..., :1] <= key) & (key <= spans[..., 1:2])
    if spans.shape[-1] > 2:
        visible &= (key < spans[..., 2:3]) | (spans[..., 3:] <= key)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores.reshape(batch, heads, queries, -1), -jnp.inf))
    attended = jnp.einsum("bkrs,bskd->bkrd", weights.reshape(scores.shape).astype(v.dtype), v)
    return checkpoint_name(attended.reshape(batch, heads, queries, dim).swapaxes(1, 2), ATTENDED)


def attend(kernel: AttentionKernel, q: Array, k: Array, v: Array, spans: Array) -> Array:
    """Each device attends with its own rows, heads and slice of the queries, over the whole row's keys.

    Context parallelism all-gathers the keys and values, which are small with grouped-query attention.
    """

    def on_device(q: Array, k: Array, v: Array, spans: Array) -> Array:
        k, v = gather_along("length", k, 1), gather_along("length", v, 1)
        return _balance_causal_load(kernel(_balance_causal_load(q), k, v, _balance_causal_load(spans)))

    query_axes = ("batch", "length", "heads", None)
    key_axes = ("batch", "length", key_heads_axis(k.shape[2]), None)
    input_axes = [query_axes, key_axes, key_axes, ("batch", "length")]
    return per_device(on_device, input_axes, query_axes)(q, k, v, spans)


def key_heads_axis(kv_heads: int) -> str | None:
    """Multi-query attention has one key head, which every device needs."""
    return "heads" if kv_heads > 1 else None


def _balance_causal_load(x: Array) -> Array:
    """Late queries see more keys, so the first device swaps half of its queries with the last, and so on."""
    count, half = devices_along("length"), x.shape[1] // 2
    if count == 1 or not half:
        return x
    mirrored = [(index, count - 1 - index) for index in range(count)]
    swapped = jax.lax.ppermute(x[:, half:], mesh_axes("length"), mirrored)
    return jnp.concatenate([x[:, :half], swapped], axis=1)
