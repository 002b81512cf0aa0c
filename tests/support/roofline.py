"""A traced Pallas kernel's FLOPs for each byte that it moves, by walking its grid as the pipeline does.

A block is moved whenever its index differs from that of the step before. Attention gets rows of one document,
and the grouped matmul an even routing.
"""

import math

import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal
from jax.sharding import use_abstract_mesh

from tests.support.lowering import equations
from trainer.kernels.attention_blocks import active_blocks, plan_visits
from trainer.spec.accelerators import family_of

_USED_TILES = 0.75  # of the buffer, which has room for an uneven routing
_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "get": np.take,
}


def ridge_of(mesh):
    """The higher of ours and JAX's, whose figures for a few generations differ."""
    with use_abstract_mesh(mesh):
        chip = pltpu.get_tpu_info()
    ours = family_of(mesh.abstract_device.device_kind).ridge
    return max(ours, chip.bf16_ops_per_second / chip.mem_bw_bytes_per_second)


def intensities(traced, mesh):
    """The lowest of each kernel. What is computed past an array's edge does not count as FLOPs."""
    lowest = {}
    for call, flops, moved in counted_costs(traced, mesh):
        name = call.params["name"]
        lowest[name] = min(lowest.get(name, math.inf), flops / moved)
    return lowest


def counted_costs(traced, mesh, used_tiles=_USED_TILES):
    """Yield each kernel's call, its FLOPs, and the bytes that it moves."""
    cores = mesh.abstract_device.num_cores
    for call in equations(traced.jaxpr.jaxpr, "pallas_call"):
        grid, is_attention = call.params["grid_mapping"], call.params["name"].startswith("attention")
        blocks = grid.block_mappings
        flops, dynamic_size, scalars = (
            _attention(call, blocks) if is_attention else _grouped_matmul(blocks, used_tiles)
        )
        sizes = [size if isinstance(size, int) else dynamic_size for size in grid.grid]
        points = np.indices(sizes).reshape(len(sizes), -1)
        yield call, flops, sum(_bytes_moved(block, points, scalars, cores) for block in blocks)


def block_shape(block):
    return [getattr(axis, "block_size", 1) for axis in block.block_shape]


def _attention(call, blocks):
    """The blocks are those of the spans, the queries, the keys, and then the others."""
    _, queries, keys, *_ = blocks
    rows, heads, count, block, _ = queries.array_aval.shape
    key_count, key_block = keys.array_aval.shape[2:4]
    query_chunk, key_chunk = (math.prod(block_shape(side)[2:4]) for side in (queries, keys))
    last = np.arange(count * block).clip(max=key_count * key_block - 1)
    spans = np.tile(np.stack([0 * last, last], axis=-1), (rows, 1, 1))
    visits = plan_visits(spans, query_chunk, key_chunk, key_count * key_block)
    start, steps = map(np.asarray, visits[call.params["name"] == "attention_key_gradients"])
    active = np.asarray(active_blocks(spans, block, key_block))
    # A kernel that lists its active blocks has the products twice: with a mask, and without.
    scalars = [start, steps, active.ravel()][: call.params["grid_mapping"].num_index_operands]
    products = list(equations(call.params["jaxpr"], "dot_general"))
    flops = sum(map(_flops, products)) // (len(scalars) - 1)
    return heads * int((active[..., 1] - active[..., 0]).sum()) * flops, steps.max(), scalars


def _flops(product):
    (summed,), _ = product.params["dimension_numbers"][0]
    return 2 * product.invars[0].aval.shape[summed] * product.outvars[0].aval.size


def _grouped_matmul(blocks, used_tiles):
    (matrices,) = [block.array_aval.shape for block in blocks if block.array_aval.ndim == 3]
    rows = block_shape(blocks[0])[0]
    used = max(int(used_tiles * blocks[0].array_aval.shape[0] / rows), 1)
    return 2 * used * rows * math.prod(matrices[1:]), used, [np.arange(used) * matrices[0] // used]


def _bytes_moved(block, points, scalars, cores):
    indices = np.stack(
        np.broadcast_arrays(points[0], *_evaluate(block.index_map_jaxpr.jaxpr, *points, *scalars))
    )[1:]
    is_moved = np.append(True, np.diff(indices).any(axis=0))
    is_moved[:: math.ceil(len(is_moved) / cores)] = True  # Each core has its own VMEM.
    shape, whole = (np.array(each)[:, None] for each in (block_shape(block), block.array_aval.shape))
    *leading, width = np.minimum(shape, whole - indices[:, is_moved] * shape)
    padded_width = -(-width // 128) * 128  # as it lies in HBM
    return int((np.prod(leading, axis=0) * padded_width).sum()) * block.array_aval.dtype.itemsize


def _evaluate(jaxpr, *arguments):
    """An index map at every point of the grid at once."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variables):
        return [int(each.val) if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        values[equation.outvars[0]] = _OPERATIONS[equation.primitive.name](*read(equation.invars))
    return read(jaxpr.outvars)
