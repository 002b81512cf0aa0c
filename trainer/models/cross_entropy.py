"""Cross-entropy, chunked over the vocabulary.

Chunking the vocabulary, and not the tokens, means that each chunk of the matrix is gathered when needed,
and its gradient is scattered at once. So the matrix is never whole on a device. The backward pass needs the
logits' exponentials, which remat either keeps in the activations' type or computes again chunk by chunk.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.kernels.lowering import pad_to_multiple
from trainer.models.layers import product
from trainer.sharding import Axes, first_along, gather_stream, gather_weight, per_device, stream_axes
from trainer.spec.parallelism.mesh import vocabulary_chunk
from trainer.spec.parallelism.remat import keeps_logits

_MASKED = -1e30  # finite, because a chunk may be all padding
_SOFTMAX = "softmax"  # the name under which remat can keep what the backward pass needs of the logits


class TokenScores(NamedTuple):
    """Both arrays are [batch, time] and float32."""

    log_likelihoods: Array
    log_z: Array  # the log-sum-exp of the logits


def score_tokens(
    hidden: Array,
    table: Array,
    targets: Array,
    vocab_size: int,
    axes: Axes = ("vocab", "embed"),
    remat: str = "full",
) -> TokenScores:
    """Score `targets`, [batch, time], from `hidden`, [batch, time, dim].

    The table's `axes` are "vocab" and "embed" in either order, which avoids transposing it and its gradient.
    """
    vocab_axis, stream, dtype = axes.index("vocab"), stream_axes(hidden.shape[1]), hidden.dtype

    def logits_of(hidden: Array, matrix: Array) -> Array:
        if vocab_axis == 1:
            return product(hidden, matrix, jnp.float32)
        return jnp.einsum("btd,vd->btv", hidden, matrix, preferred_element_type=jnp.float32)

    def on_device(hidden: Array, table: Array, targets: Array) -> tuple[Array, Array]:
        shard_size = table.shape[vocab_axis]
        width, first = vocabulary_chunk(shard_size, hidden.shape[-1]), first_along("vocab", shard_size)
        end = jnp.minimum(first + shard_size, vocab_size)
        chunked_shape = (*table.shape[:vocab_axis], -1, width, *table.shape[vocab_axis + 1 :])
        chunks = pad_to_multiple(table, vocab_axis, width).reshape(chunked_shape).swapaxes(0, vocab_axis)
        hidden_f32 = gather_stream(hidden, stream).astype(jnp.float32)  # Its gradient is summed in float32.
        kept = [_SOFTMAX] if keeps_logits(remat, targets.size * shard_size * dtype.itemsize) else []

        @functools.partial(
            jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(*kept)
        )
        def score(_: None, chunk: Any) -> tuple[None, tuple[Array, Array]]:
            shard, ids = chunk
            logits = logits_of(hidden_f32.astype(dtype), gather_weight(shard, axes))
            is_target = (targets[..., None] == ids) & (ids < end)
            return None, _score_chunk(jnp.where(ids < end, logits, _MASKED), is_target, dtype)

        ids = first + jnp.arange(len(chunks) * width).reshape(-1, width)
        sums, target_logits = jax.lax.scan(score, None, (chunks, ids))[1]
        return jax.nn.logsumexp(sums, axis=0, keepdims=True), target_logits.sum(axis=0, keepdims=True)

    by_shard = ("vocab", "batch", "length")
    score_shards = per_device(on_device, [stream, axes, ("batch", "length")], [by_shard, by_shard])
    sums, target_logits = score_shards(hidden, table.astype(dtype), targets)
    log_z = jax.nn.logsumexp(sums, axis=0)
    return TokenScores(target_logits.sum(axis=0) - log_z, log_z)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _score_chunk(logits: Array, is_target: Array, dtype: Any) -> tuple[Array, Array]:
    """Return each token's log-sum-exp, and its target's logit or 0."""
    return _score_chunk_forward(logits, is_target, dtype)[0]


def _score_chunk_forward(logits: Array, is_target: Array, dtype: Any) -> tuple[tuple[Array, Array], Any]:
    largest = logits.max(axis=-1)
    exponentials = jnp.exp(logits - largest[..., None])
    total, target_logit = exponentials.sum(axis=-1), jnp.where(is_target, logits, 0).sum(axis=-1)
    # The target's gradient is its probability minus 1, which would cancel most digits of a bfloat16.
    kept = exponentials.astype(dtype), total, jnp.exp(jnp.minimum(target_logit - largest, 0))
    return (largest + jnp.log(total), target_logit), ([checkpoint_name(x, _SOFTMAX) for x in kept], is_target)


def _score_chunk_backward(_: Any, residuals: Any, gradients: tuple[Array, Array]) -> tuple[Any, ...]:
    ((exponentials, total, of_target), is_target), (d_log_sum, d_target) = residuals, gradients
    scale = d_log_sum / total
    return jnp.where(
        is_target, (scale * of_target + d_target)[..., None], scale[..., None] * exponentials
    ), None


_score_chunk.defvjp(_score_chunk_forward, _score_chunk_backward)
