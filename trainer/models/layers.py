"""The parts of a decoder layer. Each computes in the type of its input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.models.context import INIT_STD, LayerContext, LayerSetup
from trainer.sharding import (
    Axes,
    check_weight_axes,
    gather_stream,
    gather_weight,
    per_device,
    stream_axes,
    sum_to_stream,
)
from trainer.spec.recipe.model import Activation, Model
from trainer.spec.recipe.post_training import Lora

ADAPTER = "_adapter"
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


def weight(
    setup: LayerSetup, shape: tuple[int, ...], axes: Axes, std: float = INIT_STD, mean: float = 0.0
) -> nnx.Param[Array]:
    """Make a float32 weight, drawn from a normal distribution. Read it as `self.name[...]`.

    `axes` names a logical axis, or None, for each dimension, and so decides how the weight is sharded. A
    weight that names no axes, as in `nnx.Linear`, is replicated on every device. A constant weight, with
    `std=0`, does not change the random values of the others.
    """
    check_weight_axes(axes, shape)
    if not std:
        return nnx.Param(jnp.full(shape, mean, jnp.float32), axes=tuple(axes))
    drawn = std * jax.random.normal(setup.rngs.params(), shape, jnp.float32)
    return nnx.Param(drawn + mean if mean else drawn, axes=tuple(axes))


def product(x: Array, matrix: Array, dtype: Any) -> Array:
    """Multiply [batch, time, in] by [in, out], and accumulate in `dtype`."""
    if jax.sharding.get_abstract_mesh().abstract_device.platform == "cpu":
        return _product_on_cpu(x, matrix, dtype)
    return jnp.matmul(x, matrix, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product_on_cpu(x: Array, matrix: Array, dtype: Any) -> Array:
    """JAX would form the matrix's gradient transposed, for which XLA's CPU back end copies a lot."""
    return jnp.matmul(x, matrix, preferred_element_type=dtype)


def _product_gradients(dtype: Any, inputs: tuple[Array, Array], d_result: Array) -> tuple[Array, Array]:
    x, matrix = inputs
    contract = functools.partial(jax.lax.dot_general, preferred_element_type=dtype)
    d_x = contract(d_result, matrix, (((2,), (1,)), ((), ())))
    d_matrix = contract(x, d_result, (((0, 1), (0, 1)), ((), ())))
    return d_x.astype(x.dtype), d_matrix.astype(matrix.dtype)


_product_on_cpu.defvjp(
    lambda x, matrix, dtype: (_product_on_cpu.fun(x, matrix, dtype), (x, matrix)), _product_gradients
)


class RMSNorm(nnx.Module):
    """RMSNorm over the last axis, whose size is `dim` or else `model.dim`."""

    def __init__(self, setup: LayerSetup, dim: int | None = None) -> None:
        self.epsilon, self.is_zero_centered = setup.model.norm_epsilon, setup.model.zero_centered_norms
        self.scale = weight(setup, (dim or setup.model.dim,), (None,), 0, 0 if self.is_zero_centered else 1)

    def __call__(self, x: Array) -> Array:
        """Normalize `x` in float32, and return the result in the type of `x`."""
        x_f32 = x.astype(jnp.float32)
        normed = x_f32 * jax.lax.rsqrt(jnp.mean(x_f32 * x_f32, axis=-1, keepdims=True) + self.epsilon)
        scale = 1 + self.scale[...] if self.is_zero_centered else self.scale[...]
        return (normed * scale).astype(x.dtype)


class Adapter(nnx.Module):
    """LoRA adds this low-rank product to a matrix. B starts at zero, and A is drawn as in peft."""

    def __init__(self, matrix: Any, lora: Lora, setup: LayerSetup) -> None:
        (inputs, outputs), (input_axis, output_axis) = matrix.shape, matrix.axes
        self.factor = lora.scale
        drawn = jax.random.uniform(setup.rngs.params(), (inputs, lora.rank), jnp.float32, -1, 1)
        self.a = nnx.Param(drawn * inputs**-0.5, axes=(input_axis, None))
        self.b = weight(setup, (lora.rank, outputs), (None, output_axis), 0)


class Projections(nnx.Module):
    """A module of linear projections. A matrix `NAME` may have a `NAME_bias` and a `NAME_adapter`."""

    def add_adapters(self, lora: Lora, setup: LayerSetup) -> None:
        for name in sorted(set(lora.targets) & vars(self).keys()):
            setattr(self, name + ADAPTER, Adapter(getattr(self, name), lora, setup))

    def project_stream(self, x: Array, *names: str) -> list[Array]:
        """Apply each named matrix to the residual stream: [batch, time, dim] -> [batch, time, out]."""
        stream = stream_axes(x.shape[1])
        factors, axes = zip(*(self._factors(name, x.dtype) for name in names), strict=True)

        def on_device(x: Array, *shards: list[Array]) -> tuple[Array, ...]:
            return tuple(map(functools.partial(_linear, gather_stream(x, stream)), shards, axes))

        outputs: list[Axes] = [("batch", "length", getattr(self, name).axes[1]) for name in names]
        results = per_device(on_device, [stream, *axes], outputs)(x, *factors)
        return list(map(self._finished, results, names))

    def project_back(self, x: Array, name: str) -> Array:
        """Apply a matrix that writes to the residual stream: [batch, time, in] -> [batch, time, dim]."""
        stream, (factors, axes) = stream_axes(x.shape[1]), self._factors(name, x.dtype)

        def on_device(x: Array, shards: list[Array]) -> Array:
            return sum_to_stream(_linear(x, shards, axes), stream)

        inputs = [("batch", "length", getattr(self, name).axes[0]), axes]
        return self._finished(per_device(on_device, inputs, stream)(x, factors), name)

    def _factors(self, name: str, dtype: Any) -> tuple[list[Array], list[Axes]]:
        """Return the matrix and any adapter's A and B, and their axes."""
        matrix = getattr(self, name)
        factors, axes = [matrix[...]], [matrix.axes]
        if adapter := getattr(self, name + ADAPTER, None):
            factors += [adapter.a[...], adapter.factor * adapter.b[...]]
            axes += [adapter.a.axes, adapter.b.axes]
        return [factor.astype(dtype) for factor in factors], axes

    def _finished(self, result: Array, name: str) -> Array:
        """Add any bias, and name the result so that remat can keep it."""
        if hasattr(self, f"{name}_bias"):
            result += getattr(self, f"{name}_bias")[...].astype(result.dtype)
        return checkpoint_name(result, name)


