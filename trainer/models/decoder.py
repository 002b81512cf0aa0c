"""One decoder for every model. Its layers are scanned, so compile time does not grow with depth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax import checkpoint_policies as policies

from trainer.kernels.attention import attend, visible_spans
from trainer.kernels.choice import Kernels
from trainer.kernels.flash import ATTENDED
from trainer.models.cross_entropy import log_likelihoods
from trainer.models.exchange import PRODUCT
from trainer.models.experts import MixtureOfExperts
from trainer.models.layers import INIT_STD, Attention, Projections, RMSNorm, SwiGLU, weight
from trainer.models.routing import RouterTotals
from trainer.sharding import Axes, constrain
from trainer.spec.parallelism.mesh import padded_vocabulary
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.post_training import Lora
from trainer.spec.recipe.step import StepSpec

_SAVED_BY_REMAT = {
    "dots": policies.save_from_both_policies(
        policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(ATTENDED, PRODUCT)
    ),
    "attention": policies.save_only_these_names(ATTENDED),
    "full": policies.nothing_saveable,
}

# (memory, the layer's number, queries, keys, values) -> (what the queries attend to, memory)
Attend = Callable[[Any, Array, Array, Array, Array], tuple[Array, Any]]


class Variant(NamedTuple):
    """What a task adds to a model, or does without."""

    lora: Lora | None = None
    has_head: bool = False  # which gives each token a number: a reward, or a value
    generates: bool = True

    @classmethod
    def of(cls, spec: StepSpec) -> "Variant":
        return cls(spec.lora, spec.traits.has_head, spec.traits.generates)


PLAIN, SCORER = Variant(), Variant(has_head=True, generates=False)


class Layer(nnx.Module):
    def __init__(self, sizes: Model, kernels: Kernels, lora: Lora | None, rngs: nnx.Rngs) -> None:
        # Keeps the residual stream's variance at the start independent of depth.
        output_std = INIT_STD / (2 * sizes.layers) ** 0.5
        self.is_parallel = sizes.parallel_block
        self.attention_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.attention = Attention(sizes, output_std, rngs)
        if not self.is_parallel:
            self.feed_forward_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        self.feed_forward = (
            MixtureOfExperts(sizes, kernels.grouped_matmul, output_std, rngs)
            if sizes.experts
            else SwiGLU(sizes.dim, sizes.ffn_dim, output_std, rngs)
        )
        for part in (self.attention, getattr(self.feed_forward, "shared", self.feed_forward)):
            if lora and isinstance(part, Projections):
                part.add_adapters(lora, rngs)

    def __call__(
        self, x: Array, positions: Array, is_real: Array, attend: Callable[..., tuple[Array, Any]]
    ) -> tuple[tuple[Array, Any], RouterTotals | None]:
        normed = self.attention_norm(x)
        attended, memory = attend(*self.attention.to_heads(normed, positions))
        x = x + self.attention.from_heads(attended)
        if not self.is_parallel:
            normed = self.feed_forward_norm(x)
        if isinstance(self.feed_forward, SwiGLU):
            return (x + self.feed_forward(normed), memory), None
        mixed, totals = self.feed_forward(normed, is_real)
        return (x + mixed, memory), totals


class Decoder(nnx.Module):
    def __init__(
        self,
        sizes: Model,
        vocab_size: int,
        kernels: Kernels,
        dtype: Any,
        key: Array,
        variant: Variant = PLAIN,
    ) -> None:
        self.sizes, self.vocab_size, self.dtype, self.kernel = sizes, vocab_size, dtype, kernels.attention
        padded_vocab = padded_vocabulary(vocab_size)
        rngs = nnx.Rngs(params=key)
        self.embedding = weight(rngs, (padded_vocab, sizes.dim), ("vocab", "embed"))
        self.layers = nnx.vmap(lambda own: Layer(sizes, kernels, variant.lora, nnx.Rngs(params=own)))(
            jax.random.split(rngs.params(), sizes.layers)
        )
        self.final_norm = RMSNorm(sizes.dim, sizes.norm_epsilon)
        if variant.generates and not sizes.tied_embeddings:
            self.unembedding = weight(rngs, (sizes.dim, padded_vocab), ("embed", "vocab"))
        if variant.has_head:
            self.head = nnx.Param(jnp.zeros(sizes.dim), axes=(None,))

    def __call__(self, tokens: Array, segments: Array, positions: Array) -> tuple[Array, RouterTotals | None]:
        """Each argument is [batch, time]. Returns the last hidden states, and each layer's router totals."""
        within_rows = self.attention_within(segments)
        hidden, _, routers = self.run(
            tokens, positions, segments > 0, lambda memory, _, *heads: (within_rows(*heads), memory)
        )
        return hidden, routers

    def attention_within(self, segments: Array) -> Callable[[Array, Array, Array], Array]:
        spans = constrain(visible_spans(segments, self.sizes.sliding_window), "batch", "length")
        return lambda q, k, v: attend(self.kernel, q, k, v, spans)

    def embed(self, tokens: Array) -> Array:
        # Looked up in float32, so that a frequent token's gradient is summed in float32 too.
        return constrain(self.embedding[...], "vocab", None)[tokens].astype(self.dtype)

    def run(
        self, tokens: Array, positions: Array, is_real: Array, attend: Attend, memory: Any = None
    ) -> tuple[Array, Any, RouterTotals | None]:
        tokens, positions, is_real = (
            constrain(each, "batch", "length") for each in (tokens, positions, is_real)
        )
        x = self.embed(tokens)
        structure, stacked = nnx.split(self.layers)

        def apply_layer(carried: tuple[Array, Any], layer: tuple[Any, Array]) -> Any:
            (x, memory), (weights, number) = carried, layer
            return nnx.merge(structure, weights)(
                x, positions, is_real, functools.partial(attend, memory, number)
            )

        body: Any = apply_layer
        if self.sizes.remat != "none":
            body = jax.checkpoint(apply_layer, policy=_SAVED_BY_REMAT[self.sizes.remat], prevent_cse=False)
        (x, memory), routers = jax.lax.scan(
            body, (constrain(x, "batch", "length", None), memory), (stacked, jnp.arange(self.sizes.layers))
        )
        return self.final_norm(x), memory, routers

    def log_likelihoods(self, hidden: Array, targets: Array) -> Array:
        """Of each target after its hidden state: [batch, time], float32."""
        table = self.embedding if self.sizes.tied_embeddings else self.unembedding
        return log_likelihoods(hidden, table[...], targets, self.vocab_size, table.axes)

    def logits(self, hidden: Array) -> Array:
        """Whole, and so only for a few tokens: [..., dim] -> [..., padded vocabulary], float32."""
        table = self.embedding[...] if self.sizes.tied_embeddings else self.unembedding[...].T
        table = table.astype(hidden.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)
        return jnp.where(jnp.arange(len(table)) < self.vocab_size, logits, -jnp.inf)

    def scores(self, hidden: Array) -> Array:
        """The head's: [batch, time], float32."""
        return (hidden.astype(jnp.float32) * self.head[...]).sum(axis=-1)


def weight_axes(model: Decoder) -> dict[str, Any]:
    """Each weight's logical axes, nested as the weights are."""

    def axes(path: tuple[Any, ...], param: Any) -> Axes:
        return ("layers", *param.axes) if path[0] == "layers" else param.axes

    flat = {path: axes(path, param) for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    return nnx.traversals.unflatten_mapping(flat)
