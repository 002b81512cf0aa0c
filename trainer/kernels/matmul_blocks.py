"""Choose how the grouped matmul cuts a matrix into blocks.

Of the cuts that fit in VMEM, it takes the one with the least time in arithmetic and in transfers together.
The last block may hang over the matrix's edge, which costs arithmetic but no copy. So a v5p, whose two cores
each need a block, cuts 1,408 columns into two of 768, and a v6e takes them whole:

>>> from trainer.spec.accelerators import FAMILIES
>>> from trainer.spec.kernel_sizes import default_sizes
>>> for family in (FAMILIES["v5p"], FAMILIES["v6e"]):
...     lowering = Lowering(False, False, default_sizes(family), family)
...     print(product_blocks(Product(rows=512, inner=2048, outer=1408, item_bytes=2), lowering))
(2048, 768)
(2048, 1408)
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from jax.experimental.pallas import cdiv

from trainer.kernels.lowering import TILE_WIDTH, Lowering, covering_block
from trainer.spec.parallelism.experts import TILES_IN_MEAN_LOAD

_RELEASED_BLOCK_BYTES = 2048  # per axis. A square block of this size, double-buffered, fits in 16 MiB.
_NARROWEST_BLOCK = 512  # Below this, the overhead per grid step, which `_cost` ignores, would matter.

Blocks = tuple[int, int]  # the block's size along the inner axis and along the outer axis


class Product(NamedTuple):
    """The sizes of a product of one tile, [rows, inner], with a matrix, [inner, outer]."""

    rows: int
    inner: int
    outer: int
    item_bytes: int


def widest_released_block(item_bytes: int, lowering: Lowering) -> int:
    return _RELEASED_BLOCK_BYTES // (4 if lowering.upcasts else item_bytes)


def product_blocks(product: Product, lowering: Lowering) -> Blocks:
    rows, inner, outer, item_bytes = product

    def vmem(k: int, n: int) -> int:
        return _vmem_bytes(rows * k + k * n, rows * n, item_bytes, lowering)

    def cost(k: int, n: int) -> float:
        columns = cdiv(outer, n)
        # With the inner axis whole, a block of the matrix stays in VMEM for all the tiles of its group.
        matrix = inner * outer / (TILES_IN_MEAN_LOAD if k == inner else 1)
        moved = columns * rows * inner + matrix + rows * outer
        return _cost(2 * rows * inner * n, columns, moved * item_bytes, lowering)

    return _cheapest(product, lowering, vmem, cost)


def gradient_blocks(product: Product, lowering: Lowering) -> Blocks:
    """Choose the blocks for the matrices' gradient, which sums over the rows."""
    rows, inner, outer, item_bytes = product

    def vmem(k: int, n: int) -> int:
        return _vmem_bytes(rows * (k + n), k * n, item_bytes, lowering)

    def cost(k: int, n: int) -> float:
        down, across = cdiv(inner, k), cdiv(outer, n)
        moved = rows * (across * inner + down * outer)
        return _cost(2 * rows * k * n, down * across, moved * item_bytes, lowering)

    return _cheapest(product, lowering, vmem, cost)


def _vmem_bytes(operands: int, results: int, item_bytes: int, lowering: Lowering) -> int:
    """Count each block twice, the operands once more as values, and a float32 product and its accumulator."""
    values = operands * (4 if lowering.upcasts else item_bytes)
    return 2 * (operands + results) * item_bytes + values + 2 * 4 * results


def _cost(block_flops: int, blocks: int, moved_bytes: float, lowering: Lowering) -> float:
    """Estimate the time in FLOPs. A core that is left without a block counts as if it had one."""
    cores = lowering.family.cores_per_device
    return block_flops * cdiv(blocks, cores) * cores + moved_bytes * lowering.family.ridge


def _cheapest(
    product: Product, lowering: Lowering, vmem: Callable[[int, int], int], cost: Callable[[int, int], float]
) -> Blocks:
    cuts = itertools.product(_even_blocks(product.inner), _even_blocks(product.outer))
    if fitting := [cut for cut in cuts if vmem(*cut) <= lowering.sizes.matmul_mib << 20]:
        return min(fitting, key=lambda cut: cost(*cut))
    widest = widest_released_block(product.item_bytes, lowering)
    return _dividing_block(product.inner, widest), _dividing_block(product.outer, widest)


def _even_blocks(width: int) -> list[int]:
    """List the narrowest covering block for each number of blocks. The widest come first, to win ties."""
    if width % TILE_WIDTH:  # Wide matrices are padded, so this one is narrow.
        return [width]
    counts = range(2, cdiv(width, _NARROWEST_BLOCK) + 1)
    return [width, *dict.fromkeys(covering_block(width, count) for count in counts)]


def _dividing_block(width: int, widest: int) -> int:
    if width <= widest:
        return width
    return max(block for block in range(TILE_WIDTH, widest + 1, TILE_WIDTH) if width % block == 0)