def _linear(x: Array, shards: list[Array], axes: list[Axes]) -> Array:
    matrix, *adapter = map(gather_weight, shards, axes)
    result = product(x, matrix, x.dtype)
    return result + x @ adapter[0] @ adapter[1] if adapter else result


class TokenMixer(Projections):
    """The part of a layer that passes information between tokens. It owns the layer's state for decoding.

    When `context.state` is not None, a call must read and write that state at `context.index`.
    """

    @staticmethod
    def empty_state(model: Model, layers: int, rows: int, length: int, dtype: Any) -> Any:
        """Return a stack's state before any token, for rows that will hold at most `length` tokens."""
        raise NotImplementedError


class FeedForward(Projections):
    """A gated linear unit with `model.activation`. Its width is `hidden`, or else `model.ffn_dim`."""

    def __init__(self, setup: LayerSetup, hidden: int | None = None) -> None:
        dim, hidden = setup.model.dim, hidden or setup.model.ffn_dim
        self.activation = setup.model.activation
        self.gate = weight(setup, (dim, hidden), ("embed", "ffn"))
        self.up = weight(setup, (dim, hidden), ("embed", "ffn"))
        self.down = weight(setup, (hidden, dim), ("ffn", "embed"), setup.output_std)

    def __call__(self, x: Array, context: LayerContext | None = None) -> Array:
        """`x` and the result are `[batch, time, dim]`. `context` is accepted only to match
        `MixtureOfExperts`.
        """
        gate, up = self.project_stream(x, "gate", "up")
        return self.project_back(ACTIVATIONS[self.activation](gate) * up, "down")
