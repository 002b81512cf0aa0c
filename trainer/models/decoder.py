"""One decoder for every model. It scans over a repeating group of layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax import checkpoint_policies as policies

from trainer.kernels.attention import visible_spans
from trainer.kernels.choice import Kernels
from trainer.models.attention import Attention, attend_with_cache
from trainer.models.context import LayerContext, LayerSetup, Rows
from trainer.models.cross_entropy import TokenScores, score_tokens
from trainer.models.decoder_layer import DecoderLayer, OwnLayer
from trainer.models.embedding import embed_tokens
from trainer.models.layers import Projections, RMSNorm, TokenMixer, weight
from trainer.models.routing import RouterTotals
from trainer.models.stacks import Stack, is_stack, stacks_of
from trainer.runtime.cpu_schedule import is_rescheduled
from trainer.sharding import Axes, constrain, stream_axes
from trainer.spec.parallelism.mesh import padded_vocabulary
from trainer.spec.parallelism.remat import KEPT
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.post_training import Lora
from trainer.spec.recipe.step import StepSpec

DecodingState = dict[str, Any]  # It maps the name of a stack to the state of its token mixer.
# A frozen weight's all-gather stays inside its custom_vjp_call. The grouped matmuls index or pad the experts.
_COPIES_OF_WEIGHTS = ("all_gather", "custom_vjp_call", "gather", "pad")


def _remat_policy(remat: str) -> Callable[..., bool]:
    if remat == "none":  # Keeping what was gathered would keep all the weights whole on every device.
        return lambda primitive, *_, **__: primitive.name not in _COPIES_OF_WEIGHTS
    named = policies.save_only_these_names(*KEPT[remat])
    if remat == "dots":  # The products in a user's layer have no names.
        return policies.save_from_both_policies(policies.dots_with_no_batch_dims_saveable, named)
    return named


class Variant(NamedTuple):
    """The parts that a task adds to a model or leaves out."""

    lora: Lora | None = None
    has_head: bool = False  # a linear head that gives each token a reward or a value
    generates: bool = True  # A model that does not generate has no unembedding.

    @classmethod
    def of(cls, spec: StepSpec) -> "Variant":
        return cls(spec.lora, spec.traits.has_head, spec.traits.generates)


PLAIN, SCORER = Variant(), Variant(has_head=True, generates=False)


class Decoder(nnx.Module):
    def __init__(
        self,
        settings: Model,
        vocab_size: int,
        kernels: Kernels,
        dtype: Any,
        key: Array,
        variant: Variant = PLAIN,
        own_layer: OwnLayer | None = None,
    ) -> None:
        self.settings, self.vocab_size, self.dtype, self.own_layer = settings, vocab_size, dtype, own_layer
        self.attention: Callable[..., Array] = functools.partial(attend_with_cache, kernels.attention)
        stacks, self.repeats = stacks_of(settings)
        self.stacks = nnx.static(tuple(stacks))
        setup = LayerSetup(settings, nnx.Rngs(params=key), kernels)
        padded_vocab = padded_vocabulary(vocab_size)

        def build_layer(model: Model, key: Array) -> nnx.Module:
            layer_setup = LayerSetup(model, nnx.Rngs(params=key), kernels)
            layer = own_layer.make(layer_setup) if own_layer and model.layer else DecoderLayer(layer_setup)
            for _, part in list(nnx.iter_modules(layer)):
                if variant.lora and isinstance(part, Projections):
                    part.add_adapters(variant.lora, layer_setup)
            return layer

        self.embedding = weight(setup, (padded_vocab, settings.dim), ("vocab", "embed"))
        keys = jax.random.split(setup.rngs.params(), settings.layers)
        for stack in stacks:
            build_layers = nnx.vmap(functools.partial(build_layer, stack.model))
            setattr(self, stack.name, build_layers(keys[jnp.array(stack.numbers)]))
        self.final_norm = RMSNorm(setup)
        if variant.generates and not settings.tied_embeddings:
            self.unembedding = weight(setup, (settings.dim, padded_vocab), ("embed", "vocab"))
        if variant.has_head:
            self.head = weight(setup, (settings.dim,), (None,), 0)

    def __call__(self, tokens: Array, segments: Array, positions: Array) -> tuple[Array, RouterTotals | None]:
        """Return the last hidden states and each layer's router totals. Each argument is [batch, time]."""
        hidden, _, routers = self.run(tokens, self.packed_rows(segments, positions))
        return hidden, routers

    def packed_rows(self, segments: Array, positions: Array) -> Rows:
        """Describe rows that start in this pass, in which each token sees only its own document."""
        spans = {
            window: constrain(visible_spans(segments, window), "batch", "length")
            for window in self.settings.windows
        }
        return Rows(positions, segments > 0, spans)

    def empty_state(self, stack: Stack, layers: int, rows: int, length: int) -> Any:
        """Return a stack's decoding state. A user's layer without a token mixer gets attention's KV cache."""
        modules = (module for _, module in nnx.iter_modules(getattr(self, stack.name)))
        mixer = next((type(module) for module in modules if isinstance(module, TokenMixer)), Attention)
        return mixer.empty_state(stack.model, layers, rows, length, self.dtype)

    def embed(self, tokens: Array) -> Array:
        rows = embed_tokens(self.embedding[...].astype(self.dtype), tokens)
        if self.settings.scale_embeddings:
            return (rows.astype(jnp.float32) * self.settings.dim**0.5).astype(self.dtype)
        return rows

    def run(
        self, tokens: Array, rows: Rows, state: DecodingState | None = None
    ) -> tuple[Array, DecodingState, RouterTotals | None]:
        """Return the last hidden states, the new decoding state, and the totals of each layer's router."""
        tokens, positions, is_real = (
            constrain(array, "batch", "length") for array in (tokens, rows.positions, rows.is_real)
        )
        rows = rows._replace(positions=positions, is_real=is_real)

        def run_group(carried: tuple[Array, DecodingState], group: dict[str, Any]) -> Any:
            x, state = carried[0], dict(carried[1])
            routers = []
            for stack in self.stacks:
                (x, state[stack.name]), totals = jax.lax.scan(
                    self._scanned_layer(stack, rows), (x, state[stack.name]), group[stack.name]
                )
                routers.append(totals)
            return (x, state), _concatenated(routers)

        layers = {
            stack.name: (nnx.state(getattr(self, stack.name)), jnp.arange(len(stack.numbers)))
            for stack in self.stacks
        }
        carried = self.embed(tokens), state or dict.fromkeys(layers)
        if self.repeats == 1:
            (x, state), routers = run_group(carried, layers)
        else:
            groups = jax.tree.map(lambda array: array.reshape(self.repeats, -1, *array.shape[1:]), layers)
            (x, state), routers = jax.lax.scan(run_group, carried, groups)
            routers = jax.tree.map(lambda totals: totals.reshape(-1, *totals.shape[2:]), routers)
        return self.final_norm(x), state, routers

    def run_layer(self, layer: Any, x: Array, context: LayerContext) -> Array:
        if self.own_layer and context.model.layer:
            return self.own_layer.apply(layer, x, context)
        return layer(x, context)

    def _scanned_layer(self, stack: Stack, rows: Rows) -> Any:
        structure = nnx.graphdef(getattr(self, stack.name))

        def body(carried: tuple[Array, Any], layer: tuple[Any, Array]) -> Any:
            (x, state), (weights, index) = carried, layer
            number = jnp.array(stack.numbers)[index]
            context = LayerContext(stack.model, number, rows, self.attention, state, index)
            x = self.run_layer(nnx.merge(structure, weights), x, context)
            return (constrain(x, *stream_axes(x.shape[1])), context.state), context.routers

        # XLA inlines a scan of one layer, so on CPUs the loops of its experts would race with their repeats.
        is_alone = len(stack.numbers) == 1 and is_rescheduled(jax.sharding.get_abstract_mesh())
        remat = "none" if is_alone and stack.model.experts else self.settings.remat
        return jax.checkpoint(body, policy=_remat_policy(remat), prevent_cse=False)

    def score_tokens(self, hidden: Array, targets: Array) -> TokenScores:
        table = self.embedding if self.settings.tied_embeddings else self.unembedding
        return score_tokens(hidden, table[...], targets, self.vocab_size, table.axes, self.settings.remat)

    def logits(self, hidden: Array) -> Array:
        """Map [..., dim] to float32 [..., padded vocabulary]. This is not chunked, so pass few tokens."""
        table = self.embedding[...] if self.settings.tied_embeddings else self.unembedding[...].T
        table = table.astype(hidden.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)
        return jnp.where(jnp.arange(len(table)) < self.vocab_size, logits, -jnp.inf)

    def scores(self, hidden: Array) -> Array:
        """Apply the head, giving float32 [batch, time]."""
        return (hidden.astype(jnp.float32) * self.head[...]).sum(axis=-1)


def _concatenated(by_stack: Iterable[RouterTotals | None]) -> RouterTotals | None:
    totals = [stacked for stacked in by_stack if stacked is not None]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *totals) if totals else None


def weight_axes(model: Decoder) -> dict[str, Any]:
    """Return each weight's logical axes, nested like the weights. A weight that names none is replicated."""

    def axes(path: tuple[Any, ...], param: Any) -> Axes:
        if not is_stack(path[0]):
            return param.axes
        return "layers", *getattr(param, "axes", [None] * (len(param.shape) - 1))

    flat = {path: axes(path, param) for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    return nnx.traversals.unflatten_mapping(flat)
