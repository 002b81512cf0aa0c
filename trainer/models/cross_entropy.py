"""Cross-entropy, chunked over the vocabulary.

Chunking the vocabulary, and not the tokens, means that each chunk of the matrix is gathered when needed,
and its gradient is scattered at once. So neither the logits nor the matrix are ever whole on a device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.lowering import pad_to_multiple
from trainer.models.layers import product
from trainer.sharding import Axes, gather_along, mesh_axes, per_device
from trainer.spec.parallelism.mesh import vocabulary_chunk

_MASKED = -1e30  # finite, because a chunk may be all padding


class TokenScores(NamedTuple):
    """Both arrays are [batch, time] and float32."""

    log_likelihoods: Array
    log_z: Array  # the log-sum-exp of the logits


def score_tokens(
    hidden: Array, table: Array, targets: Array, vocab_size: int, axes: Axes = ("vocab", "embed")
) -> TokenScores:
    """Score `targets`, [batch, time], from `hidden`, [batch, time, dim].

    The table's `axes` are "vocab" and "embed" in either order, which avoids transposing it and its gradient.
    """
    vocab_axis = axes.index("vocab")

    def logits_of(hidden: Array, matrix: Array) -> Array:
        if vocab_axis == 1:
            return product(hidden, matrix, jnp.float32)
        return jnp.einsum("btd,vd->btv", hidden, matrix, preferred_element_type=jnp.float32)

    def on_device(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array]:
        shard_size, dtype = table.shape[vocab_axis], hidden.dtype
        width = vocabulary_chunk(shard_size, hidden.shape[-1])
        first = shard_size * jax.lax.axis_index(mesh_axes("vocab")) if mesh_axes("vocab") else 0
        end = jnp.minimum(first + shard_size, vocab_size)
        chunked_shape = (*table.shape[:vocab_axis], -1, width, *table.shape[vocab_axis + 1 :])
        padded = pad_to_multiple(table.astype(dtype), vocab_axis, width)
        chunks = padded.reshape(chunked_shape).swapaxes(0, vocab_axis)
        hidden_f32 = hidden.astype(jnp.float32)  # so that its gradient is summed in float32

        def score(_: None, chunk: Any) -> tuple[None, tuple[Array, Array]]:
            shard, ids = chunk
            logits = logits_of(hidden_f32.astype(dtype), gather_along("embed", shard, 1 - vocab_axis))
            # Use a masked sum and not a gather, whose gradient would be a slow scatter.
            target_logits = jnp.where((targets[..., None] == ids) & (ids < end), logits, 0).sum(axis=-1)
            return None, (jax.nn.logsumexp(jnp.where(ids < end, logits, _MASKED), axis=-1), target_logits)

        ids = first + jnp.arange(len(chunks) * width).reshape(-1, width)
        sums, target_logits = jax.lax.scan(jax.checkpoint(score, prevent_cse=False), None, (chunks, ids))[1]
        return jax.nn.logsumexp(sums, axis=0, keepdims=True), target_logits.sum(axis=0, keepdims=True)

    tokens, by_shard = ("batch", "length"), ("vocab", "batch", "length")
    score_shards = per_device(on_device, [tokens, axes, tokens], [by_shard, by_shard])
    sums, target_logits = score_shards(hidden, table, targets)
    log_z = jax.nn.logsumexp(sums, axis=0)
    return TokenScores(target_logits.sum(axis=0) - log_z, log_z)
