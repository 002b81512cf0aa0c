"""A Llama decoder whose layers are stacked and scanned, so compile time does not grow with depth."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.kernels.attention import AttentionKernel
from trainer.models.layers import INIT_STD, Attention, RMSNorm, SwiGLU, weight
from trainer.sharding import Axes, constrain
from trainer.spec.layout import VOCAB_MULTIPLE
from trainer.spec.recipe import Model

_SAVED_BY_REMAT = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Layer(nnx.Module):
    def __init__(self, sizes: Model, kernel: AttentionKernel, rngs: nnx.Rngs) -> None:
        # Keeps the residual stream's variance at the start independent of depth.
        output_std = INIT_STD / (2 * sizes.layers) ** 0.5
        self.attention_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.attention = Attention(sizes, kernel, output_std, rngs)
        self.feed_forward_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.feed_forward = SwiGLU(sizes.dim, sizes.ffn_dim, output_std, rngs)

    def __call__(self, x: Array, segments: Array, positions: Array) -> Array:
        x = x + self.attention(self.attention_norm(x), segments, positions)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Decoder(nnx.Module):
    def __init__(
        self, sizes: Model, vocab_size: int, kernel: AttentionKernel, dtype: Any, key: Array
    ) -> None:
        self.vocab_size, self.dtype, self.remat = vocab_size, dtype, sizes.remat
        padded_vocab = -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        rngs = nnx.Rngs(params=key)
        self.embedding = weight(rngs, (padded_vocab, sizes.dim), ("vocab", "embed"))
        self.layers = nnx.vmap(lambda layer_key: Layer(sizes, kernel, nnx.Rngs(params=layer_key)))(
            jax.random.split(rngs.params(), sizes.layers)
        )
        self.final_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.unembedding = weight(rngs, (sizes.dim, padded_vocab), ("embed", "vocab"))

    def __call__(self, tokens: Array, segments: Array, positions: Array) -> Array:
        """Each argument is [batch, time]. Returns float32 logits, [batch, time, padded vocabulary]."""
        # Looked up in float32, so that a frequent token's gradient is summed in float32 too.
        x = constrain(self.embedding[...], "vocab", None)[tokens].astype(self.dtype)
        structure, stacked = nnx.split(self.layers)

        def apply_layer(x: Array, weights: Any) -> tuple[Array, None]:
            return nnx.merge(structure, weights)(x, segments, positions), None

        body: Any = apply_layer
        if self.remat != "none":
            body = jax.checkpoint(apply_layer, policy=_SAVED_BY_REMAT[self.remat], prevent_cse=False)
        x, _ = jax.lax.scan(body, constrain(x, "batch", None, None), stacked)
        logits = jnp.matmul(
            self.final_norm(x), self.unembedding[...].astype(self.dtype), preferred_element_type=jnp.float32
        )
        is_real_token = jnp.arange(logits.shape[-1]) < self.vocab_size
        return constrain(jnp.where(is_real_token, logits, -jnp.inf), "batch", None, "vocab")


def weight_axes(model: Decoder) -> dict[str, Any]:
    """Each weight's logical axes, nested as the weights are."""

    def axes(path: tuple[Any, ...], param: Any) -> Axes:
        return ("layers", *param.axes) if path[0] == "layers" else param.axes

    flat = {path: axes(path, param) for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    return nnx.traversals.unflatten_mapping(flat)
