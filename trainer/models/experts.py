"""The mixture-of-experts feed-forward block."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.models.context import LayerContext, LayerSetup
from trainer.models.dispatch import combine, map_to_tiles, permute, positions_in_groups
from trainer.models.exchange import PRODUCT, exchange
from trainer.models.layers import ACTIVATIONS, FeedForward, weight
from trainer.models.routing import Choices, RouterTotals, route
from trainer.sharding import constrain, devices_along, gather_along, per_device
from trainer.spec.parallelism.experts import exchange_sizes, expert_capacity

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
        self.router = weight(setup, (model.dim, model.experts), ("embed", None))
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
        model = self.model
        # A TPU would round a float32 product's operands to bfloat16, and so change close choices.
        logits = jnp.matmul(x.astype(jnp.float32), self.router[...], precision="highest")
        choices, totals = route(
            constrain(logits, *_TOKENS), is_real, model.experts_per_token, model.normalize_gates
        )
        weights = (matrices[...].astype(x.dtype) for matrices in (self.gate, self.up, self.down))
        parts, dropped = per_device(
            self._on_device, [_TOKENS] * 3 + [_UP_AXES, _UP_AXES, _DOWN_AXES], [("ffn", *_TOKENS), _TOKENS]
        )(x, *choices, *weights)
        result = constrain(parts.sum(axis=0, dtype=x.dtype), *_TOKENS)
        if model.shared_experts:
            result += self.shared(x)
        return result, totals._replace(dropped=dropped.sum())

    def _on_device(self, x: Array, experts: Array, gates: Array, *shards: Array) -> tuple[Array, Array]:
        """Return this device's partial sum of the result, and which choices were dropped."""
        weights = tuple(
            gather_along("expert_embed", shard, dimension)
            for shard, dimension in zip(shards, (1, 1, 2), strict=True)
        )
        tokens, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, experts, gates))
        dropped = jnp.zeros(chosen.shape, bool)
        if capacity := expert_capacity(self.model, len(tokens)):
            # Every token's first choice gets a place before any second choice does.
            dropped = (capacity <= positions_in_groups(chosen.T, self.count)[0].T) & (chosen < self.count)
            chosen = jnp.where(dropped, self.count, chosen)
        if (devices := devices_along("experts")) == 1:
            result = self._compute(tokens, chosen, gates, weights)
        else:
            sizes = exchange_sizes(self.model, len(tokens), devices)
            held = self.count // devices
            result = exchange(self._compute, tokens, Choices(chosen, gates), weights, held, sizes)
        return result.reshape(1, *x.shape), dropped.reshape(experts.shape)

    def _compute(self, x: Array, experts: Array, gates: Array | None, weights: tuple[Array, ...]) -> Array:
        gate, up, down = weights
        row_map, tiles = map_to_tiles(experts, len(gate))

        def multiply(rows: Array, matrices: Array) -> Array:
            return checkpoint_name(self.multiply(rows, matrices, tiles), PRODUCT)

        rows = permute(x, row_map)
        hidden = ACTIVATIONS[self.model.activation](multiply(rows, gate)) * multiply(rows, up)
        return combine(multiply(hidden, down), gates, row_map)
