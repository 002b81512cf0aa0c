"""FlashAttention (Dao et al. 2022) in Pallas, forward and backward, with block-sparse masks.

A block of queries meets the keys a block at a time, with an online softmax. It keeps the `row_max` of its
scores, their `row_sum` of exponentials, and an `accumulator` of weighted values, and rescales the last two
whenever the maximum rises. Say that one query meets a score of 0 with a value of 4, and then ln 3 with 8:

    block   row_max   rescale   row_sum             accumulator
    1       0                   1                   4
    2       ln 3      1/3       1/3 + 1 = 4/3       4/3 + 8 = 28/3      result: 28/3 over 4/3 = 7

Each query sees one span of keys, with at most one gap. Causality, packed documents, a sliding window and a
shared context all come down to that, so the kernels know none of them, and a block of queries visits only the
blocks that its spans touch. Two documents of four tokens, in blocks of two, visit 6 blocks of 16:

>>> spans = jnp.array([[[0, 0], [0, 1], [0, 2], [0, 3], [4, 4], [4, 5], [4, 6], [4, 7]]])
>>> visits, _ = plan_visits(spans, query_block=2, key_block=2, keys=8)
>>> visits.start.tolist(), visits.steps.tolist()
([0, 0, 2, 2], [1, 2, 1, 2])

The backward pass computes the scores again, from each query's stored log-sum-exp. It is one kernel if a whole
row's gradients of keys and values fit in VMEM. Otherwise it is two, and each of them computes the scores.

JAX's splash attention is not used on any generation. It does not compile in bfloat16 on v3, and with segment
ids it masks the blocks between documents instead of skipping them.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from trainer.kernels.lowering import TILE_WIDTH, Lowering, covering_block, pad_to_multiple
from trainer.spec.kernel_sizes import RELEASED, KernelSizes, usable_vmem_mib

ATTENDED = "attended"  # the name under which remat can save what the backward pass needs
_LIVE_SCORE_BLOCKS = 6  # an allowance for the scores, their mask, the weights and the gradients of those
_LOWEST = -1e30  # The first maximum is finite, as a query may see nothing in the first blocks it visits.


class Visits(NamedTuple):
    """The range of key blocks that each query block visits, or the reverse. Both are [batch * blocks]."""

    start: Array
    steps: Array


@dataclass(frozen=True)
class _Blocks:
    lowering: Lowering
    queries: int
    keys: int

    @property
    def has_span_rows(self) -> bool:
        """Whether spans are stored as rows. HBM pads columns to 128: a third of a large block's traffic."""
        return self.queries > RELEASED.attention_block


def flash_attention(q: Array, k: Array, v: Array, spans: Array, lowering: Lowering) -> Array:
    """Compute the same function as `reference_attention`."""
    length, sizes = q.shape[1], lowering.sizes
    blocks = _Blocks(lowering, block_size(length, sizes), block_size(k.shape[1], sizes))
    q = pad_to_multiple(q.swapaxes(1, 2), 2, blocks.queries)
    k, v = (pad_to_multiple(x.swapaxes(1, 2), 2, blocks.keys) for x in (k, v))
    spans = pad_to_multiple(spans, 1, blocks.queries, "edge")
    return _attend(blocks, q, k, v, spans)[:, :, :length].swapaxes(1, 2)


