"""One decoder for every model. Its layers are scanned, so compile time does not grow with depth."""

from typing import Any

import jax
from flax import nnx
from jax import Array
from jax import checkpoint_policies as policies

from trainer.kernels.attention import visible_spans
from trainer.kernels.choice import Kernels
from trainer.kernels.flash import ATTENDED
from trainer.models.exchange import PRODUCT
from trainer.models.experts import MixtureOfExperts
from trainer.models.layers import INIT_STD, Attention, RMSNorm, SwiGLU, weight
from trainer.models.likelihood import log_likelihoods
from trainer.models.routing import RouterTotals
from trainer.sharding import Axes, constrain
from trainer.spec.layout import padded_vocabulary
from trainer.spec.recipe import Model

_SAVED_BY_REMAT = {
    "dots": policies.save_from_both_policies(
        policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(ATTENDED, PRODUCT)
    ),
    "attention": policies.save_only_these_names(ATTENDED),
    "full": policies.nothing_saveable,
}


class Layer(nnx.Module):
    def __init__(self, sizes: Model, kernels: Kernels, rngs: nnx.Rngs) -> None:
        # Keeps the residual stream's variance at the start independent of depth.
        output_std = INIT_STD / (2 * sizes.layers) ** 0.5
        self.is_parallel = sizes.parallel_block
        self.attention_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.attention = Attention(sizes, kernels.attention, output_std, rngs)
        if not self.is_parallel:
            self.feed_forward_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.feed_forward = (
            MixtureOfExperts(sizes, kernels.grouped_matmul, output_std, rngs)
            if sizes.experts
            else SwiGLU(sizes.dim, sizes.ffn_dim, output_std, rngs)
        )

    def __call__(
        self, x: Array, spans: Array, positions: Array, is_real: Array
    ) -> tuple[Array, RouterTotals | None]:
        normed = self.attention_norm(x)
        x = x + self.attention(normed, spans, positions)
        if not self.is_parallel:
            normed = self.feed_forward_norm(x)
        if isinstance(self.feed_forward, SwiGLU):
            return x + self.feed_forward(normed), None
        mixed, totals = self.feed_forward(normed, is_real)
        return x + mixed, totals


class Decoder(nnx.Module):
    def __init__(self, sizes: Model, vocab_size: int, kernels: Kernels, dtype: Any, key: Array) -> None:
        self.sizes, self.vocab_size, self.dtype = sizes, vocab_size, dtype
        padded_vocab = padded_vocabulary(vocab_size)
        rngs = nnx.Rngs(params=key)
        self.embedding = weight(rngs, (padded_vocab, sizes.dim), ("vocab", "embed"))
        self.layers = nnx.vmap(lambda layer_key: Layer(sizes, kernels, nnx.Rngs(params=layer_key)))(
            jax.random.split(rngs.params(), sizes.layers)
        )
        self.final_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        if not sizes.tied_embeddings:
            self.unembedding = weight(rngs, (sizes.dim, padded_vocab), ("embed", "vocab"))

    def __call__(self, tokens: Array, segments: Array, positions: Array) -> tuple[Array, RouterTotals | None]:
        """Each argument is [batch, time]. Returns the last hidden states, and each layer's router totals."""
        spans = visible_spans(segments, self.sizes.sliding_window)
        tokens, spans, positions, is_real = (
            constrain(array, "batch", "length") for array in (tokens, spans, positions, segments > 0)
        )
        # Looked up in float32, so that a frequent token's gradient is summed in float32 too.
        x = constrain(self.embedding[...], "vocab", None)[tokens].astype(self.dtype)
        structure, stacked = nnx.split(self.layers)

        def apply_layer(x: Array, weights: Any) -> tuple[Array, RouterTotals | None]:
            return nnx.merge(structure, weights)(x, spans, positions, is_real)

        body: Any = apply_layer
        if self.sizes.remat != "none":
            body = jax.checkpoint(apply_layer, policy=_SAVED_BY_REMAT[self.sizes.remat], prevent_cse=False)
        x, routers = jax.lax.scan(body, constrain(x, "batch", "length", None), stacked)
        return self.final_norm(x), routers

    def log_likelihoods(self, hidden: Array, targets: Array) -> Array:
        """Of each target after its hidden state: [batch, time], float32."""
        table = self.embedding[...] if self.sizes.tied_embeddings else self.unembedding[...].T
        return log_likelihoods(hidden, table, targets, self.vocab_size)


def weight_axes(model: Decoder) -> dict[str, Any]:
    """Each weight's logical axes, nested as the weights are."""

    def axes(path: tuple[Any, ...], param: Any) -> Axes:
        return ("layers", *param.axes) if path[0] == "layers" else param.axes

    flat = {path: axes(path, param) for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    return nnx.traversals.unflatten_mapping(flat)
