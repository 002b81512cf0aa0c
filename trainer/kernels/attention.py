"""The one interface through which the decoder attends."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class AttentionKernel:
    """Causal attention within packed documents: `attend(q, k, v, segments)`.

    q and the result: [batch, time, heads, dim]. k, v: [batch, time, kv_heads, dim], where key head i
    serves the i-th run of heads / kv_heads query heads. segments: [batch, time].
    """

    name: str
    attend: Callable[[Array, Array, Array, Array], Array]


def reference_attention(q: Array, k: Array, v: Array, segments: Array) -> Array:
    batch, time, _, dim = q.shape
    grouped = q.reshape(batch, time, k.shape[2], -1, dim)
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k, preferred_element_type=jnp.float32) * dim**-0.5
    # Padding is segment 0 and sees itself, so no row is fully masked.
    visible = jnp.tril(segments[:, :, None] == segments[:, None, :])
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return jnp.einsum("bkgts,bskd->btkgd", weights.astype(v.dtype), v).reshape(q.shape)


REFERENCE = AttentionKernel("reference", reference_attention)

# By the recipe's `model.attention`.
KERNELS = {"auto": REFERENCE, "reference": REFERENCE}
