"""Choose how flash attention cuts its queries and keys, and list the pieces that a mask leaves active.

A row is cut twice. A *block* is what one product computes. It is small, so that little of it is masked. A
*chunk* is a run of blocks that one grid step holds in VMEM. It is as long as fits, so that each byte is
fetched once and a grid step's overhead is paid seldom. Most rows are a single chunk.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import cdiv

from trainer.kernels.lowering import TILE_WIDTH, Lowering, covering_block
from trainer.spec.kernel_sizes import attention_blocks, usable_vmem_mib

_LIVE_SCORE_BLOCKS = 6  # an allowance for the scores, their mask, the weights and the gradients of those
_MOST_LISTED_BLOCKS = 512  # At 16 bytes each, they take half of a v3's SMEM.


class Cut(NamedTuple):
    """The queries or the keys of a row, as `chunks` runs of `blocks` blocks of `block` tokens."""

    block: int
    blocks: int
    chunks: int

    @property
    def chunk(self) -> int:
        return self.block * self.blocks

    @property
    def length(self) -> int:
        return self.chunk * self.chunks


@dataclass(frozen=True)
class Tiling:
    lowering: Lowering
    queries: Cut
    keys: Cut
    window: int | None
    is_fused: bool = False
    # A plain kernel has the form that a TPU compiler has accepted: one block in a chunk, always masked.
    is_plain: bool = False

    def causal_visits(self, query_piece: int, key_piece: int) -> list[range]:
        """List the pieces of the keys that each piece of the queries sees, in a row of one document.

        A device with only some of the queries has an even share of the work, as if they were spread out.
        """
        count, length = self.queries.length // query_piece, self.keys.length
        starts = (
            max((2 * index + 1) * length // (2 * count) - query_piece // 2, 0) for index in range(count)
        )
        return [
            range(
                max(start + 1 - (self.window or length), 0) // key_piece,
                cdiv(min(start + query_piece, length), key_piece),
            )
            for start in starts
        ]


class Visits(NamedTuple):
    """The range of key chunks that each query chunk visits, or the reverse. Both are [batch * chunks]."""

    start: Array
    steps: Array


def choose_tiling(q: Array, k: Array, lowering: Lowering, window: int | None) -> Tiling:
    """Choose by the shapes, [batch, time, heads, dim], and by the window that most spans are within."""
    (batch, queries, _, dim), (_, keys, kv_heads, _), sizes = q.shape, k.shape, lowering.sizes
    wanted = [sizes.attention_block] if sizes.attention_block else attention_blocks(keys, window)
    blocks = [block for block in wanted if batch * cdiv(queries, block) <= _MOST_LISTED_BLOCKS]
    if sizes.has_released_attention or not blocks:
        return Tiling(lowering, _plain_cut(queries), _plain_cut(keys), window, is_plain=True)

    # A chip's two cores can divide only the rows and the key heads of a fused backward pass between them.
    may_fuse = sizes.fuses_backward and batch * kv_heads % lowering.family.cores_per_device == 0
    choices = [
        (preference, Tiling(lowering, *cuts, window, is_fused))
        for preference, block in enumerate(blocks)
        for is_fused in {may_fuse, False}
        for cuts in itertools.product(_cuts(queries, block), _cuts(keys, block))
    ]

    def rank(preference: int, tiling: Tiling) -> tuple[int, ...]:
        excess = _vmem_bytes(tiling, dim, k.dtype.itemsize) - (usable_vmem_mib(lowering.family) << 20)
        chunks = tiling.keys.chunks
        steps = chunks * tiling.queries.chunks
        # Fusing saves two products of nine. With the keys in one chunk, no grid step is spare.
        return max(excess, 0), not tiling.is_fused, preference, chunks > 1, steps, chunks

    return min(choices, key=lambda choice: rank(*choice))[1]


def _plain_cut(length: int) -> Cut:
    """Take the largest block that pads the length by at most an eighth."""
    block = next((size for size in (512, 256) if -length % size <= length // 8), TILE_WIDTH)
    return Cut(block, 1, cdiv(length, block))


def _cuts(length: int, largest_block: int) -> list[Cut]:
    """Cover the length with the fewest blocks, and list the ways to divide them into equal chunks."""
    count = cdiv(length, largest_block)
    block = covering_block(length, count)
    return [Cut(block, count // chunks, chunks) for chunks in range(1, count + 1) if count % chunks == 0]


def _vmem_bytes(tiling: Tiling, dim: int, item_bytes: int) -> int:
    """Bound what any of the passes needs. An operand or a result has two buffers, and a sum is float32."""
    queries, keys, width = tiling.queries, tiling.keys, covering_block(dim, 1)
    operand, total = 2 * width * item_bytes, 4 * width
    statistics = 2 * 4 * TILE_WIDTH  # A query's maximum and its sum each fill a row of a register.
    chunks = queries.chunk * (3 * operand + total + statistics) + keys.chunk * 2 * operand
    key_gradients = (keys.length if tiling.is_fused else keys.chunk) * 2 * (operand + total)
    # A float32 product is made of three bfloat16 parts of each operand.
    live_blocks = _LIVE_SCORE_BLOCKS + (3 if item_bytes == 4 else 0)
    return chunks + key_gradients + live_blocks * queries.block * keys.block * 4


def plan_visits(spans: Array, query_chunk: int, key_chunk: int, keys: int) -> tuple[Visits, Visits]:
    """Return the visits of the query chunks, and those of the key chunks."""
    by_chunk = spans.reshape(spans.shape[0], -1, query_chunk, spans.shape[-1]) // key_chunk
    first, last = by_chunk[..., 0].min(-1), by_chunk[..., 1].max(-1)
    key_chunks = jnp.arange(keys // key_chunk)[:, None]
    overlaps = (first[:, None] <= key_chunks) & (key_chunks <= last[:, None])  # [batch, keys, queries]
    start = overlaps.argmax(-1)
    end = jnp.where(overlaps, jnp.arange(overlaps.shape[-1]) + 1, 0).max(-1)
    return Visits(first.ravel(), (last - first + 1).ravel()), Visits(start.ravel(), (end - start).ravel())


def active_blocks(spans: Array, query_block: int, key_block: int) -> Array:
    """Return two half-open ranges of key blocks for each query block: [batch, blocks, 4].

    The first holds every key that any of its queries sees. All of its queries see all of the second, which
    therefore needs no mask.
    """
    first, last, *gap = jnp.moveaxis(spans.reshape(spans.shape[0], -1, query_block, spans.shape[-1]), -1, 0)
    unbroken_end = jnp.where(gap[0] < gap[1], jnp.minimum(gap[0], last + 1), last + 1) if gap else last + 1
    bounds = first.min(-1), last.max(-1) + key_block, first.max(-1) + key_block - 1, unbroken_end.min(-1)
    return jnp.stack(bounds, axis=-1) // key_block
