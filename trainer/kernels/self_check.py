"""Compare each Pallas kernel with its reference implementation on the real device, before a run uses it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trainer.kernels.attention import reference_attention, visible_spans
from trainer.kernels.choice import Kernels, choose_kernels
from trainer.kernels.grouped_matmul import GroupedMatmul, Tiles, reference_grouped_matmul
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import RELEASED, TOLERANCE, KernelSizes
from trainer.spec.parallelism.experts import grouped_rows
from trainer.spec.recipe.step import StepSpec

_BLOCKS_IN_A_ROW = 3  # enough for the kernel to skip some blocks
_WIDEST_INNER, _WIDEST_OUTER = 2048, 6144


def measure_errors(sizes: KernelSizes, recipe: StepSpec) -> dict[str, float]:
    """Measure the error of each Pallas kernel that the recipe uses on this device, by its recipe key."""
    device, block = jax.local_devices()[0], sizes.attention_block
    errors = dict(kernel_errors(choose_kernels(recipe.model, device, sizes), recipe, block))
    if sizes.fuses_backward and "attention" in errors:
        # Check the unfused backward pass too, which the run may use if its rows are longer or fewer.
        split = choose_kernels(recipe.model, device, replace(sizes, fuses_backward=False)).attention
        ((_, error),) = kernel_errors(Kernels(attention=split), recipe, block)
        errors["attention"] = float(np.maximum(errors["attention"], error))
    return errors


def check_errors(errors: dict[str, float]) -> list[str]:
    """Raise if a kernel's error is too large. Otherwise return a line of the log for each kernel."""
    lines = []
    for key, error in errors.items():
        name = key.replace("_", " ")
        if not error <= TOLERANCE:  # This also catches NaN.
            raise WorkError(
                f"The Pallas {name} kernel differs from the reference implementation on this "
                f"{jax.local_devices()[0].device_kind}: the error is {error:.2g}, above {TOLERANCE}.",
                hint=f"Nothing was trained. Pass --set model.{key}=reference, and please report this.",
            )
        lines.append(f"the Pallas {name} kernel matches the reference implementation to {error:.1e}")
    return lines


def kernel_errors(
    kernels: Kernels, recipe: StepSpec, attention_block: int = RELEASED.attention_block
) -> Iterator[tuple[str, float]]:
    model = recipe.model
    if kernels.attention is not reference_attention:
        length = min(recipe.row_length, _BLOCKS_IN_A_ROW * attention_block)
        segments = np.digitize(np.arange(length), [length // 7, length * 5 // 8])[None]
        spans = visible_spans(jnp.asarray(segments), model.sliding_window)
        heads = min(model.heads // model.kv_heads, 2) * 2
        shapes = [(1, length, count, model.head_dim) for count in (heads, 2, 2)]
        pair = [lambda q, k, v, f=f: f(q, k, v, spans) for f in (kernels.attention, reference_attention)]
        yield "attention", _error(pair, shapes, recipe)
    if kernels.grouped_matmul is not reference_grouped_matmul:
        inner, outer = min(model.dim, _WIDEST_INNER), min(model.ffn_dim, _WIDEST_OUTER)
        both = (kernels.grouped_matmul, reference_grouped_matmul)
        pair = [functools.partial(_with_an_idle_group, kernel) for kernel in both]
        tile, _ = grouped_rows(recipe.row_length, 1)
        shapes = [(4 * tile, inner), (3, inner, outer)]  # type: ignore[list-item]
        yield "grouped_matmul", _error(pair, shapes, recipe)


def _with_an_idle_group(multiply: GroupedMatmul, x: Array, matrices: Array) -> Array:
    return multiply(x, matrices, Tiles(jnp.array([0, 0, 0, 2]), jnp.array(4)))


def _error(pair: list[Any], shapes: list[Any], recipe: StepSpec) -> float:
    kernel, reference = pair
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape).astype(jnp.dtype(recipe.train.precision)) for shape in shapes]
    actual = _result_and_gradients(kernel, inputs)
    with jax.default_matmul_precision("highest"):
        expected = _result_and_gradients(reference, [array.astype(np.float32) for array in inputs])
    # A row of one token has no gradient to its query, hence the floor.
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.maximum(np.linalg.norm(b), 1) for a, b in pairs]))


def _result_and_gradients(function: Callable[..., Array], inputs: list[Any]) -> list[Any]:
    @jax.jit
    def run(*inputs: Array) -> list[Array]:
        result, pull_back = jax.vjp(function, *inputs)
        uneven = jnp.sin(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape)
        return [result, *pull_back(uneven.astype(jnp.bfloat16).astype(result.dtype))]

    return [np.asarray(array, np.float32) for array in run(*inputs)]
