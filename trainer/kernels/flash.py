"""FlashAttention (Dao et al. 2022) in Pallas, forward and backward, with block-sparse masks.

A block of queries meets the keys a block at a time, with an online softmax. It keeps the `row_max` of its
scores, their `row_sum` of exponentials, and an `accumulator` of weighted values, and rescales the last two
whenever the maximum rises. Scores are in base 2, which is the base of a TPU's exponential. Say that one query
meets a score of 0 with a value of 4, and then a score of 2 with a value of 9:

    block   row_max   rescale   row_sum             accumulator
    1       0                   1                   4
    2       2         1/4       1/4 + 1 = 5/4       4/4 + 9 = 10        result: 10 over 5/4 = 8

Each query sees one span of keys, with at most one gap. Causality, packed documents, a sliding window and a
shared context all come down to that, so the kernels know none of them. A grid step holds a chunk of queries
and one of keys, and loops over their active blocks alone. It masks only those that are partly visible. Two
documents of four tokens, in blocks of two, have 6 active blocks of 16, and 2 of those need no mask:

>>> spans = jnp.array([[[0, 0], [0, 1], [0, 2], [0, 3], [4, 4], [4, 5], [4, 6], [4, 7]]])
>>> for start, end, whole_start, whole_end in active_blocks(spans, query_block=2, key_block=2)[0].tolist():
...     print(list(range(start, end)), list(range(whole_start, whole_end)))
[0] []
[0, 1] [0]
[2] []
[2, 3] [2]

The backward pass computes the scores again, from each query's stored log-sum-exp. It is one kernel if a whole
row's gradients of keys and values fit in VMEM. Otherwise it is two, and each of them computes the scores.

JAX's splash attention is not used on any generation. It does not compile in bfloat16 on v3, and with segment
ids it masks the blocks between documents instead of skipping them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from trainer.kernels.attention_blocks import Cut, Tiling, active_blocks, choose_tiling, plan_visits
from trainer.kernels.lowering import TILE_WIDTH, Lowering, pad_to_multiple

ATTENDED = "attended"  # the name under which remat can save what the backward pass needs
_LOWEST = -1e30  # The first maximum is finite, as a query may see nothing in the first blocks it visits.

Visit = Callable[[Any, Array], None]  # takes a key block's index in its chunk, and the scores
Sweep = Callable[[Callable[[Any, Callable[[Visit], None]], None]], None]  # See `_Grid._sweep`.


def flash_attention(
    q: Array, k: Array, v: Array, spans: Array, lowering: Lowering, window: int | None = None
) -> Array:
    """Compute the same function as `reference_attention`. `window` guides the tiling, and masks nothing."""
    (batch, length, heads, dim), tiling = q.shape, choose_tiling(q, k, lowering, window)

    def in_blocks(x: Array, cut: Cut) -> Array:
        return pad_to_multiple(x.swapaxes(1, 2), 2, cut.length).reshape(batch, x.shape[2], -1, cut.block, dim)

    spans = pad_to_multiple(spans, 1, tiling.queries.length, "edge")
    q, k, v = in_blocks(q, tiling.queries), in_blocks(k, tiling.keys), in_blocks(v, tiling.keys)
    result, _ = _attend(tiling, q, k, v, spans)
    return result.reshape(batch, heads, -1, dim)[:, :, :length].swapaxes(1, 2)


class _Place(NamedTuple):
    """Where a grid step is. `steps` counts the steps along the last axis that have work."""

    row: Any
    key_head: Any
    head: Any
    query_chunk: Any
    key_chunk: Any
    step: Any
    steps: Any


def _visited(start: Any, steps: Any, step: Any) -> Any:
    """Return the chunk that this step visits. Spare steps stay on the last one, and so fetch nothing."""
    return start + jnp.maximum(jnp.minimum(step, steps - 1), 0)


def _loop(count: int, body: Callable[[Any], None]) -> None:
    if count == 1:
        body(0)
    else:
        jax.lax.fori_loop(0, count, lambda index, _: body(index), None)


class _Grid:
    """A Pallas grid of rows x key heads x their query heads x query chunks x the key chunks that those see.

    With `by_keys` it is rows x key heads x key chunks x their query heads x the query chunks that see them.
    Scores are [queries, keys], or with `keys_axis=0` they are [keys, queries].
    """

    def __init__(
        self, tiling: Tiling, q: Array, k: Array, spans: Array, *, keys_axis: int, by_keys: bool = False
    ) -> None:
        (batch, heads, *_, dim), queries, keys = q.shape, tiling.queries, tiling.keys
        self._tiling, self._keys_axis, self._by_keys, self._query_shape = tiling, keys_axis, by_keys, q.shape
        self._group = heads // k.shape[1]
        self._held, self._streamed = (keys, queries) if by_keys else (queries, keys)
        visits = plan_visits(spans, queries.chunk, keys.chunk, keys.length)[by_keys]
        self._scalars = [*visits]
        if not tiling.is_plain:
            self._scalars.append(active_blocks(spans, queries.block, keys.block).ravel())
        middle = (keys.chunks, self._group) if by_keys else (self._group, queries.chunks)
        self._shape = (batch, k.shape[1], *middle, visits.steps.max() if self._streamed.chunks > 1 else 1)

        def spec(shape: tuple[int | None, ...], *fields: str) -> pl.BlockSpec:
            def index(*arguments: Any) -> tuple[Any, ...]:
                place = self._place(*arguments)
                return *(getattr(place, field) for field in fields), *[0] * (len(shape) - len(fields))

            return pl.BlockSpec(shape, index)

        self.queries = spec((None, None, queries.blocks, queries.block, dim), "row", "head", "query_chunk")
        self.sums = spec((None, None, queries.blocks, 1, queries.block), "row", "head", "query_chunk")
        self.keys = spec((None, None, keys.blocks, keys.block, dim), "row", "key_head", "key_chunk")
        self.all_keys = spec((None, None, *k.shape[2:]), "row", "key_head")
        # Spans are stored as rows, because HBM and VMEM would pad a column to 128 times its size.
        self._has_span_columns = tiling.is_plain and keys_axis == 1
        spans = spans.reshape(batch, -1, queries.block, spans.shape[-1])
        self._spans = spans if self._has_span_columns else spans.swapaxes(2, 3)
        self._spans_spec = spec((None, queries.blocks, *self._spans.shape[2:]), "row", "query_chunk")

    def _place(self, row: Any, key_head: Any, third: Any, fourth: Any, step: Any, *scalars: Any) -> _Place:
        held, member = (third, fourth) if self._by_keys else (fourth, third)
        start, steps = (visits[row * self._held.chunks + held] for visits in scalars[:2])
        visited = _visited(start, steps, step)
        chunks = (visited, held) if self._by_keys else (held, visited)
        return _Place(row, key_head, key_head * self._group + member, *chunks, step, steps)

    def call(
        self,
        body: Callable[..., None],
        name: str,
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        results: Sequence[tuple[Any, pl.BlockSpec]],
        sums: Sequence[tuple[int, ...]],
        *,
        products: int,
        summed_axes: int,
    ) -> Any:
        """Run `body(place, sweep, *references)`. `inputs` start with q and k, and `sums` are scratch."""
        count = len(self._scalars)

        def kernel(*refs: Any) -> None:
            place = self._place(*map(pl.program_id, range(len(self._shape))), *refs[:count])
            sweep = functools.partial(self._sweep, place, refs[count - 1], *refs[count : count + 3])
            body(place, sweep, *refs[count + 1 :])

        inputs = [(self._spans, self._spans_spec), *inputs]
        return self._tiling.lowering.call(
            kernel,
            name,
            [jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in results],
            summed_axes=summed_axes,
            cost=self._cost([*inputs, *results], products),
            num_scalar_prefetch=count,
            grid=self._shape,
            in_specs=[spec for _, spec in inputs],
            out_specs=[spec for _, spec in results],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
        )(*self._scalars, *(array for array, _ in inputs))

    def _sweep(self, place: _Place, active: Any, spans: Any, q: Any, k: Any, body: Any) -> None:
        """Call `body(index, visit_keys)` for each query block. `visit_keys` runs a `Visit` on its keys."""
        tiling, axis = self._tiling, self._keys_axis
        queries, keys, offset = tiling.queries, tiling.keys, place.key_chunk * tiling.keys.blocks

        def visit_keys(query_block: Any, visit: Visit) -> None:
            stored, columns = spans[query_block], range(spans.shape[2 if self._has_span_columns else 1])
            if axis == 1 and not self._has_span_columns:
                first, last, *gap = (stored[column][:, None] for column in columns)
            else:
                first, last, *gap = (jax.lax.slice_in_dim(stored, at, at + 1, axis=axis) for at in columns)

            def visit_block(key_block: Any, is_partial: bool) -> None:
                pair = (q[query_block], k[key_block]) if axis else (k[key_block], q[query_block])
                scores = tiling.lowering.dot(*pair, over=(1, 1)) * (math.log2(math.e) * q.shape[-1] ** -0.5)
                if is_partial:
                    key = (offset + key_block) * keys.block
                    key += jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis)
                    visible = (first <= key) & (key <= last)
                    visible = visible & ((key < gap[0]) | (gap[1] <= key)) if gap else visible
                    scores = jnp.where(visible, scores, -jnp.inf)
                visit(key_block, scores)

            if tiling.is_plain:
                visit_block(0, is_partial=True)
                return
            entry = 4 * ((place.row * queries.chunks + place.query_chunk) * queries.blocks + query_block)
            start, end, whole_start, whole_end = (active[entry + bound] - offset for bound in range(4))

            def visit_either(key_block: Any, _: None) -> None:
                is_whole = (whole_start <= key_block) & (key_block < whole_end)
                pl.when(is_whole)(lambda: visit_block(key_block, is_partial=False))
                pl.when(jnp.logical_not(is_whole))(lambda: visit_block(key_block, is_partial=True))

            start = jnp.maximum(start, 0)
            jax.lax.fori_loop(start, jnp.maximum(jnp.minimum(end, keys.blocks), start), visit_either, None)

        @pl.when(place.step < place.steps)
        def _visit() -> None:
            _loop(queries.blocks, lambda index: body(index, functools.partial(visit_keys, index)))

    def _cost(self, arrays: Sequence[tuple[Any, pl.BlockSpec]], products: int) -> pl.CostEstimate:
        """The packing is unknown when this is traced, so count rows of one document, which cost the most."""
        tiling, (batch, heads, *_, dim) = self._tiling, self._query_shape
        queries, keys = tiling.queries, tiling.keys
        blocks = sum(map(len, tiling.causal_visits(queries.block, keys.block)))
        scores = batch * heads * blocks * queries.block * keys.block
        visited = [*itertools.chain(*tiling.causal_visits(queries.chunk, keys.chunk))]
        if self._by_keys:
            streamed, passes = [self.queries, self.sums], len(visited) / queries.chunks
        else:  # A chunk stays in VMEM if the next step needs it too.
            streamed, passes = [self.keys], len([*itertools.groupby(visited * self._group)]) / keys.chunks
        moved = sum(
            math.prod(array.shape) * array.dtype.itemsize * (passes if spec in streamed else 1)
            for array, spec in arrays
        )
        return pl.CostEstimate(
            flops=2 * products * dim * scores,
            transcendentals=scores,
            bytes_accessed=round(moved),
        )


def _forward(tiling: Tiling, q: Array, k: Array, v: Array, spans: Array) -> Any:
    """Return the result, and log2 of each query's softmax denominator, [batch, heads, blocks, 1, block]."""
    grid, (block, blocks, _) = _Grid(tiling, q, k, spans, keys_axis=1), tiling.queries

    def body(place: _Place, sweep: Sweep, *refs: Any) -> None:
        _, _, v, result, logsumexp, row_max, row_sum, accumulator = refs

        @sweep
        def _query_block(i: Any, visit_keys: Callable[[Visit], None]) -> None:
            @pl.when(place.step == 0)
            def _begin() -> None:
                row_max[i] = jnp.full(row_max.shape[1:], _LOWEST, jnp.float32)
                _clear(i, row_sum, accumulator)

            @visit_keys
            def _key_block(j: Any, scores: Array) -> None:
                new_max = jnp.maximum(row_max[i], scores.max(axis=1, keepdims=True))
                weights, rescale = jnp.exp2(scores - new_max), jnp.exp2(row_max[i] - new_max)
                row_max[i] = new_max
                row_sum[i] = rescale * row_sum[i] + weights.sum(axis=1, keepdims=True)
                accumulator[i] = rescale * accumulator[i] + tiling.lowering.dot(weights, v[j])

            @pl.when(place.step == place.steps - 1)
            def _end() -> None:
                result[i] = (accumulator[i] / row_sum[i]).astype(result.dtype)
                column = row_max[i] + jnp.log2(row_sum[i])
                logsumexp[i] = jnp.broadcast_to(column, (block, TILE_WIDTH)).T[:1]

    return grid.call(
        body,
        "attention_forward",
        [(q, grid.queries), (k, grid.keys), (v, grid.keys)],
        [(q, grid.queries), (jax.ShapeDtypeStruct((*q.shape[:3], 1, block), jnp.float32), grid.sums)],
        [(blocks, block, width) for width in (1, 1, q.shape[-1])],
        products=2,
        summed_axes=1,
    )


