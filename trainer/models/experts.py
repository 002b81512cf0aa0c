"""The mixture-of-experts feed-forward block."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.kernels.grouped_matmul import Tiles
from trainer.models.context import LayerContext, LayerSetup
from trainer.models.dispatch import (
    combine,
    exceeds_capacity,
    permute_with_gates,
    sort_by_expert,
    tiles_of,
)
from trainer.models.exchange import Exchange, dispatched
from trainer.models.layers import ACTIVATIONS, FeedForward, weight
from trainer.models.routing import RouterTotals, route
from trainer.models.transport import Arrays, choose_transport
from trainer.sharding import (
    Axes,
    devices_along,
    gather_along,
    gather_stream,
    gather_weight,
    mesh_axes,
    per_device,
    stream_axes,
    sum_to_stream,
)
from trainer.spec.parallelism.experts import expert_buffer, expert_capacity
from trainer.spec.recipe.model import Activation

_ROUTER_AXES = ("embed", None)
_UP_AXES = ("experts", "expert_embed", "ffn")
_DOWN_AXES = ("experts", "ffn", "expert_embed")
_TOKENS = ("batch", "length", None)


class MixtureOfExperts(nnx.Module):
    """A router, `model.experts` feed-forward blocks, and any shared experts."""

    def __init__(self, setup: LayerSetup) -> None:
        model = setup.model
        if not model.experts:
            raise ValueError("a mixture of experts needs model.experts in the recipe")
        self.model, self.count, self.multiply = model, model.experts, setup.kernels.grouped_matmul
        self.router = weight(setup, (model.dim, model.experts), _ROUTER_AXES)
        self.gate = weight(setup, (model.experts, model.dim, model.ffn_dim), _UP_AXES)
        self.up = weight(setup, (model.experts, model.dim, model.ffn_dim), _UP_AXES)
        self.down = weight(setup, (model.experts, model.ffn_dim, model.dim), _DOWN_AXES, setup.output_std)
        if model.shared_experts:
            self.shared = FeedForward(setup, model.shared_experts * model.ffn_dim)

    def __call__(self, x: Array, context: LayerContext) -> Array:
        """`x` and the result are `[batch, time, dim]`. The router's losses and loads are counted as usual."""
        result, totals = self.mix(x, context.is_real)
        context.add_router(totals)
        return result

    def mix(self, x: Array, is_real: Array) -> tuple[Array, RouterTotals]:
        """Route `x`, [batch, time, dim], through the experts. Padding goes to no routed expert."""
        model, stream = self.model, stream_axes(x.shape[1])
        logits = dispatched(per_device(_router_logits, [stream, _ROUTER_AXES], stream)(x, self.router[...]))
        choices, totals = route(logits, is_real, model.experts_per_token, model.normalize_gates)
        weights = (matrices[...].astype(x.dtype) for matrices in (self.gate, self.up, self.down))
        result, dropped = per_device(
            functools.partial(self._on_device, stream),
            [stream] * 3 + [_UP_AXES, _UP_AXES, _DOWN_AXES],
            [stream, _TOKENS],
        )(x, *choices, *weights)
        result = checkpoint_name(result, "down")
        if model.shared_experts:
            result += self.shared(x)
        return result, totals._replace(dropped=dropped.sum())

    def _on_device(self, stream: Axes, x: Array, experts: Array, gates: Array, *shards: Array) -> Arrays:
        """Return this device's part of the result, and which choices were dropped."""
        weights = tuple(
            gather_along("expert_embed", shard, dimension)
            for shard, dimension in zip(shards, (1, 1, 2), strict=True)
        )
        x, experts, gates = (gather_stream(array, stream) for array in (x, experts, gates))
        tokens, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, experts, gates))
        dropped = jnp.zeros(chosen.shape, bool)
        if capacity := expert_capacity(self.model, len(tokens)):
            dropped = exceeds_capacity(chosen, self.count, capacity)
            chosen = jnp.where(dropped, self.count, chosen)

        buffer, names = expert_buffer(self.model, len(tokens), devices_along("experts")), mesh_axes("experts")
        # Rows that will travel are packed. The exchange puts them on their tiles.
        layout = (1, chosen.size) if names else (buffer.tile, buffer.rows)
        row_map, loads = dispatched(sort_by_expert(chosen, self.count, *layout))
        if names:
            exchange = Exchange(self._compute, buffer, choose_transport(self.model), names)
            result = exchange((tokens, gates), row_map, loads, weights)
        else:
            rows = dispatched(permute_with_gates(tokens, gates, row_map))
            result = combine(self._compute(rows, weights, tiles_of(loads, *layout)), row_map)
        return sum_to_stream(result.reshape(x.shape), stream), dropped.reshape(experts.shape)

    def _compute(self, rows: Arrays, weights: Arrays, tiles: Tiles) -> Array:
        x, gates = rows
        gate = checkpoint_name(self.multiply(x, weights[0], tiles), "gate")
        up = checkpoint_name(self.multiply(x, weights[1], tiles), "up")
        return self.multiply(_hidden(self.model.activation, gate, up, gates), weights[2], tiles)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _hidden(activation: Activation, gate: Array, up: Array, gates: Array) -> Array:
    """With the router's gates applied here, no gradient needs the down product, or its journey back."""
    return (ACTIVATIONS[activation](gate) * up * gates[:, None]).astype(up.dtype)


# The backward pass starts from the inputs, so that no float32 intermediate is kept.
_hidden.defvjp(
    lambda activation, *inputs: (_hidden.fun(activation, *inputs), inputs),
    lambda activation, inputs, d: jax.vjp(functools.partial(_hidden.fun, activation), *inputs)[1](d),
)


def _router_logits(x: Array, shard: Array) -> Array:
    # A TPU would round a float32 product's operands to bfloat16, and so change close choices.
    matrix = gather_weight(shard, _ROUTER_AXES)
    return jnp.matmul(x.astype(jnp.float32), matrix.astype(jnp.float32), precision="highest")
