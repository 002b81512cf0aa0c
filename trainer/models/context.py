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
    """The first argument of your layer's constructor. Pass it on to `weight` and to the built-in modules."""

    model: Model
    """The recipe's `model` section, with its keys as attributes and `head_dim` filled in."""
    rngs: nnx.Rngs
    """The random number streams, for Flax's own modules."""
    kernels: Kernels

    @property
    def output_std(self) -> float:
        """The initial standard deviation for a matrix that writes to the residual stream. It shrinks with the
        number of layers, so that the stream's variance does not grow with depth.
        """
        return INIT_STD / (2 * self.model.layers) ** 0.5


@dataclass
class LayerContext:
    """The second argument of each call of a layer. It gives the layer its positions, RoPE and attention."""

    model: Model
    number: Array
    """The layer's index, from 0. It is traced, so branch on it with `jnp.where`."""
    positions: Array
    """Each token's position within its document: `[batch, time]`."""
    is_real: Array
    """False for padding: `[batch, time]`."""
    # The rest carries all that a layer gives besides its output, so that a layer knows no task.
    attend_with_cache: Attend
    cache: Any = None
    routers: RouterTotals | None = None

    def rotate(self, x: Array) -> Array:
        """Apply this layer's RoPE to `x`, which is `[batch, time, heads, head_dim]`."""
        return rotate(x, self.positions, rope_frequencies(self.model, self.number))

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Compute causal attention within each document and this layer's window, with the run's kernel.

        The arguments and the result are `[batch, time, heads, head_dim]`.
        """
        attended, self.cache = self.attend_with_cache(self.cache, self.number, q, k, v)
        return attended

    def add_router(self, totals: RouterTotals) -> None:
        self.routers = totals if self.routers is None else jax.tree.map(jnp.add, self.routers, totals)