def _clear(index: Any, *sums: Any) -> None:
    for total in sums:
        total[index] = jnp.zeros(total.shape[1:], jnp.float32)


def _backward_inputs(grid: _Grid, *arrays: Array) -> list[tuple[Array, pl.BlockSpec]]:
    """Pair q, k, v, the result's gradient, the log-sum-exp and delta with their specs."""
    specs = grid.queries, grid.keys, grid.keys, grid.queries, grid.sums, grid.sums
    return list(zip(arrays, specs, strict=True))


def _query_gradient(tiling: Tiling, q: Array, k: Array, v: Array, spans: Array, *residuals: Array) -> Any:
    grid, dot, dim = _Grid(tiling, q, k, spans, keys_axis=1), tiling.lowering.dot, q.shape[-1]

    def body(place: _Place, sweep: Sweep, *refs: Any) -> None:
        _, k, v, d_result, logsumexp, delta, d_q, accumulator = refs

        @sweep
        def _query_block(i: Any, visit_keys: Callable[[Visit], None]) -> None:
            pl.when(place.step == 0)(lambda: _clear(i, accumulator))
            logsumexp_column, delta_column = logsumexp[i][0][:, None], delta[i][0][:, None]

            @visit_keys
            def _key_block(j: Any, scores: Array) -> None:
                weights = jnp.exp2(scores - logsumexp_column)
                accumulator[i] += dot(weights * (dot(d_result[i], v[j], over=(1, 1)) - delta_column), k[j])

            @pl.when(place.step == place.steps - 1)
            def _end() -> None:
                d_q[i] = (accumulator[i] * dim**-0.5).astype(d_q.dtype)

    inputs, sums = _backward_inputs(grid, q, k, v, *residuals), [(tiling.queries.blocks, *q.shape[3:])]
    return grid.call(
        body, "attention_query_gradient", inputs, [(q, grid.queries)], sums, products=3, summed_axes=1
    )


