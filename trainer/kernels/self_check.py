"""Compare each Pallas kernel with its reference implementation on the very device, before a run trusts it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trainer.kernels.attention import reference_attention, visible_spans
from trainer.kernels.choice import Kernels
from trainer.kernels.grouped_matmul import GroupedMatmul, Tiles, reference_grouped_matmul
from trainer.spec.errors import WorkError
from trainer.spec.recipe.step import StepSpec

# Of the error's norm over the answer's. A TPU rounds even float32 operands to bfloat16, which gives 0.005.
TOLERANCE = 0.02
_LONGEST_ROW = 1536  # three of the largest blocks, so that some are skipped
_WIDEST_MATRIX = 2048


def check_kernels(kernels: Kernels, recipe: StepSpec) -> list[str]:
    """Returns a line for each kernel that it compared."""
    lines = []
    for key, error in kernel_errors(kernels, recipe):
        name = key.replace("_", " ")
        if not error <= TOLERANCE:  # also if it is NaN
            raise WorkError(
                f"The Pallas {name} kernel differs from the reference implementation on this "
                f"{jax.local_devices()[0].device_kind}: the error is {error:.2g}, above {TOLERANCE}.",
                hint=f"Nothing was trained. Pass --set model.{key}=reference, and please report this.",
            )
        lines.append(f"the Pallas {name} kernel matches the reference implementation to {error:.1e}")
    return lines


def kernel_errors(kernels: Kernels, recipe: StepSpec) -> Iterator[tuple[str, float]]:
    """Of each Pallas kernel among them, by its key in the recipe."""
    model = recipe.model
    if kernels.attention is not reference_attention:
        length = min(recipe.row_length, _LONGEST_ROW)
        segments = np.digitize(np.arange(length), [length // 7, length * 5 // 8])[None]
        spans = visible_spans(jnp.asarray(segments), model.sliding_window)
        heads = min(model.heads // model.kv_heads, 2) * 2
        shapes = [(1, length, count, model.head_dim) for count in (heads, 2, 2)]
        pair = [lambda q, k, v, f=f: f(q, k, v, spans) for f in (kernels.attention, reference_attention)]
        yield "attention", _error(pair, shapes, recipe)
    if kernels.grouped_matmul is not reference_grouped_matmul:
        inner, outer = min(model.dim, _WIDEST_MATRIX), min(model.ffn_dim, _WIDEST_MATRIX)
        both = (kernels.grouped_matmul, reference_grouped_matmul)
        pair = [functools.partial(_with_an_idle_group, kernel) for kernel in both]
        shapes = [(4 * 128, inner), (3, inner, outer)]  # type: ignore[list-item]
        yield "grouped_matmul", _error(pair, shapes, recipe)


def _with_an_idle_group(multiply: GroupedMatmul, x: Array, matrices: Array) -> Array:
    return multiply(x, matrices, Tiles(jnp.array([0, 0, 0, 2]), jnp.array(4)))


def _error(pair: list[Any], shapes: list[Any], recipe: StepSpec) -> float:
    rng, (kernel, reference) = np.random.default_rng(0), pair
    inputs = [rng.standard_normal(shape).astype(jnp.dtype(recipe.train.precision)) for shape in shapes]
    found = _result_and_gradients(kernel, inputs)
    with jax.default_matmul_precision("highest"):
        expected = _result_and_gradients(reference, [array.astype(np.float32) for array in inputs])
    # A row of one token has no gradient to its query, hence the floor.
    norm = np.linalg.norm
    return float(np.max([norm(a - b) / np.maximum(norm(b), 1) for a, b in zip(found, expected, strict=True)]))


def _result_and_gradients(function: Callable[..., Array], inputs: list[Any]) -> list[Any]:
    @jax.jit
    def run(*inputs: Array) -> list[Array]:
        result, pull_back = jax.vjp(function, *inputs)
        uneven = jnp.sin(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape)
        return [result, *pull_back(uneven.astype(jnp.bfloat16).astype(result.dtype))]

    return [np.asarray(array, np.float32) for array in run(*inputs)]
