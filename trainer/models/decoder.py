"""One decoder for every model. Its layers are scanned, so compile time does not grow with depth.

A layer's window and RoPE are selected by its traced index, so that local and global layers share one scan.
"""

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
from trainer.models.context import Attend, LayerContext, LayerSetup
from trainer.models.cross_entropy import TokenScores, score_tokens
from trainer.models.decoder_layer import BUILT_IN, LayerKind
from trainer.models.exchange import PRODUCT
from trainer.models.layers import Projections, RMSNorm, weight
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


class Variant(NamedTuple):
    """What a task adds to a model, or does without."""

    lora: Lora | None = None
    has_head: bool = False  # which gives each token a number: a reward, or a value
    generates: bool = True

    @classmethod
    def of(cls, spec: StepSpec) -> "Variant":
        return cls(spec.lora, spec.traits.has_head, spec.traits.generates)


PLAIN, SCORER = Variant(), Variant(has_head=True, generates=False)


class Decoder(nnx.Module):
    def __init__(
        self,
        sizes: Model,
        vocab_size: int,
        kernels: Kernels,
        dtype: Any,
        key: Array,
        variant: Variant = PLAIN,
        kind: LayerKind = BUILT_IN,
    ) -> None:
        self.sizes, self.vocab_size, self.dtype, self.kernel = sizes, vocab_size, dtype, kernels.attention
        self.kind, padded_vocab = kind, padded_vocabulary(vocab_size)
        setup = LayerSetup(sizes, nnx.Rngs(params=key), kernels)

        def make_layer(key: Array) -> nnx.Module:
            layer = kind.make(own := LayerSetup(sizes, nnx.Rngs(params=key), kernels))
            for _, part in list(nnx.iter_modules(layer)):
                if variant.lora and isinstance(part, Projections):
                    part.add_adapters(variant.lora, own)
            return layer

        self.embedding = weight(setup, (padded_vocab, sizes.dim), ("vocab", "embed"))
        self.layers = nnx.vmap(make_layer)(jax.random.split(setup.rngs.params(), sizes.layers))
        self.final_norm = RMSNorm(setup)
        if variant.generates and not sizes.tied_embeddings:
            self.unembedding = weight(setup, (sizes.dim, padded_vocab), ("embed", "vocab"))
        if variant.has_head:
            self.head = weight(setup, (sizes.dim,), (None,), 0)

    def __call__(self, tokens: Array, segments: Array, positions: Array) -> tuple[Array, RouterTotals | None]:
        """Each argument is [batch, time]. Returns the last hidden states, and each layer's router totals."""
        hidden, _, routers = self.run(tokens, positions, segments > 0, self.attention_within(segments))
        return hidden, routers

    def attention_within(self, segments: Array) -> Attend:
        return self.attention_over(
            lambda window: constrain(visible_spans(segments, window), "batch", "length")
        )

    def attention_over(self, spans_within: Callable[[int | None], Array]) -> Attend:
        """By the model's kernel, and with no KV cache."""
        spans_of = spans_by_layer(self.sizes, spans_within)
        return lambda cache, layer, q, k, v: (attend(self.kernel, q, k, v, spans_of(layer)), cache)

    def embed(self, tokens: Array) -> Array:
        # Looked up in float32, so that a frequent token's gradient is summed in float32 too.
        rows = constrain(self.embedding[...], "vocab", None)[tokens]
        return (rows * self.sizes.dim**0.5 if self.sizes.scale_embeddings else rows).astype(self.dtype)

    def run(
        self, tokens: Array, positions: Array, is_real: Array, attend: Attend, cache: Any = None
    ) -> tuple[Array, Any, RouterTotals | None]:
        tokens, positions, is_real = (
            constrain(each, "batch", "length") for each in (tokens, positions, is_real)
        )
        x = self.embed(tokens)
        structure, stacked = nnx.split(self.layers)

        def apply_layer(carried: tuple[Array, Any], layer: tuple[Any, Array]) -> Any:
            (x, cache), (weights, number) = carried, layer
            context = LayerContext(self.sizes, number, positions, is_real, attend, cache)
            x = self.kind.apply(nnx.merge(structure, weights), x, context)
            return (x, context.cache), context.routers

        body: Any = apply_layer
        if self.sizes.remat != "none":
            body = jax.checkpoint(apply_layer, policy=_SAVED_BY_REMAT[self.sizes.remat], prevent_cse=False)
        (x, cache), routers = jax.lax.scan(
            body, (constrain(x, "batch", "length", None), cache), (stacked, jnp.arange(self.sizes.layers))
        )
        return self.final_norm(x), cache, routers

    def score_tokens(self, hidden: Array, targets: Array) -> TokenScores:
        """Each target, after its hidden state."""
        table = self.embedding if self.sizes.tied_embeddings else self.unembedding
        return score_tokens(hidden, table[...], targets, self.vocab_size, table.axes)

    def logits(self, hidden: Array) -> Array:
        """Whole, and so only for a few tokens: [..., dim] -> [..., padded vocabulary], float32."""
        table = self.embedding[...] if self.sizes.tied_embeddings else self.unembedding[...].T
        table = table.astype(hidden.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)
        return jnp.where(jnp.arange(len(table)) < self.vocab_size, logits, -jnp.inf)

    def scores(self, hidden: Array) -> Array:
        """The head's: [batch, time], float32."""
        return (hidden.astype(jnp.float32) * self.head[...]).sum(axis=-1)


def spans_by_layer(sizes: Model, spans_within: Callable[[int | None], Array]) -> Callable[[Array], Array]:
    """From spans by the window to spans by the layer. They are data, so one scan serves all layers."""
    local = spans_within(sizes.sliding_window)
    if not sizes.global_every:
        return lambda layer: local
    whole = spans_within(None)
    return lambda layer: jnp.where(sizes.is_global(layer), whole, local)


def weight_axes(model: Decoder) -> dict[str, Any]:
    """Each weight's logical axes, nested as the weights are. One that names none is replicated."""

    def axes(path: tuple[Any, ...], param: Any) -> Axes:
        if path[0] != "layers":
            return param.axes
        return "layers", *getattr(param, "axes", [None] * (len(param.shape) - 1))

    flat = {path: axes(path, param) for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    return nnx.traversals.unflatten_mapping(flat)
