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
    """Each is [batch, time], float32."""

    log_likelihoods: Array
    log_z: Array  # the log-sum-exp of the logits


def score_tokens(
    hidden: Array, table: Array, targets: Array, vocab_size: int, axes: Axes = ("vocab", "embed")
) -> TokenScores:
    """hidden: [batch, time, dim]. targets: [batch, time].

    The table's `axes` are "vocab" and "embed" in either order, which spares transposing it and its gradient.
    """
    along = axes.index("vocab")

    def logits_of(hidden: Array, matrix: Array) -> Array:
        if along == 1:
            return product(hidden, matrix, jnp.float32)
        return jnp.einsum("btd,vd->btv", hidden, matrix, preferred_element_type=jnp.float32)

    def on_device(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array]:
        held, dtype = table.shape[along], hidden.dtype
        width = vocabulary_chunk(held, hidden.shape[-1])
        first = held * jax.lax.axis_index(mesh_axes("vocab")) if mesh_axes("vocab") else 0
        end = jnp.minimum(first + held, vocab_size)
        cut = (*table.shape[:along], -1, width, *table.shape[along + 1 :])
        chunks = pad_to_multiple(table.astype(dtype), along, width).reshape(cut).swapaxes(0, along)
        hidden_f32 = hidden.astype(jnp.float32)  # so that its gradient is summed in float32

        def score(_: None, chunk: Any) -> tuple[None, tuple[Array, Array]]:
            shard, ids = chunk
            logits = logits_of(hidden_f32.astype(dtype), gather_along("embed", shard, 1 - along))
            # A masked sum and not a gather, whose gradient would be a slow scatter.
            of_target = jnp.where((targets[..., None] == ids) & (ids < end), logits, 0).sum(axis=-1)
            return None, (jax.nn.logsumexp(jnp.where(ids < end, logits, _MASKED), axis=-1), of_target)

        ids = first + jnp.arange(len(chunks) * width).reshape(-1, width)
        sums, of_target = jax.lax.scan(jax.checkpoint(score, prevent_cse=False), None, (chunks, ids))[1]
        return jax.nn.logsumexp(sums, axis=0, keepdims=True), of_target.sum(axis=0, keepdims=True)

    tokens, by_shard = ("batch", "length"), ("vocab", "batch", "length")
    sums, of_target = per_device(on_device, [tokens, axes, tokens], [by_shard, by_shard])(
        hidden, table, targets
    )
    log_z = jax.nn.logsumexp(sums, axis=0)
    return TokenScores(of_target.sum(axis=0) - log_z, log_z)