def block_size(length: int, sizes: KernelSizes) -> int:
    """Cover the length with the fewest blocks. With the released sizes, pad it by at most an eighth."""
    largest = sizes.attention_block
    if sizes == RELEASED:
        return next((size for size in (largest, largest // 2) if -length % size <= length // 8), TILE_WIDTH)
    return covering_block(length, pl.cdiv(length, largest))


def plan_visits(spans: Array, query_block: int, key_block: int, keys: int) -> tuple[Visits, Visits]:
    """Return the visits of the query blocks, and those of the key blocks."""
    by_block = spans.reshape(spans.shape[0], -1, query_block, spans.shape[-1]) // key_block
    first, last = by_block[..., 0].min(-1), by_block[..., 1].max(-1)
    key_blocks = jnp.arange(keys // key_block)[:, None]
    overlaps = (first[:, None] <= key_blocks) & (key_blocks <= last[:, None])  # [batch, keys, queries]
    start = overlaps.argmax(-1)
    end = jnp.where(overlaps, jnp.arange(overlaps.shape[-1]) + 1, 0).max(-1)
    return Visits(first.ravel(), (last - first + 1).ravel()), Visits(start.ravel(), (end - start).ravel())


def _visited(visits: tuple[Any, ...], flat_block: Any, step: Any) -> Any:
    """Return the block that this step visits. Spare steps stay on the last one, and so fetch nothing."""
    start, count = visits
    return start[flat_block] + jnp.maximum(jnp.minimum(step, count[flat_block] - 1), 0)


def _scores(blocks: _Blocks, q: Array, k: Array, spans: Array, key_block: Any, *, keys_axis: int) -> Array:
    """Return masked scores as [queries, keys], or with `keys_axis=0` as [keys, queries]."""
    scores = blocks.lowering.dot(*((q, k) if keys_axis else (k, q)), over=(1, 1)) * q.shape[-1] ** -0.5
    key = key_block * blocks.keys + jax.lax.broadcasted_iota(jnp.int32, scores.shape, keys_axis)
    is_transposed = keys_axis == 1 and blocks.has_span_rows
    first, last, *gap = (
        spans[index][:, None]
        if is_transposed
        else jax.lax.slice_in_dim(spans, index, index + 1, axis=keys_axis)
        for index in range(spans.shape[0 if is_transposed else keys_axis])
    )
    visible = (first <= key) & (key <= last)
    return jnp.where(visible & ((key < gap[0]) | (gap[1] <= key)) if gap else visible, scores, -jnp.inf)


class _QueryGrid:
    """A Pallas grid of rows x heads x query blocks x the key blocks that each query block visits."""

    def __init__(self, blocks: _Blocks, q: Array, k: Array, spans: Array) -> None:
        batch, heads, length, dim = q.shape
        self._count, group = length // blocks.queries, heads // k.shape[1]
        self.visits = plan_visits(spans, blocks.queries, blocks.keys, k.shape[2])[0]
        self.shape = (batch, heads, self._count, self.visits.steps.max())

        def key_index(row: Any, head: Any, block: Any, step: Any, *visits: Any) -> tuple[Any, ...]:
            return row, jax.lax.div(head, group), _visited(visits, row * self._count + block, step), 0

        self.queries = pl.BlockSpec((None, None, blocks.queries, dim), lambda b, h, i, *_: (b, h, i, 0))
        self.keys = pl.BlockSpec((None, None, blocks.keys, dim), key_index)
        self.sums = pl.BlockSpec((None, None, 1, blocks.queries), lambda b, h, i, *_: (b, h, 0, i))
        if blocks.has_span_rows:
            self.spans = pl.BlockSpec((None, spans.shape[-1], blocks.queries), lambda b, h, i, *_: (b, 0, i))
        else:
            self.spans = pl.BlockSpec((None, blocks.queries, spans.shape[-1]), lambda b, h, i, *_: (b, i, 0))
        self.stored_spans = spans.swapaxes(1, 2) if blocks.has_span_rows else spans

    def place(self, start: Any, count: Any) -> tuple[Any, Any, Any]:
        """Inside a kernel, return the step, the number of steps that have work, and this step's key block."""
        flat_block, step = pl.program_id(0) * self._count + pl.program_id(2), pl.program_id(3)
        return step, count[flat_block], start[flat_block] + step


def _forward(blocks: _Blocks, q: Array, k: Array, v: Array, spans: Array) -> tuple[Array, Array]:
    """Return the result, and the log of each query's softmax denominator, [batch, heads, 1, time]."""
    grid = _QueryGrid(blocks, q, k, spans)

    def body(*refs: Any) -> None:
        start, count, q, k, v, spans, result, logsumexp, row_max, row_sum, accumulator = refs
        step, steps, key_block = grid.place(start, count)

        @pl.when(step == 0)
        def _begin() -> None:
            row_max[...] = jnp.full_like(row_max, _LOWEST)
            row_sum[...] = jnp.zeros_like(row_sum)
            accumulator[...] = jnp.zeros_like(accumulator)

        @pl.when(step < steps)
        def _visit() -> None:
            scores = _scores(blocks, q[...], k[...], spans[...], key_block, keys_axis=1)
            new_max = jnp.maximum(row_max[...], scores.max(axis=1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max[...] - new_max)
            row_max[...] = new_max
            row_sum[...] = rescale * row_sum[...] + weights.sum(axis=1, keepdims=True)
            accumulator[...] = rescale * accumulator[...] + blocks.lowering.dot(weights, v[...])

        @pl.when(step == steps - 1)
        def _end() -> None:
            result[...] = (accumulator[...] / row_sum[...]).astype(result.dtype)
            # Store it as a row, because HBM would pad a column to 128 times its size.
            column = row_max[...] + jnp.log(row_sum[...])
            logsumexp[...] = jnp.broadcast_to(column, (blocks.queries, TILE_WIDTH)).T[:1]

    batch, heads, length, dim = q.shape
    return blocks.lowering.call(
        body,
        "attention_forward",
        [
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32),
        ],
        summed_axes=1,
        num_scalar_prefetch=2,
        grid=grid.shape,
        in_specs=[grid.queries, grid.keys, grid.keys, grid.spans],
        out_specs=[grid.queries, grid.sums],
        scratch_shapes=[pltpu.VMEM((blocks.queries, width), jnp.float32) for width in (1, 1, dim)],
    )(*grid.visits, q, k, v, grid.stored_spans)


def _query_gradient(blocks: _Blocks, q: Array, k: Array, v: Array, spans: Array, *residuals: Array) -> Array:
    grid, dot = _QueryGrid(blocks, q, k, spans), blocks.lowering.dot

    def body(*refs: Any) -> None:
        start, count, q, k, v, spans, d_result, logsumexp, delta, d_q, accumulator = refs
        step, steps, key_block = grid.place(start, count)

        @pl.when(step == 0)
        def _begin() -> None:
            accumulator[...] = jnp.zeros_like(accumulator)

        @pl.when(step < steps)
        def _visit() -> None:
            scores = _scores(blocks, q[...], k[...], spans[...], key_block, keys_axis=1)
            weights = jnp.exp(scores - logsumexp[0][:, None])
            d_scores = weights * (dot(d_result[...], v[...], over=(1, 1)) - delta[0][:, None])
            accumulator[...] += dot(d_scores, k[...])

        @pl.when(step == steps - 1)
        def _end() -> None:
            d_q[...] = (accumulator[...] * q.shape[-1] ** -0.5).astype(d_q.dtype)

    return blocks.lowering.call(
        body,
        "attention_query_gradient",
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        summed_axes=1,
        num_scalar_prefetch=2,
        grid=grid.shape,
        in_specs=[grid.queries, grid.keys, grid.keys, grid.spans, grid.queries, grid.sums, grid.sums],
        out_specs=grid.queries,
        scratch_shapes=[pltpu.VMEM((blocks.queries, q.shape[-1]), jnp.float32)],
    )(*grid.visits, q, k, v, grid.stored_spans, *residuals)


def _key_gradients(blocks: _Blocks, q: Array, k: Array, v: Array, spans: Array, *residuals: Array) -> Any:
    """The grid is rows x key heads x blocks of keys x their query heads x the queries that see them."""
    batch, kv_heads, length, dim = k.shape
    key_blocks, group, dot = length // blocks.keys, q.shape[1] // kv_heads, blocks.lowering.dot
    visits = plan_visits(spans, blocks.queries, blocks.keys, length)[1]

    def body(*refs: Any) -> None:
        _, count, q, k, v, spans, d_result, logsumexp, delta, d_k, d_v, k_accumulator, v_accumulator = refs
        row, key_block, member, step = (pl.program_id(axis) for axis in (0, 2, 3, 4))
        is_last = (member == group - 1) & (step == pl.num_programs(4) - 1)

        @pl.when((member == 0) & (step == 0))
        def _begin() -> None:
            k_accumulator[...] = jnp.zeros_like(k_accumulator)
            v_accumulator[...] = jnp.zeros_like(v_accumulator)

        @pl.when(step < count[row * key_blocks + key_block])
        def _visit() -> None:
            scores = _scores(blocks, q[...], k[...], spans[...], key_block, keys_axis=0)
            weights = jnp.exp(scores - logsumexp[...])
            v_accumulator[...] += dot(weights, d_result[...])
            d_scores = weights * (dot(v[...], d_result[...], over=(1, 1)) - delta[...])
            k_accumulator[...] += dot(d_scores, q[...])

        @pl.when(is_last)
        def _end() -> None:
            d_k[...] = (k_accumulator[...] * dim**-0.5).astype(d_k.dtype)
            d_v[...] = v_accumulator[...].astype(d_v.dtype)

    def query_spec(shape: tuple[int | None, ...], arrange: Any) -> pl.BlockSpec:
        def index(row: Any, head: Any, block: Any, member: Any, step: Any, *visits: Any) -> Any:
            return arrange(row, head * group + member, _visited(visits, row * key_blocks + block, step))

        return pl.BlockSpec(shape, index)

    keys = pl.BlockSpec((None, None, blocks.keys, dim), lambda b, h, j, *_: (b, h, j, 0))
    queries = query_spec((None, None, blocks.queries, dim), lambda b, h, i: (b, h, i, 0))
    sums = query_spec((None, None, 1, blocks.queries), lambda b, h, i: (b, h, 0, i))
    span_rows = query_spec((None, spans.shape[-1], blocks.queries), lambda b, h, i: (b, 0, i))
    return blocks.lowering.call(
        body,
        "attention_key_gradients",
        [jax.ShapeDtypeStruct(k.shape, k.dtype)] * 2,
        summed_axes=2,
        num_scalar_prefetch=2,
        grid=(batch, kv_heads, key_blocks, group, visits.steps.max()),
        in_specs=[queries, keys, keys, span_rows, queries, sums, sums],
        out_specs=[keys, keys],
        scratch_shapes=[pltpu.VMEM((blocks.keys, dim), jnp.float32)] * 2,
    )(*visits, q, k, v, spans.swapaxes(1, 2), *residuals)


def _can_fuse(blocks: _Blocks, k: Array) -> bool:
    batch, kv_heads, length, dim = k.shape
    lowering, width, item_bytes = blocks.lowering, pl.cdiv(dim, TILE_WIDTH) * TILE_WIDTH, k.dtype.itemsize
    # Each element of a head takes two buffers, and a float32 accumulator or value.
    heads = (2 * length + 3 * blocks.queries + 2 * blocks.keys) * width * (2 * item_bytes + 4)
    needed = heads + _LIVE_SCORE_BLOCKS * blocks.queries * blocks.keys * 4
    fits = needed <= usable_vmem_mib(lowering.family) << 20
    # A chip's two cores can divide only the rows and the key heads between them.
    return lowering.sizes.fuses_backward and fits and batch * kv_heads % lowering.family.cores_per_device == 0


def _all_gradients(blocks: _Blocks, q: Array, k: Array, v: Array, spans: Array, *residuals: Array) -> Any:
    """The grid is rows x key heads x their query heads x blocks of queries x the keys that those see."""
    batch, kv_heads, length, dim = k.shape
    query_blocks, group, dot = q.shape[2] // blocks.queries, q.shape[1] // kv_heads, blocks.lowering.dot
    visits = plan_visits(spans, blocks.queries, blocks.keys, length)[0]
    by_block = (length // blocks.keys, blocks.keys, dim)

    def body(start: Any, count: Any, *refs: Any) -> None:
        q, k, v, spans, d_result, logsumexp, delta, d_q, d_k, d_v = refs[:-3]
        q_accumulator, k_accumulator, v_accumulator = refs[-3:]
        row, member, query_block, step = (pl.program_id(axis) for axis in (0, 2, 3, 4))
        flat_block = row * query_blocks + query_block
        is_last = (member == group - 1) & (query_block == query_blocks - 1) & (step == count[flat_block] - 1)

        @pl.when((member == 0) & (query_block == 0) & (step == 0))
        def _begin_keys() -> None:
            k_accumulator[...] = jnp.zeros_like(k_accumulator)
            v_accumulator[...] = jnp.zeros_like(v_accumulator)

        @pl.when(step == 0)
        def _begin() -> None:
            q_accumulator[...] = jnp.zeros_like(q_accumulator)

        @pl.when(step < count[flat_block])
        def _visit() -> None:
            key_block = start[flat_block] + step
            scores = _scores(blocks, q[...], k[...], spans[...], key_block, keys_axis=0)
            weights = jnp.exp(scores - logsumexp[...])
            d_scores = weights * (dot(v[...], d_result[...], over=(1, 1)) - delta[...])
            v_accumulator[key_block] += dot(weights, d_result[...])
            k_accumulator[key_block] += dot(d_scores, q[...])
            q_accumulator[...] += dot(d_scores, k[...], over=(0, 0))

        @pl.when(step == count[flat_block] - 1)
        def _end() -> None:
            d_q[...] = (q_accumulator[...] * dim**-0.5).astype(d_q.dtype)

        @pl.when(is_last)
        def _end_keys() -> None:
            d_k[...] = (k_accumulator[...] * dim**-0.5).astype(d_k.dtype)
            d_v[...] = v_accumulator[...].astype(d_v.dtype)

    def key_index(row: Any, head: Any, _: Any, block: Any, step: Any, *visits: Any) -> tuple[Any, ...]:
        return row, head, _visited(visits, row * query_blocks + block, step), 0

    keys = pl.BlockSpec((None, None, blocks.keys, dim), key_index)
    queries = pl.BlockSpec((None, None, blocks.queries, dim), lambda b, h, m, i, *_: (b, h * group + m, i, 0))
    sums = pl.BlockSpec((None, None, 1, blocks.queries), lambda b, h, m, i, *_: (b, h * group + m, 0, i))
    span_rows = pl.BlockSpec((None, spans.shape[-1], blocks.queries), lambda b, h, m, i, *_: (b, 0, i))
    all_keys = pl.BlockSpec((None, None, *by_block), lambda b, h, *_: (b, h, 0, 0, 0))
    key_gradient = jax.ShapeDtypeStruct((batch, kv_heads, *by_block), k.dtype)
    d_q, d_k, d_v = blocks.lowering.call(
        body,
        "attention_backward",
        [jax.ShapeDtypeStruct(q.shape, q.dtype), key_gradient, key_gradient],
        summed_axes=3,
        num_scalar_prefetch=2,
        grid=(batch, kv_heads, group, query_blocks, visits.steps.max()),
        in_specs=[queries, keys, keys, span_rows, queries, sums, sums],
        out_specs=[queries, all_keys, all_keys],
        scratch_shapes=[
            pltpu.VMEM(shape, jnp.float32) for shape in ((blocks.queries, dim), by_block, by_block)
        ],
    )(*visits, q, k, v, spans.swapaxes(1, 2), *residuals)
    return d_q, d_k.reshape(k.shape), d_v.reshape(k.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(blocks: _Blocks, q: Array, k: Array, v: Array, spans: Array) -> Array:
    """Heads come before time here, and both lengths are whole blocks."""
    return _forward(blocks, q, k, v, spans)[0]


def _attend_forward_with_residuals(blocks: _Blocks, *inputs: Array) -> tuple[Array, Any]:
    result, logsumexp = (checkpoint_name(array, ATTENDED) for array in _forward(blocks, *inputs))
    return result, (inputs, result, logsumexp)


def _attend_backward(blocks: _Blocks, residuals: Any, d_result: Array) -> tuple[Any, ...]:
    inputs, result, logsumexp = residuals
    # Softmax's gradient subtracts each query's weighted mean, which equals this.
    delta = (result.astype(jnp.float32) * d_result).sum(-1)[:, :, None]
    arguments = (*inputs, d_result, logsumexp, delta)
    if _can_fuse(blocks, inputs[1]):
        return *_all_gradients(blocks, *arguments), None
    return _query_gradient(blocks, *arguments), *_key_gradients(blocks, *arguments), None


_attend.defvjp(_attend_forward_with_residuals, _attend_backward)
