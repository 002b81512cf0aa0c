"""What the decoder gives a layer: a setup when it is made, and a context at each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.kernels.choice import Kernels
from trainer.models.rope import rope_frequencies, rotate
from trainer.models.routing import RouterTotals
from trainer.spec.recipe.model import Model

INIT_STD = 0.02

# (KV cache or None, the layer's number, queries, keys, values) -> (what the queries attend to, the cache)
Attend = Callable[[Any, Array, Array, Array, Array], tuple[Array, Any]]


@dataclass(frozen=True)
class LayerSetup:
    model: Model
    rngs: nnx.Rngs
    kernels: Kernels

    @property
    def output_std(self) -> float:
        """For a matrix that writes to the residual stream, whose variance then does not grow with depth."""
        return INIT_STD / (2 * self.model.layers) ** 0.5


@dataclass
class LayerContext:
    """It collects all that a layer gives besides its output, so that a layer knows no task."""

    model: Model
    number: Array  # of the layer, from 0
    positions: Array  # [batch, time], within each document
    is_real: Array  # [batch, time], and false for padding
    attend_with_cache: Attend
    cache: Any = None
    routers: RouterTotals | None = None

    def rotate(self, x: Array) -> Array:
        """This layer's RoPE, on [batch, time, heads, head_dim]."""
        return rotate(x, self.positions, rope_frequencies(self.model, self.number))

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Causal, within each document and this layer's window. Each is [batch, time, heads, head_dim]."""
        attended, self.cache = self.attend_with_cache(self.cache, self.number, q, k, v)
        return attended

    def add_router(self, totals: RouterTotals) -> None:
        self.routers = totals if self.routers is None else jax.tree.map(jnp.add, self.routers, totals)