def _key_gradients(tiling: Tiling, q: Array, k: Array, v: Array, spans: Array, *residuals: Array) -> Any:
    """Return the gradients of k and v. A fused pass holds a whole row of them, and puts q's first."""
    is_fused, dot, dim = tiling.is_fused, tiling.lowering.dot, q.shape[-1]
    grid, summed_axes = _Grid(tiling, q, k, spans, keys_axis=0, by_keys=not is_fused), 3 if is_fused else 2
    held_blocks = k.shape[2] if is_fused else tiling.keys.blocks

    def body(place: _Place, sweep: Sweep, *refs: Any) -> None:
        q, k, v, d_result, logsumexp, delta, d_k, d_v = refs[:8]
        k_accumulator, v_accumulator = refs[-2:]
        d_q, q_accumulator = refs[8:-2] or (None, None)
        axes = range(5 - summed_axes, 5)

        @pl.when(sum(map(pl.program_id, axes)) == 0)
        def _begin_keys() -> None:
            _loop(held_blocks, lambda j: _clear(j, k_accumulator, v_accumulator))

        @sweep
        def _query_block(i: Any, visit_keys: Callable[[Visit], None]) -> None:
            if is_fused:
                pl.when(place.step == 0)(lambda: _clear(i, q_accumulator))

            @visit_keys
            def _key_block(j: Any, scores: Array) -> None:
                held = place.key_chunk * tiling.keys.blocks + j if is_fused else j
                weights = jnp.exp2(scores - logsumexp[i])
                v_accumulator[held] += dot(weights, d_result[i])
                d_scores = weights * (dot(v[j], d_result[i], over=(1, 1)) - delta[i])
                k_accumulator[held] += dot(d_scores, q[i])
                if is_fused:
                    q_accumulator[i] += dot(d_scores, k[j], over=(0, 0))

            def write_query_gradient() -> None:
                d_q[i] = (q_accumulator[i] * dim**-0.5).astype(d_q.dtype)

            if is_fused:
                pl.when(place.step == place.steps - 1)(write_query_gradient)

        def write_key_gradients(j: Any) -> None:
            d_k[j] = (k_accumulator[j] * dim**-0.5).astype(d_k.dtype)
            d_v[j] = v_accumulator[j].astype(d_v.dtype)

        @pl.when(sum(pl.num_programs(axis) - 1 - pl.program_id(axis) for axis in axes) == 0)
        def _end_keys() -> None:
            _loop(held_blocks, write_key_gradients)

    inputs, sums = _backward_inputs(grid, q, k, v, *residuals), [(held_blocks, *k.shape[3:])] * 2
    if not is_fused:
        results = [(k, grid.keys)] * 2
        return grid.call(body, "attention_key_gradients", inputs, results, sums, products=4, summed_axes=2)
    results = [(k, grid.all_keys), (k, grid.all_keys), (q, grid.queries)]
    sums = [(tiling.queries.blocks, *q.shape[3:]), *sums]
    d_k, d_v, d_q = grid.call(body, "attention_backward", inputs, results, sums, products=5, summed_axes=3)
    return d_q, d_k, d_v


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, q: Array, k: Array, v: Array, spans: Array) -> Any:
    """q, k and v are [batch, heads, blocks, block, dim], so that a kernel picks a block by a leading axis."""
    return tuple(_forward(tiling, q, k, v, spans))


def _attend_forward_with_residuals(tiling: Tiling, *inputs: Array) -> tuple[Any, Any]:
    # JAX removes an unused call of `_attend`, as remat leaves them, but never a bare kernel.
    result, logsumexp = (checkpoint_name(array, ATTENDED) for array in _attend(tiling, *inputs))
    return (result, logsumexp), (inputs, result, logsumexp)


def _attend_backward(tiling: Tiling, residuals: Any, gradients: Any) -> tuple[Any, ...]:
    (inputs, result, logsumexp), (d_result, _) = residuals, gradients  # No caller sees the log-sum-exp.
    # Softmax's gradient subtracts each query's weighted mean, which equals this.
    delta = (result.astype(jnp.float32) * d_result).sum(-1)[..., None, :]
    arguments = (*inputs, d_result, logsumexp, delta)
    if tiling.is_fused:
        return *_key_gradients(tiling, *arguments), None
    return *_query_gradient(tiling, *arguments), *_key_gradients(tiling, *arguments), None


_attend.defvjp(_attend_forward_with_residuals, _attend_backward)
