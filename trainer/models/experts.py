"""A feed-forward that is a mixture of experts."""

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

_INWARD = ("experts", "expert_embed", "ffn")
_OUTWARD = ("experts", "ffn", "expert_embed")
_TOKENS = ("batch", "length", None)


class MixtureOfExperts(nnx.Module):
    """A router, `model.experts` feed-forward blocks, and any shared experts."""

    def __init__(self, setup: LayerSetup) -> None:
        sizes = setup.model
        if not sizes.experts:
            raise ValueError("a mixture of experts needs model.experts in the recipe")
        self.sizes, self.count, self.multiply = sizes, sizes.experts, setup.kernels.grouped_matmul
        self.router = weight(setup, (sizes.dim, sizes.experts), ("embed", None))
        self.gate = weight(setup, (sizes.experts, sizes.dim, sizes.ffn_dim), _INWARD)
        self.up = weight(setup, (sizes.experts, sizes.dim, sizes.ffn_dim), _INWARD)
        self.down = weight(setup, (sizes.experts, sizes.ffn_dim, sizes.dim), _OUTWARD, setup.output_std)
        if sizes.shared_experts:
            self.shared = FeedForward(setup, sizes.shared_experts * sizes.ffn_dim)

    def __call__(self, x: Array, context: LayerContext) -> Array:
        """`x` and the result are `[batch, time, dim]`. The router's losses and loads are counted as usual."""
        result, totals = self.mix(x, context.is_real)
        context.add_router(totals)
        return result

    def mix(self, x: Array, is_real: Array) -> tuple[Array, RouterTotals]:
        """x and the result: [batch, time, dim]. Padding goes to no routed expert."""
        sizes = self.sizes
        # A TPU would round a float32 product's operands to bfloat16, and so change close choices.
        logits = jnp.matmul(x.astype(jnp.float32), self.router[...], precision="highest")
        choices, totals = route(
            constrain(logits, *_TOKENS), is_real, sizes.experts_per_token, sizes.normalize_gates
        )
        weights = (matrices[...].astype(x.dtype) for matrices in (self.gate, self.up, self.down))
        parts, dropped = per_device(
            self._on_device, [_TOKENS] * 3 + [_INWARD, _INWARD, _OUTWARD], [("ffn", *_TOKENS), _TOKENS]
        )(x, *choices, *weights)
        result = constrain(parts.sum(axis=0, dtype=x.dtype), *_TOKENS)
        if sizes.shared_experts:
            result += self.shared(x)
        return result, totals._replace(dropped=dropped.sum())

    def _on_device(self, x: Array, experts: Array, gates: Array, *shards: Array) -> tuple[Array, Array]:
        """Returns the part of the result that this device's columns give, and which choices were dropped."""
        weights = tuple(
            gather_along("expert_embed", shard, dimension)
            for shard, dimension in zip(shards, (1, 1, 2), strict=True)
        )
        tokens, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, experts, gates))
        dropped = jnp.zeros(chosen.shape, bool)
        if capacity := expert_capacity(self.sizes, len(tokens)):
            # Every token's first choice queues before any second one.
            dropped = (capacity <= positions_in_groups(chosen.T, self.count)[0].T) & (chosen < self.count)
            chosen = jnp.where(dropped, self.count, chosen)
        if (devices := devices_along("experts")) == 1:
            result = self._compute(tokens, chosen, gates, weights)
        else:
            sizes, held = exchange_sizes(self.sizes, len(tokens), devices), self.count // devices
            result = exchange(self._compute, tokens, Choices(chosen, gates), weights, held, sizes)
        return result.reshape(1, *x.shape), dropped.reshape(experts.shape)

    def _compute(self, x: Array, experts: Array, gates: Array | None, weights: tuple[Array, ...]) -> Array:
        gate, up, down = weights
        row_map, tiles = map_to_tiles(experts, len(gate))

        def multiply(rows: Array, matrices: Array) -> Array:
            return checkpoint_name(self.multiply(rows, matrices, tiles), PRODUCT)

        rows = permute(x, row_map)
        hidden = ACTIVATIONS[self.sizes.activation](multiply(rows, gate)) * multiply(rows, up)
        return combine(multiply(hidden, down), gates, row_map)
