"""Multiply each group of rows by its own matrix, in Pallas and in plain `jax.numpy`.

Every group starts on a tile of rows. So a tile has one matrix, the kernels need no mask, and their grids
end at the last tile that is in use.

JAX's own alternatives fail on v3: megablox does not compile there in bfloat16, and `ragged_dot` multiplies
every row by every expert.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from trainer.kernels.lowering import TILE_WIDTH, Lowering, pad_to_multiple
from trainer.kernels.matmul_blocks import Product, gradient_blocks, product_blocks, widest_released_block


class Tiles(NamedTuple):
    groups: Array  # [tiles], ascending
    used: Array  # how many tiles hold rows; at least 1


GroupedMatmul = Callable[[Array, Array, Tiles], Array]


def reference_grouped_matmul(x: Array, matrices: Array, tiles: Tiles) -> Array:
    """Multiply [rows, in] by [groups, in, out]. The result, [rows, out], is undefined past the used tiles."""
    by_tile = x.reshape(len(tiles.groups), -1, x.shape[-1])
    return (by_tile @ matrices[tiles.groups]).reshape(len(x), -1)


def pallas_grouped_matmul(x: Array, matrices: Array, tiles: Tiles, lowering: Lowering) -> Array:
    """Compute the same function as `reference_grouped_matmul`."""
    _, inner, outer = matrices.shape
    widest = widest_released_block(x.dtype.itemsize, lowering)
    if inner > widest:
        x, matrices = pad_to_multiple(x, 1, TILE_WIDTH), pad_to_multiple(matrices, 1, TILE_WIDTH)
    if outer > widest:
        matrices = pad_to_multiple(matrices, 2, TILE_WIDTH)
    return _multiply(lowering, x, matrices, tiles)[:, :outer]


def _cost(x: Array, outer: int, moved_elements: int) -> pl.CostEstimate:
    """The routing is unknown when this is traced, so count every tile as used."""
    moved_bytes = moved_elements * x.dtype.itemsize
    return pl.CostEstimate(flops=2 * x.size * outer, transcendentals=0, bytes_accessed=moved_bytes)


def _product(lowering: Lowering, x: Array, matrices: Array, tiles: Tiles, *, transposed: bool) -> Array:
    rows, inner, outer = len(x) // len(tiles.groups), x.shape[1], matrices.shape[1 if transposed else 2]
    inner_block, outer_block = product_blocks(Product(rows, inner, outer, x.dtype.itemsize), lowering)
    steps, rest = pl.cdiv(inner, inner_block), inner % inner_block

    def body(_: Any, x: Any, matrix: Any, result: Any, accumulator: Any) -> None:
        step = pl.program_id(2)

        @pl.when(step == 0)
        def _begin() -> None:
            accumulator[...] = jnp.zeros_like(accumulator)

        def add(width: int) -> None:
            accumulator[...] += lowering.dot(
                x[:, :width], matrix[:, :width] if transposed else matrix[:width], over=(1, int(transposed))
            )

        if rest:  # What a block holds past the edge is undefined, and must stay out of the sum.
            pl.when(step < steps - 1)(lambda: add(inner_block))
            pl.when(step == steps - 1)(lambda: add(rest))
        else:
            add(inner_block)

        @pl.when(step == steps - 1)
        def _end() -> None:
            result[...] = accumulator[...].astype(result.dtype)

    if transposed:
        matrix = pl.BlockSpec((None, outer_block, inner_block), lambda n, t, k, groups: (groups[t], n, k))
    else:
        matrix = pl.BlockSpec((None, inner_block, outer_block), lambda n, t, k, groups: (groups[t], k, n))
    # With the inner axis whole, a block of the matrix stays in VMEM for all the tiles of its group.
    fetches = min(len(matrices), len(tiles.groups)) if steps == 1 else len(tiles.groups)
    moved = x.size * pl.cdiv(outer, outer_block) + fetches * inner * outer + len(x) * outer
    return lowering.call(
        body,
        "grouped_matmul",
        jax.ShapeDtypeStruct((len(x), outer), x.dtype),
        summed_axes=2,
        cost=_cost(x, outer, moved),
        num_scalar_prefetch=1,
        grid=(pl.cdiv(outer, outer_block), tiles.used, steps),
        in_specs=[pl.BlockSpec((rows, inner_block), lambda n, t, k, _: (t, k)), matrix],
        out_specs=pl.BlockSpec((rows, outer_block), lambda n, t, k, _: (t, n)),
        scratch_shapes=[pltpu.VMEM((rows, outer_block), jnp.float32)],
    )(tiles.groups, x, matrices)


def _matrix_gradients(lowering: Lowering, x: Array, d_result: Array, tiles: Tiles, groups: int) -> Array:
    count, inner, outer = len(tiles.groups), x.shape[1], d_result.shape[1]
    rows = len(x) // count
    inner_block, outer_block = gradient_blocks(Product(rows, inner, outer, x.dtype.itemsize), lowering)

    def body(groups: Any, x: Any, d_result: Any, d_matrix: Any, accumulator: Any) -> None:
        tile, last = pl.program_id(2), pl.num_programs(2) - 1

        @pl.when((tile == 0) | (groups[jnp.maximum(tile - 1, 0)] != groups[tile]))
        def _begin() -> None:
            accumulator[...] = jnp.zeros_like(accumulator)

        accumulator[...] += lowering.dot(x[...], d_result[...], over=(0, 0))

        @pl.when((tile == last) | (groups[jnp.minimum(tile + 1, last)] != groups[tile]))
        def _end() -> None:
            d_matrix[...] = accumulator[...].astype(d_matrix.dtype)

    read = x.size * pl.cdiv(outer, outer_block) + d_result.size * pl.cdiv(inner, inner_block)
    gradients = lowering.call(
        body,
        "grouped_matmul_gradient",
        jax.ShapeDtypeStruct((groups, inner, outer), x.dtype),
        summed_axes=1,
        cost=_cost(x, outer, read + min(groups, count) * inner * outer),
        num_scalar_prefetch=1,
        grid=(pl.cdiv(inner, inner_block), pl.cdiv(outer, outer_block), tiles.used),
        in_specs=[
            pl.BlockSpec((rows, inner_block), lambda k, n, t, _: (t, k)),
            pl.BlockSpec((rows, outer_block), lambda k, n, t, _: (t, n)),
        ],
        out_specs=pl.BlockSpec((None, inner_block, outer_block), lambda k, n, t, groups: (groups[t], k, n)),
        scratch_shapes=[pltpu.VMEM((inner_block, outer_block), jnp.float32)],
    )(tiles.groups, x, d_result)
    # The kernel never writes the block of a group that has no tile.
    has_tile = ((tiles.groups == jnp.arange(groups)[:, None]) & (jnp.arange(count) < tiles.used)).any(axis=1)
    return jnp.where(has_tile[:, None, None], gradients, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(lowering: Lowering, x: Array, matrices: Array, tiles: Tiles) -> Array:
    return _product(lowering, x, matrices, tiles, transposed=False)


def _multiply_forward(lowering: Lowering, *primals: Any) -> tuple[Array, Any]:
    x, matrices, tiles = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    # JAX removes an unused call of `_multiply`, as remat leaves them, but never a bare kernel.
    result = _multiply(lowering, x, matrices, tiles)
    return result, (x if primals[1].perturbed else None, matrices, tiles)


def _multiply_backward(lowering: Lowering, residuals: Any, d_result: Array) -> tuple[Any, ...]:
    x, matrices, tiles = residuals  # `x` is None if the matrices are frozen.
    d_x = _product(lowering, d_result, matrices, tiles, transposed=True)
    return d_x, None if x is None else _matrix_gradients(lowering, x, d_result, tiles, len(matrices)), None


_multiply.defvjp(_multiply_forward, _multiply_backward, symbolic_zeros=True)
