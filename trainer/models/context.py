"""The arguments that the decoder passes to a layer: a setup when it is built, and a context at each call."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer.kernels.choice import Kernels
from trainer.models.routing import RouterTotals
from trainer.spec.recipe.model import Model, Rope

T = TypeVar("T", bound=Hashable)

INIT_STD = 0.02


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


class Rows(NamedTuple):
    """Describes the tokens of one pass through the decoder, which are the same for all layers."""

    positions: Array  # [batch, time]
    is_real: Array  # [batch, time]
    # This maps each sliding window to the range of keys that each token sees. See `reference_attention`.
    spans: Mapping[int | None, Array]
    # When decoding, this is the index of the first new token in its row. It is None if the rows start here.
    start: Array | None = None


@dataclass
class LayerContext:
    """The second argument of each call of a layer. It gives the layer its positions, RoPE and attention."""

    model: Model
    number: Array
    """The layer's index, from 0. It is traced, so branch on it with `jnp.where`."""
    rows: Rows
    attention: Callable[["LayerContext", Array, Array, Array], Array]
    # A token mixer updates the decoding state of its whole stack at `index`, which XLA does in place.
    # The state is None unless tokens are being generated.
    state: Any
    index: Array | int
    routers: RouterTotals | None = None

    @property
    def positions(self) -> Array:
        """Each token's position within its document: `[batch, time]`."""
        return self.rows.positions

    @property
    def is_real(self) -> Array:
        """False for padding: `[batch, time]`."""
        return self.rows.is_real

    def rotate(self, x: Array) -> Array:
        """Apply this layer's RoPE to `x`, which is `[batch, time, heads, head_dim]`."""
        frequencies = self.select(self.model.rope_at, lambda rope: _frequencies(rope, self.model.head_dim))
        angles = self.positions[:, :, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        # A head's two halves form the pairs, as in transformers' Llama.
        first, second = x[..., : len(frequencies)], x[..., len(frequencies) :]
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return rotated.astype(x.dtype)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Compute causal attention within each document and this layer's window, with the run's kernel.

        The arguments and the result are `[batch, time, heads, head_dim]`.
        """
        return self.attention(self, q, k, v)

    def select(self, setting_at: Callable[[int], T], array_for: Callable[[T], Array]) -> Array:
        """Return the array for this layer's setting. Layers with different settings can so share a scan."""
        settings = [setting_at(layer) for layer in range(self.model.layers)]
        distinct = list(dict.fromkeys(settings))
        if len(distinct) == 1:
            return array_for(distinct[0])
        choices = jnp.array([distinct.index(setting) for setting in settings])
        return jax.lax.select_n(choices[self.number], *map(array_for, distinct))

    def add_router(self, totals: RouterTotals) -> None:
        self.routers = totals if self.routers is None else jax.tree.map(jnp.add, self.routers, totals)


def _frequencies(rope: Rope | None, head_dim: int) -> Array:
    """Return RoPE's angle per position for each pair of features, [head_dim / 2], or zeros without RoPE."""
    half = head_dim // 2
    if rope is None:
        return jnp.zeros(half, jnp.float32)
    frequencies, scaling = rope.theta ** (-jnp.arange(half, dtype=jnp.float32) / half), rope.scaling
    if scaling is None:
        return frequencies
    turns = scaling.original_max_position_embeddings * frequencies / (2 * jnp.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = jnp.clip(kept, 0, 1 if scaling.type == "llama3" else 0)
    return frequencies * (kept + (1 - kept) / scaling.factor)
