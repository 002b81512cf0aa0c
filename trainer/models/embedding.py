"""Look up tokens in a sharded embedding, which is gathered one chunk of the vocabulary at a time.

So neither the table nor its gradient is ever whole on a device. A one-hot product would achieve that too, but
would cost as much arithmetic as the logits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from trainer.sharding import (
    first_along,
    gather_along,
    mesh_axes,
    per_device,
    scatter_along,
    stream_axes,
    sum_to_stream,
)
from trainer.spec.parallelism.mesh import EMBEDDING_CHUNKS


def embed_tokens(table: Array, tokens: Array) -> Array:
    """Return the table's rows for `tokens`, [batch, time], as a residual stream of the table's type."""
    stream = stream_axes(tokens.shape[1])

    def on_device(table: Array, tokens: Array) -> Array:
        rows = _look_up(table, tokens.ravel() - first_along("vocab", len(table)))
        return sum_to_stream(rows.reshape(*tokens.shape, -1), stream)

    return per_device(on_device, [("vocab", "embed"), ("batch", "length")], stream)(table, tokens)


@jax.custom_vjp
def _look_up(shard: Array, ids: Array) -> Array:
    """An id outside this shard of the vocabulary gets zeros."""
    chunks = _chunked(shard)

    def look_up_in(index: Array | int) -> Array:
        return _take(gather_along("embed", chunks[index], 1), ids - index * chunks.shape[1])

    return jax.lax.fori_loop(1, len(chunks), lambda index, rows: rows + look_up_in(index), look_up_in(0))


def _look_up_backward(residuals: tuple[Array, Array], d_rows: Array) -> tuple[Any, ...]:
    """A frequent token's gradients are summed in float32, in the row of its first occurrence."""
    shard, ids = residuals
    occurrences = jnp.full(len(shard), len(ids)).at[ids]
    firsts = occurrences.min(jnp.arange(len(ids)), mode="drop", wrap_negative_indices=False)
    sums = jax.ops.segment_sum(d_rows.astype(jnp.float32), _take(firsts, ids, len(ids)), len(ids))
    sums = sums.astype(shard.dtype)
    d_chunks = jax.lax.map(lambda rows: scatter_along("embed", _take(sums, rows), 1), _chunked(firsts))
    return d_chunks.reshape(shard.shape), None


_look_up.defvjp(lambda shard, ids: (_look_up(shard, ids), (shard, ids)), _look_up_backward)


def _chunked(array: Array) -> Array:
    count = math.gcd(len(array), EMBEDDING_CHUNKS) if mesh_axes("embed") else 1
    return array.reshape(count, -1, *array.shape[1:])


def _take(array: Array, indices: Array, missing: int = 0) -> Array:
    return array.at[indices].get(mode="fill", fill_value=missing, wrap_negative_indices=False)
